"""Extensions that replace the auxiliary task and the strong augmentation."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from simgrl_jax.agents.augmentations import Overlay
from simgrl_jax.agents.gradients import accumulate_gradients, apply_gradients
from simgrl_jax.errors import Refusal

ACTION_HEAD = nn.Dense(2, kernel_init=nn.initializers.zeros)


class ActionPredictionState(NamedTuple):
    head: Any
    optimizer: optax.OptState  # of the trunk, the critic's projection and the head


@dataclass(frozen=True)
class ActionPrediction:
    """Predicts the sign of the action from the strong view. Its initial loss is 1, because its head starts at 0."""

    learning_rate: float

    def init(self, key, networks, critic):
        head = ACTION_HEAD.init(key, jnp.zeros((1, networks.architecture.projection)))
        return ActionPredictionState(head, optax.adam(self.learning_rate).init((critic.trunk, critic.projection, head)))

    def draw(self, key, context):
        return None

    def update(self, agent, step, clean):
        networks, critic, state = step.networks, agent.critic, agent.auxiliary

        def compute_loss(params, step, target):
            trunk, projection, head = params
            embedding = networks.project(projection, networks.encode(trunk, step.strong_view()))
            return jnp.square(ACTION_HEAD.apply(head, embedding) - target).mean()

        params = critic.trunk, critic.projection, state.head
        loss, gradient = accumulate_gradients(compute_loss, params, step, jnp.sign(step.batch.action))
        (trunk, projection, head), optimizer = apply_gradients(
            optax.adam(self.learning_rate), params, state.optimizer, gradient
        )
        critic = critic._replace(trunk=trunk, projection=projection)
        return agent._replace(critic=critic, auxiliary=ActionPredictionState(head, optimizer)), loss


@dataclass(frozen=True)
class ThresholdOverlay(Overlay):
    """Overlays only the pixels whose red channel is below a random threshold for each sample."""

    def draw(self, key, batch_size, images):
        return *super().draw(key, batch_size, images), jax.random.uniform(jax.random.fold_in(key, 3), (batch_size,))

    def apply(self, params, frames):
        is_overlaid = frames[..., :1] < params[-1][:, None, None, None, None]
        return jnp.where(is_overlaid, super().apply(params[:-1], frames), frames)


def add_action_prediction(algorithm, settings):
    return replace(algorithm, auxiliary=ActionPrediction(settings.auxiliary_learning_rate))


def use_threshold_overlay(algorithm, settings):
    if not isinstance(algorithm.strong, Overlay):
        raise Refusal("use_threshold_overlay needs an algorithm with an overlay.")
    return replace(algorithm, strong=ThresholdOverlay(**vars(algorithm.strong)))
