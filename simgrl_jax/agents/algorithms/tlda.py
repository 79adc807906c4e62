"""TLDA (Yuan et al., 2022): SVEA whose strong view keeps the pixels to which the policy is sensitive."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from simgrl_jax import augment
from simgrl_jax.agents.augmentations import AugmentationWrapper
from simgrl_jax.agents.components import make_default_algorithm
from simgrl_jax.agents.losses import SveaCriticLoss
from simgrl_jax.agents.parts import Algorithm, LossOutput, RandomParams, UpdateContext
from simgrl_jax.config.settings import Settings
from simgrl_jax.networks.encoder_variables import Params
from simgrl_jax.networks.networks import Critic, Networks


def _make_blur_matrix(size: int, sigma: float, truncation: float, edge: Literal["reflect", "symmetric"]) -> np.ndarray:
    """The [size, size] matrix of a blur along one axis, truncated at `truncation` standard deviations."""
    radius = round(truncation * sigma)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    padded = np.pad(np.eye(size), [(radius, radius), (0, 0)], edge)
    return np.lib.stride_tricks.sliding_window_view(padded, len(taps), axis=0) @ taps / taps.sum()


def _make_soft_masks(size: int, grid: int) -> np.ndarray:
    """[grid * grid, size, size]: a blurred disc with peak 1 at each point. Points 7 pixels apart have sigma 5."""
    # The paper's points are the corners of 12 x 12 cells, and resizing takes their scores for the centers'. Any other
    # grid keeps that distance from its centers, or a coarse one would keep the pixels next to the sensitive ones.
    points = np.round(size * ((np.arange(grid) + 0.5) / grid - 0.5 / max(grid, 12)))
    squares = (np.arange(size) - points[:, None]) ** 2  # [point, pixel], along one axis
    discs = (squares[:, None, :, None] + squares[None, :, None, :] <= 1).reshape(-1, size, size)
    blur = _make_blur_matrix(size, 5 / 7 * size / grid, 4, "symmetric")
    masks = blur @ discs @ blur.T
    return masks / masks.max(axis=(1, 2), keepdims=True)


def compute_sensitivity(networks: Networks, trunk: Params, actor: Params, frames: jax.Array, grid: int) -> jax.Array:
    """The [B, H, W] squared change of the actor's outputs when the frames are blurred around each pixel."""
    frames, size = augment.to_float(frames), frames.shape[-2]
    blur = _make_blur_matrix(size, 3 * size / 84, 2, "reflect").astype(np.float32)
    change = jnp.einsum("yh,bthwc,xw->btyxc", blur, frames, blur, precision="highest") - frames

    def compute_outputs(mask: jax.Array) -> jax.Array:
        return networks.apply_actor(actor, networks.encode(trunk, frames + mask[..., None] * change))

    # One point at a time, so that memory does not grow with the grid. The first mask is empty.
    outputs = jax.lax.map(
        compute_outputs, np.pad(_make_soft_masks(size, grid), [(1, 0), (0, 0), (0, 0)]).astype(np.float32)
    )
    scores = 0.5 * jnp.square(outputs[1:] - outputs[0]).sum(axis=-1)  # [grid * grid, B]
    return jax.image.resize(scores.T.reshape(-1, grid, grid), (len(frames), size, size), "bilinear")


@dataclasses.dataclass(frozen=True)
class _MaskedAugmentation(AugmentationWrapper):
    """Its parameters are the inner augmentation's, and the [B, H, W] mask of the pixels to keep."""

    def apply(self, params: tuple[RandomParams, jax.Array], frames: jax.Array) -> jax.Array:
        return jnp.where(params[1][:, None, :, :, None], frames, self.inner.apply(params[0], frames))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TldaCriticLoss(SveaCriticLoss):
    grid: int

    def gradient(self, critic: Critic, step: UpdateContext, target: jax.Array) -> tuple[LossOutput, Critic]:
        scores = compute_sensitivity(
            step.networks, critic.trunk, step.initial_state.actor, step.batch.observation, self.grid
        )
        draws = step.draws._replace(strong=(step.draws.strong, scores > scores.mean(axis=(1, 2), keepdims=True)))
        algorithm = dataclasses.replace(step.algorithm, strong=_MaskedAugmentation(step.algorithm.get_strong()))
        return super().gradient(critic, step._replace(algorithm=algorithm, draws=draws), target)


def make_algorithm(settings: Settings) -> Algorithm:
    critic_loss = TldaCriticLoss(settings.clean_weight, grid=settings.tlda_grid)
    return dataclasses.replace(make_default_algorithm(settings), critic_loss=critic_loss)
