"""Rotation about the center of a frame."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from simgrl_jax.augment.layouts import accept_single_image, check_unambiguous_stacks
from simgrl_jax.augment.pixels import from_float, get_compute_dtype, scale_to_float
from simgrl_jax.augment.validation import broadcast_to_stacks, check_bounds, check_pixel_dtype, check_stack_layout


@accept_single_image
def rotate(frames: chex.Array, degrees: chex.Numeric) -> jax.Array:
    """Rotates each stack counterclockwise, with bilinear interpolation and edge padding.

    Args:
        frames: (..., frame, height, width, channel).
        degrees: A scalar, or (...) for one angle per stack.
    """
    frames = check_pixel_dtype("frames", check_stack_layout(frames))
    dtype, (height, width) = get_compute_dtype(frames.dtype), frames.shape[-3:-1]
    angles = jnp.deg2rad(broadcast_to_stacks("degrees", degrees, frames, ()).astype(dtype))
    center_row, center_column = (height - 1) / 2, (width - 1) / 2
    y, x = jnp.arange(height)[:, None] - center_row, jnp.arange(width) - center_column

    # Indexing with a slice would make the frame axis innermost, which requires a transpose.
    frame_indices = jnp.arange(frames.shape[-4])[:, None, None]

    def rotate_stack(stack: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        rows, columns = center_row + cos * y + sin * x, center_column + cos * x - sin * y
        top, left = jnp.floor(rows), jnp.floor(columns)
        interpolated = jnp.zeros(stack.shape, dtype)
        for dy, dx in np.ndindex(2, 2):
            weight = (1 - jnp.abs(rows - top - dy)) * (1 - jnp.abs(columns - left - dx))
            neighbor = stack.at[frame_indices, top.astype(jnp.int32) + dy, left.astype(jnp.int32) + dx]
            values = neighbor.get(mode="clip", wrap_negative_indices=False)
            interpolated += weight[..., None] * scale_to_float(values, dtype)
        return interpolated

    rotated = jnp.vectorize(rotate_stack, signature="(t,h,w,c),(),()->(t,h,w,c)")(
        frames, jnp.cos(angles), jnp.sin(angles)
    )
    return from_float(rotated, frames.dtype)


@accept_single_image
def random_rotation(key: chex.PRNGKey, frames: chex.Array, max_degrees: chex.Numeric = 180.0) -> jax.Array:
    """Applies `rotate` with an angle uniform in `-max_degrees..max_degrees`."""
    frames = check_unambiguous_stacks(frames)
    check_bounds("max_degrees", max_degrees, 0, 180, "as the maximum angle in either direction")
    return rotate(frames, max_degrees * jax.random.uniform(key, frames.shape[:-4], minval=-1))
