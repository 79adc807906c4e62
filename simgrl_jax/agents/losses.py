"""The critic losses that several algorithms share, and their terms."""

import dataclasses

import chex
import jax
import jax.numpy as jnp

from simgrl_jax import augment
from simgrl_jax.agents.gradients import accumulate_gradients
from simgrl_jax.agents.parts import LossOutput, RandomParams, SamplingContext, UpdateContext
from simgrl_jax.networks.networks import Critic


def twin_error(q: jax.Array, target: jax.Array) -> jax.Array:
    """The sum of the two heads' mean squared errors. `q` is [2, B], and `target` broadcasts to it."""
    chex.assert_shape(q, (2, None))
    return jnp.square(q - target).mean(axis=1).sum()


def l2_normalize(vectors: jax.Array, min_norm: float = 1e-12) -> jax.Array:
    """Divides [B, N] vectors by their norms, or by `min_norm` where that is larger."""
    return vectors * jax.lax.rsqrt(jnp.maximum(jnp.square(vectors).sum(axis=-1, keepdims=True), min_norm**2))


def compute_direction_error(prediction: jax.Array, target: jax.Array, min_norm: float) -> jax.Array:
    """The mean squared error between [B, N] vectors after `l2_normalize`."""
    chex.assert_equal_shape([prediction, target])
    return jnp.square(l2_normalize(prediction, min_norm) - l2_normalize(target, min_norm)).mean()


def _interleave_rows(clean: jax.Array, strong: jax.Array) -> jax.Array:
    # Unlike concatenation, this keeps both views of a sample on the same device.
    return jax.lax.collapse(jnp.stack([clean, strong], axis=1), 0, 2)


def interleave_views(step: UpdateContext) -> jax.Array:
    """[2B, T, H, W, C]: each sample's clean view, followed by its strong view."""
    return _interleave_rows(augment.to_float(step.batch.observation), step.strong_view())


@dataclasses.dataclass(frozen=True)
class Plain:
    """The squared Bellman error on the clean view, and the base class of the other critic losses."""

    def draw(self, key: jax.Array, context: SamplingContext) -> RandomParams:
        return None

    def next_views(self, step: UpdateContext) -> tuple[jax.Array, jax.Array]:
        return step.batch.next_observation, step.batch.next_observation

    def gradient(self, critic: Critic, step: UpdateContext, target: jax.Array) -> tuple[LossOutput, Critic]:
        return accumulate_gradients(self, critic, step, target)

    def view(self, step: UpdateContext) -> jax.Array:
        return step.batch.observation

    def __call__(self, critic: Critic, step: UpdateContext, target: jax.Array) -> LossOutput:
        """The loss, which must be a mean over samples."""
        features = step.networks.encode(critic.trunk, self.view(step))
        return twin_error(step.networks.q(critic, features, step.batch.action, dropout=step.dropout("critic")), target)


@dataclasses.dataclass(frozen=True)
class SveaCriticLoss(Plain):
    """SVEA (Hansen, Su and Wang, 2021): the clean and the strong view both regress to the clean view's target."""

    clean_weight: float
    scale: float = 1.0

    def __call__(self, critic: Critic, step: UpdateContext, target: jax.Array) -> LossOutput:
        features = step.networks.encode(critic.trunk, interleave_views(step))
        action = _interleave_rows(step.batch.action, step.batch.action)
        q = step.networks.q(critic, features, action, dropout=step.dropout("critic"))
        clean, strong = twin_error(q[:, 0::2], target), twin_error(q[:, 1::2], target)
        return self.scale * (self.clean_weight * clean + (1 - self.clean_weight) * strong)
