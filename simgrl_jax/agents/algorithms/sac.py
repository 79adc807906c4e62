"""SAC from pixels (Haarnoja et al., 2018), without augmentation."""

import dataclasses

from simgrl_jax.agents.augmentations import Identity
from simgrl_jax.agents.components import make_default_algorithm
from simgrl_jax.agents.parts import Algorithm
from simgrl_jax.config.settings import Settings


def make_algorithm(settings: Settings) -> Algorithm:
    return dataclasses.replace(make_default_algorithm(settings), weak=Identity())
