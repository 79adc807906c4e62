"""Shifts and crops. They copy pixels without changing their values."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from simgrl_jax.augment.layouts import accept_single_image, check_unambiguous_stacks
from simgrl_jax.augment.validation import (
    Size,
    broadcast_integers,
    check_bounds,
    check_stack_layout,
    check_static_integer,
    parse_size,
)


@accept_single_image
def shift(frames: chex.Array, offsets: chex.Array) -> jax.Array:
    """Translates each stack by its offset, with edge padding (DrQ; Kostrikov et al., 2021).

    Args:
        frames: (..., frame, height, width, channel).
        offsets: (..., 2) integers `(dy, dx)` of any magnitude. Pixel `(y, x)` is read from `(y + dy, x + dx)`.
    """
    frames = check_stack_layout(frames)
    offsets = broadcast_integers("offsets", offsets, frames, (2,))
    height, width = frames.shape[-3:-1]

    def shift_frame(frame: jax.Array, offset: jax.Array) -> jax.Array:
        # Clipping the indices gives edge padding without a padded copy.
        rows, columns = jnp.arange(height)[:, None] + offset[0], jnp.arange(width) + offset[1]
        return frame.at[rows, columns].get(mode="clip", wrap_negative_indices=False)

    # Gathers per frame: a gather of entire stacks makes the frame axis innermost, which requires a slow transpose.
    frame_offsets = jnp.broadcast_to(offsets[..., None, :], (*frames.shape[:-3], 2))
    return jnp.vectorize(shift_frame, signature="(h,w,c),(2)->(h,w,c)")(frames, frame_offsets)


@accept_single_image
def random_shift(key: chex.PRNGKey, frames: chex.Array, pad: int = 4) -> jax.Array:
    """Applies `shift` with `dy` and `dx` uniform in `-pad..pad`, inclusive."""
    frames = check_unambiguous_stacks(frames)
    return shift(frames, sample_offsets(key, frames, check_static_integer("pad", pad, 0)))


@accept_single_image
def crop(frames: chex.Array, corners: chex.Array, size: Size) -> jax.Array:
    """Crops the same window from every frame of a stack (RAD; Laskin et al., 2020).

    Args:
        frames: (..., frame, height, width, channel).
        corners: (..., 2) integers, the window's top row and left column. An out-of-bounds window raises
            `ValueError`; if `corners` is traced, the window is clamped to the frame.
        size: The window's `(height, width)`, or one integer for both.
    """
    frames = check_stack_layout(frames)
    stack_corners = broadcast_integers("corners", corners, frames, (2,))
    check_bounds("corners", corners, 0, _compute_max_corner(frames, size), "for the window to stay inside the frame")
    return slice_windows(frames, stack_corners[..., None, :], parse_size(size))


@accept_single_image
def random_crop(key: chex.PRNGKey, frames: chex.Array, size: Size) -> jax.Array:
    """Applies `crop` at a corner sampled uniformly from all in-bounds positions."""
    frames = check_unambiguous_stacks(frames)
    return crop(
        frames, jax.random.randint(key, (*frames.shape[:-4], 2), 0, _compute_max_corner(frames, size) + 1), size
    )


@accept_single_image
def center_crop(frames: chex.Array, size: Size) -> jax.Array:
    """Crops the center window of `size` from every frame. If a margin is odd, the corner is rounded down."""
    frames = check_stack_layout(frames)
    (top, left), (height, width) = _compute_max_corner(frames, size) // 2, parse_size(size)
    return frames[..., top : top + height, left : left + width, :]


def sample_offsets(key: chex.PRNGKey, frames: jax.Array, max_offset: int) -> jax.Array:
    """Samples `(dy, dx)` for each stack, uniform in `-max_offset..max_offset`."""
    return jax.random.randint(key, (*frames.shape[:-4], 2), -max_offset, max_offset + 1)


def slice_windows(images: jax.Array, corners: jax.Array, size: tuple[int, int]) -> jax.Array:
    """Slices `size` from (..., height, width, channel) `images` at clamped (..., 2) `corners`; `...` broadcasts."""

    def slice_window(image: jax.Array, corner: jax.Array) -> jax.Array:
        start = (corner[0], corner[1], jnp.zeros_like(corner[0]))
        return jax.lax.dynamic_slice(image, start, (*size, image.shape[-1]), allow_negative_indices=False)

    return jnp.vectorize(slice_window, signature="(h,w,c),(2)->(y,x,c)")(images, corners)


def _compute_max_corner(frames: jax.Array, size: Size) -> np.ndarray:
    """Returns the maximum `(top, left)` of a window of `size` inside `frames`."""
    max_corner = np.subtract(frames.shape[-3:-1], parse_size(size))
    if max_corner.min() < 0:
        raise ValueError(f"size {size} is larger than the frames, which are {frames.shape[-3]} x {frames.shape[-2]}.")
    return max_corner
