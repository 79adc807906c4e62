"""RAD (Laskin et al., 2020): SAC with random crops."""

import dataclasses

from simgrl_jax.agents.augmentations import Crop
from simgrl_jax.agents.components import make_default_algorithm
from simgrl_jax.agents.parts import Algorithm
from simgrl_jax.config.settings import Settings


def make_algorithm(settings: Settings) -> Algorithm:
    return dataclasses.replace(make_default_algorithm(settings), weak=Crop(settings.crop_margin))
