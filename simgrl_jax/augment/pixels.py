"""Conversions between dtypes and between layouts."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from simgrl_jax.augment.ranges import check_unit_range
from simgrl_jax.augment.validation import MAX_CHANNELS, check_stack_layout, check_static_integer


def to_float(pixels: chex.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Returns uint8 or floating-point `pixels`, of any shape, as `dtype` in 0..1."""
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be floating point, not {jnp.dtype(dtype)}.")
    return scale_to_float(check_unit_range("pixels", pixels), dtype)


def scale_to_float(pixels: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Like `to_float`, without validation."""
    if pixels.dtype == jnp.uint8:
        pixels = pixels.astype(get_compute_dtype(dtype)) / 255
    return pixels.astype(dtype)


def from_float(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Inverts `to_float`. uint8 rounds to nearest, and saturates instead of overflowing."""
    if dtype == jnp.uint8:
        values = jnp.round(jnp.clip(values, 0, 1) * 255)
    return values.astype(dtype)


def get_compute_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Returns the dtype for intermediate values: at least float32, so that a result of `dtype` is rounded only once."""
    return jnp.promote_types(dtype, jnp.float32)


def split_frames(stacked: chex.Array, frames: int = 3) -> jax.Array:
    """Rearranges `(..., height, width, frames * channel)` into `(..., frames, height, width, channel)`."""
    stacked, frames = jnp.asarray(stacked), check_static_integer("frames", frames, 1)
    if stacked.ndim < 3 or stacked.shape[-1] % frames or stacked.shape[-1] > frames * MAX_CHANNELS:
        raise ValueError(
            f"stacked must have shape (..., height, width, {frames} * channel) with 1 to {MAX_CHANNELS} "
            f"channels per frame, not {stacked.shape}."
        )
    return jnp.moveaxis(stacked.reshape(*stacked.shape[:-1], frames, stacked.shape[-1] // frames), -2, -4)


def join_frames(frames: chex.Array) -> jax.Array:
    """Rearranges `(..., frame, height, width, channel)` into `(..., height, width, frame * channel)`."""
    return jax.lax.collapse(jnp.moveaxis(check_stack_layout(frames), -4, -2), -2)
