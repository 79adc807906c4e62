"""An interpretation of CG2A (Liu et al., 2023): one gradient per view, weighted by agreement and damped in conflict.

The paper's abstract names these steps. The formulas and numbers have not been checked against its text.
"""

import dataclasses

import jax
import jax.numpy as jnp

from simgrl_jax import augment
from simgrl_jax.agents.augmentations import AugmentationWrapper, Overlay, RandomConvolution, get_max_image_size
from simgrl_jax.agents.components import make_default_algorithm
from simgrl_jax.agents.losses import Plain
from simgrl_jax.agents.parts import (
    Algorithm,
    LossOutput,
    RandomParams,
    SamplingContext,
    StrongAugmentation,
    UpdateContext,
)
from simgrl_jax.config.settings import Settings
from simgrl_jax.networks.networks import Critic

# In addition to the clean and the strong view: a convolution, and an overlay with alpha from 0 to 0.2.
ADDITIONAL_VIEWS: tuple[StrongAugmentation, ...] = RandomConvolution(), Overlay(0.1, spread=0.1)


@dataclasses.dataclass(frozen=True)
class WithAdditionalViews(AugmentationWrapper):
    """The inner augmentation, with overlay images that are also large enough for `ADDITIONAL_VIEWS`."""

    def image_size(self, frames: int, frame_size: int) -> int | None:
        return get_max_image_size((self.inner, *ADDITIONAL_VIEWS), frames, frame_size)


def combine_gradients(gradients: Critic, damping: jax.Array) -> Critic:
    """Combines the gradients that are stacked along the first axis of every leaf."""
    agreement = sum((leaf * leaf.sum(axis=0)).reshape(len(leaf), -1).sum(axis=1) for leaf in jax.tree.leaves(gradients))
    weights = agreement / jnp.maximum(jnp.abs(agreement).sum(), jnp.finfo(jnp.float32).tiny)

    def combine_leaf(leaf: jax.Array) -> jax.Array:
        has_one_sign = (leaf > 0).all(axis=0) | (leaf < 0).all(axis=0)
        return jnp.where(has_one_sign, 1, damping) * sum(
            weight * term for weight, term in zip(weights, leaf, strict=True)
        )

    return jax.tree.map(combine_leaf, gradients)


@dataclasses.dataclass(frozen=True)
class Cg2aCriticLoss(Plain):
    def draw(self, key: jax.Array, context: SamplingContext) -> tuple[list[RandomParams], jax.Array]:
        """The additional views' random parameters, and the damping factor."""
        damping_key, *keys = jax.random.split(key, 1 + len(ADDITIONAL_VIEWS))
        size = len(context.batch.action)
        views = [view.draw(key, size, context.images) for view, key in zip(ADDITIONAL_VIEWS, keys, strict=True)]
        return views, jax.random.uniform(damping_key, minval=0.22, maxval=0.28)

    def gradient(self, critic: Critic, step: UpdateContext, target: jax.Array) -> tuple[jax.Array, Critic]:
        (view_params, damping), clean = step.draws.critic, augment.to_float(step.batch.observation)
        additional = (view.apply(params, clean) for view, params in zip(ADDITIONAL_VIEWS, view_params, strict=True))

        def compute_gradient(view: jax.Array) -> tuple[LossOutput, Critic]:
            return Plain().gradient(critic, step._replace(batch=step.batch._replace(observation=view)), target)

        losses, gradients = jax.lax.map(compute_gradient, jnp.stack([clean, step.strong_view(), *additional]))
        return losses.mean(), combine_gradients(gradients, damping)


def make_algorithm(settings: Settings) -> Algorithm:
    algorithm = make_default_algorithm(settings)
    return dataclasses.replace(
        algorithm, critic_loss=Cg2aCriticLoss(), strong=WithAdditionalViews(algorithm.get_strong())
    )
