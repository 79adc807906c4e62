"""Alpha blending of frames with overlay images."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from simgrl_jax.augment.geometry import center_crop, sample_offsets, slice_windows
from simgrl_jax.augment.layouts import accept_single_image, check_unambiguous_stacks
from simgrl_jax.augment.pixels import from_float, get_compute_dtype, scale_to_float
from simgrl_jax.augment.ranges import check_same_range
from simgrl_jax.augment.validation import (
    broadcast_integers,
    broadcast_to_stacks,
    check_bounds,
    check_pixel_dtype,
    check_stack_layout,
    check_static_integer,
)


@accept_single_image
def overlay(frames: chex.Array, images: chex.Array, alpha: chex.Numeric = 0.5) -> jax.Array:
    """Blends one static image into every frame of a stack (Hansen and Wang, 2021).

    Args:
        frames: (..., frame, height, width, channel).
        images: (..., image height, image width, channel), no smaller than a frame. The center window is used.
        alpha: The image's blend weight, in 0..1: a scalar, or (...) for one per stack.
    """
    frames = check_stack_layout(frames)
    frames, images = check_same_range(frames, _check_images(images, frames))
    return _alpha_blend(frames, center_crop(images[..., None, :, :, :], (frames.shape[-3], frames.shape[-2])), alpha)


@accept_single_image
def shifted_overlay(
    frames: chex.Array, images: chex.Array, velocity: chex.Array, alpha: chex.Numeric = 0.5
) -> jax.Array:
    """Blends in an image window that translates between frames, to simulate a moving background (Song et al., 2024).

    Args:
        frames: (..., frame, height, width, channel).
        images: (..., image height, image width, channel), with a margin of `(frame - 1) * |velocity|` on every side.
        velocity: (..., 2) integers `(dy, dx)`. Frame `i` uses the center window offset by `i * velocity`. An
            out-of-bounds window raises `ValueError`; if `velocity` is traced, the window is clamped to the image.
        alpha: The image's blend weight, in 0..1: a scalar, or (...) for one per stack.
    """
    frames = check_stack_layout(frames)
    frames, images = check_same_range(frames, _check_images(images, frames))
    stack_velocities = broadcast_integers("velocity", velocity, frames, (2,))
    frame_count, height, width, _ = frames.shape[-4:]
    center_corner = np.subtract(images.shape[-3:-1], (height, width)) // 2
    if frame_count > 1:
        max_velocity = center_corner // (frame_count - 1)
        reason = f"for {frame_count} windows of {height} x {width} in {images.shape[-3]} x {images.shape[-2]} images"
        check_bounds("velocity", velocity, -max_velocity, max_velocity, reason)
    corners = center_corner + jnp.arange(frame_count)[:, None] * stack_velocities[..., None, :]  # (..., frame, 2)
    return _alpha_blend(frames, slice_windows(images[..., None, :, :, :], corners, (height, width)), alpha)


@accept_single_image
def shifted_random_overlay(
    key: chex.PRNGKey, frames: chex.Array, images: chex.Array, max_shift: int = 6, alpha: chex.Numeric = 0.5
) -> jax.Array:
    """Applies `shifted_overlay` with `dy` and `dx` uniform in `-max_shift..max_shift`, inclusive.

    `images` must be at least `2 * (frame - 1) * max_shift` pixels taller and wider than a frame.
    """
    frames, max_shift = check_unambiguous_stacks(frames), check_static_integer("max_shift", max_shift, 0)
    images = _check_images(images, frames, max_shift)
    return shifted_overlay(frames, images, sample_offsets(key, frames, max_shift), alpha)


def _check_images(images: chex.Array, frames: jax.Array, max_shift: int = 0) -> jax.Array:
    """Returns one image per stack. Raises if `images` are too small for a translation of `max_shift` per frame."""
    images = check_pixel_dtype("images", images)
    frame_count, height, width, channel_count = frames.shape[-4:]
    if images.ndim < 3 or images.shape[-1] != channel_count:
        raise ValueError(
            f"images must have shape (..., height, width, {channel_count}) like frames, not {images.shape}."
        )
    total_margin = 2 * (frame_count - 1) * max_shift
    if images.shape[-3] < height + total_margin or images.shape[-2] < width + total_margin:
        shift_description = f" and max_shift {max_shift}" if total_margin else ""
        raise ValueError(
            f"images of {images.shape[-3]} x {images.shape[-2]} are too small: {frame_count} frames of "
            f"{height} x {width}{shift_description} need at least {height + total_margin} x {width + total_margin}."
        )
    return broadcast_to_stacks("images", images, frames, images.shape[-3:])


def _alpha_blend(frames: jax.Array, backgrounds: jax.Array, alpha: chex.Numeric) -> jax.Array:
    dtype = get_compute_dtype(frames.dtype)
    weight = broadcast_to_stacks("alpha", alpha, frames, ()).astype(dtype)[..., None, None, None, None]
    check_bounds("alpha", alpha, 0, 1, "as a blend weight")
    return from_float(
        (1 - weight) * scale_to_float(frames, dtype) + weight * scale_to_float(backgrounds, dtype), frames.dtype
    )
