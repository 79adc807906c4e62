"""SADA (Almuzairee et al., 2024): half of SVEA's loss. Its spec selects sada_mix and the actor loss."""

import dataclasses

from simgrl_jax.agents.components import make_default_algorithm
from simgrl_jax.agents.losses import SveaCriticLoss
from simgrl_jax.agents.parts import Algorithm
from simgrl_jax.config.settings import Settings


def make_algorithm(settings: Settings) -> Algorithm:
    return dataclasses.replace(
        make_default_algorithm(settings), critic_loss=SveaCriticLoss(settings.clean_weight, scale=0.5)
    )
