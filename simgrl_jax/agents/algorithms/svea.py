"""SVEA (Hansen, Su and Wang, 2021): DrQ whose critic also trains on a strong view, which its spec selects."""

from simgrl_jax.agents.components import make_default_algorithm
from simgrl_jax.agents.parts import Algorithm
from simgrl_jax.config.settings import Settings


def make_algorithm(settings: Settings) -> Algorithm:
    return make_default_algorithm(settings)
