"""SimGRL (Song et al., 2024): SVEA with a feature-level frame stack and a shifted overlay.

Its spec selects those two components, `networks.trunk.Trunk` and `augmentations.Overlay`, because settings can give
them to any algorithm. `simgrl_f` selects only the first, and `simgrl_s` only the second.
"""

from simgrl_jax.agents.components import make_default_algorithm
from simgrl_jax.agents.parts import Algorithm
from simgrl_jax.config.settings import Settings


def make_algorithm(settings: Settings) -> Algorithm:
    return make_default_algorithm(settings)
