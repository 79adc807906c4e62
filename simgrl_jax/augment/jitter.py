"""Color jitter: brightness, contrast, saturation and hue, in any order."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from simgrl_jax.augment.batching import map_stacks
from simgrl_jax.augment.layouts import accept_single_image, check_unambiguous_stacks
from simgrl_jax.augment.pixels import from_float, get_compute_dtype, scale_to_float
from simgrl_jax.augment.ranges import check_unit_range
from simgrl_jax.augment.validation import broadcast_integers, broadcast_to_stacks, check_bounds, check_stack_layout

Planes = list[jax.Array]  # red, green and blue, each (frame, height, width)


class Jitter(NamedTuple):
    brightness: jax.Array
    contrast: jax.Array
    saturation: jax.Array
    hue: jax.Array
    order: jax.Array


@accept_single_image
def color_jitter(
    frames: chex.Array,
    brightness: chex.Numeric = 1.0,
    contrast: chex.Numeric = 1.0,
    saturation: chex.Numeric = 1.0,
    hue: chex.Numeric = 0.0,
    order: chex.Array | tuple[int, ...] = (0, 1, 2, 3),
) -> jax.Array:
    """Applies four color adjustments to each stack, clipping to 0..1 after each. Each amount is a scalar, or (...).

    Args:
        frames: (..., frame, height, width, 3).
        brightness: Scales a pixel's distance from black.
        contrast: Scales its distance from the mean luma of its frame.
        saturation: Scales its distance from its own luma.
        hue: Rotates its hue, from red toward green, by this fraction of 360 degrees.
        order: (..., 4) integers: the zero-based indices of the adjustments above, in order of application.
    """
    frames = check_unit_range("frames", check_stack_layout(frames))
    if frames.shape[-1] != 3:
        raise ValueError(f"frames must have 3 channels for color_jitter, not {frames.shape[-1]}.")
    dtype = get_compute_dtype(frames.dtype)
    amounts_by_name = {"brightness": brightness, "contrast": contrast, "saturation": saturation, "hue": hue}
    amounts = jnp.stack(
        [broadcast_to_stacks(name, value, frames, ()).astype(dtype) for name, value in amounts_by_name.items()], -1
    )
    stack_orders = broadcast_integers("order", order, frames, (4,))
    check_bounds("order", order, 0, 3, "as the index of an adjustment")
    return map_stacks(_jitter_stack, frames, amounts, stack_orders)


@accept_single_image
def random_color_jitter(key: chex.PRNGKey, frames: chex.Array, strength: chex.Numeric = 1.0) -> jax.Array:
    """Applies `color_jitter` with per-stack parameters from `sample_jitter`."""
    frames = check_unambiguous_stacks(frames)
    return color_jitter(frames, *sample_jitter(key, frames.shape[:-4], strength))


def sample_jitter(key: chex.PRNGKey, batch_shape: tuple[int, ...], strength: chex.Numeric) -> Jitter:
    """Samples EAR's adjustments (Choi et al., 2023) from clipped normal distributions, and a permutation of them."""
    check_bounds("strength", strength, 0, jnp.inf, "as a scale factor")
    normal_key, order_key = jax.random.split(key)
    normal = strength * jax.random.normal(normal_key, (4, *batch_shape))
    factors = 1 + 0.5 * normal[:3]
    order = jnp.argsort(jax.random.uniform(order_key, (*batch_shape, 4)))
    return Jitter(
        factors[0].clip(0.5, 2), factors[1].clip(0.5, 2), factors[2].clip(0.5, 5), (0.4 * normal[3]).clip(0, 0.5), order
    )


def _jitter_stack(frames: jax.Array, amounts: jax.Array, order: jax.Array) -> jax.Array:
    """Adjusts (frame, height, width, 3) `frames` by the (4,) `amounts`, in the (4,) `order`."""

    def compute_luma(planes: Planes) -> jax.Array:
        return 0.299 * planes[0] + 0.587 * planes[1] + 0.114 * planes[2]

    def scale_from_center(planes: Planes, center: chex.Numeric, factor: jax.Array) -> Planes:
        return [(center + factor * (plane - center)).clip(0, 1) for plane in planes]

    adjustments = (
        lambda planes: scale_from_center(planes, 0, amounts[0]),
        lambda planes: scale_from_center(planes, compute_luma(planes).mean((-2, -1), keepdims=True), amounts[1]),
        lambda planes: scale_from_center(planes, compute_luma(planes), amounts[2]),
        lambda planes: [plane.clip(0, 1) for plane in _rotate_hue(planes, amounts[3])],
    )
    planes = list(jnp.unstack(scale_to_float(frames, amounts.dtype), axis=-1))
    planes, _ = jax.lax.scan(lambda planes, index: (jax.lax.switch(index, adjustments, planes), None), planes, order)
    return from_float(jnp.stack(planes, axis=-1), frames.dtype)


def _rotate_hue(planes: Planes, hue_shift: jax.Array) -> Planes:
    red, green, blue = planes
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    scaled_hue = jnp.where(
        value == red, green - blue, jnp.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    hue_in_sectors = scaled_hue / jnp.where(chroma > 0, chroma, 1) + 6 * hue_shift
    # A channel equals `value` within one 60-degree sector of its primary hue, and `value - chroma` beyond two sectors.
    distances = (
        jnp.abs(hue_in_sectors - primary - 6 * jnp.round((hue_in_sectors - primary) / 6)) for primary in (0, 2, 4)
    )
    return [value - chroma * (distance - 1).clip(0, 1) for distance in distances]
