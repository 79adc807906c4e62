"""DrQ (Kostrikov et al., 2021): SAC with random shifts, and one view of each observation as in DMControl-GB."""

from simgrl_jax.agents.components import make_default_algorithm
from simgrl_jax.agents.parts import Algorithm
from simgrl_jax.config.settings import Settings


def make_algorithm(settings: Settings) -> Algorithm:
    return make_default_algorithm(settings)
