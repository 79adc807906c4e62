"""The task-identification (TID) metrics of Song et al. (2024): how well a critic's saliency matches the task's object.

All functions are pure and work under `jit`. B is the batch size, and T the number of stacked frames.
"""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from simgrl_jax.agents.attribution import compute_attribution
from simgrl_jax.networks.networks import Critic, Networks


class Tid(NamedTuple):
    """Score and variance are NaN for an observation with a frame that shows no object."""

    score: jax.Array  # [B] in [0, 1]: 1 if the saliency mask equals the object mask
    variance: jax.Array  # [B]: of 100 times the frames' scores; low if the frames score equally
    frame_scores: jax.Array  # [B, T]


def magnitude(networks: Networks, critic: Critic, frames: jax.Array, action: jax.Array) -> jax.Array:
    """The attribution of the first Q value to each pixel: its absolute guided gradient, summed over channels.

    The gradient is a plain one if the encoder has no `encode_guided`.

    Args:
        frames: [B, T, H, W, 3] at the networks' size, uint8 or floats in [0, 1].
        action: [B, A].

    Returns:
        [B, T, H, W].
    """
    encoded = networks.encode_guided(critic.trunk, frames)
    return jnp.abs(compute_attribution(networks, critic, encoded, action)).sum(axis=-1)


def salient(magnitude: jax.Array, objects: jax.Array, rho: float | str) -> jax.Array:
    """The [B, T, H, W] mask of the pixels that reach their own frame's `rho`-quantile.

    Args:
        objects: The ground-truth object mask, [B, T, H, W] bool.
        rho: Static. "auto" is one minus each observation's fraction of object pixels, rounded to three decimals.
    """
    chex.assert_rank(magnitude, 4)
    chex.assert_equal_shape([magnitude, objects])
    # SGQN's `compute_quantile_mask` is faster, but needs one quantile per batch and takes seconds to compile.
    sorted_values = jnp.sort(magnitude.reshape(*magnitude.shape[:2], -1))
    last_index = sorted_values.shape[-1] - 1
    # A pixel reaches the interpolated quantile if it reaches the next higher value. Float32 can misround that rank.
    if rho == "auto":
        thousandths = jnp.round(1000 * (1 - objects.mean(axis=(1, 2, 3)))).astype(jnp.int32)
        rank = (thousandths * last_index + 999) // 1000
    else:
        rank = jnp.full(len(sorted_values), math.ceil(round(float(rho) * last_index, 6)))
    return magnitude >= jnp.take_along_axis(sorted_values, rank[:, None, None], axis=-1)[..., None]


def tid(mask: jax.Array, objects: jax.Array) -> Tid:
    """Compares a saliency mask with the object mask. Both are [B, T, H, W] bool."""
    chex.assert_rank(mask, 4)
    chex.assert_equal_shape([mask, objects])
    chex.assert_type([mask, objects], bool)
    counts = jnp.stack([mask & objects, mask, objects]).sum(axis=(-2, -1), dtype=jnp.float32)  # [3, B, T]

    def compute_score(overlap_count: jax.Array, mask_count: jax.Array, object_count: jax.Array) -> jax.Array:
        return overlap_count / jnp.sqrt(mask_count * object_count)

    frame_scores = compute_score(*counts)
    stack_score = jnp.where((counts[2] > 0).all(axis=1), compute_score(*counts.sum(axis=-1)), jnp.nan)
    return Tid(stack_score, jnp.var(100 * frame_scores, axis=1), frame_scores)
