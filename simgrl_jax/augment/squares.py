"""EAR's augmentation with small colored squares."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from simgrl_jax.augment.layouts import accept_single_image, check_unambiguous_stacks
from simgrl_jax.augment.pixels import from_float, get_compute_dtype, scale_to_float
from simgrl_jax.augment.ranges import check_unit_range
from simgrl_jax.augment.validation import (
    broadcast_integers,
    broadcast_to_stacks,
    check_bounds,
    check_stack_layout,
    check_static_integer,
)

WORD_BITS = 32  # boxes per uint32 coverage bitmask


class Squares(NamedTuple):
    corners: jax.Array
    sides: jax.Array
    colors: jax.Array


@accept_single_image
def boxes(frames: chex.Array, corners: chex.Array, sides: chex.Array, colors: chex.Array) -> jax.Array:
    """Rasterizes squares in order onto a zero canvas, and adds the canvas to `frames` (EAR; Choi et al., 2023).

    uint8 saturates. Floating point is not clipped, and may reach 2.

    Args:
        frames: (..., frame, height, width, channel).
        corners: (..., box, 2) integers, each square's top row and left column. Squares are clipped to the frame.
        sides: (..., box) integers, each square's size in pixels.
        colors: (..., box, frame, channel) pixels.
    """
    frames = check_unit_range("frames", check_stack_layout(frames))
    (frame_count, height, width, channel_count), dtype = frames.shape[-4:], get_compute_dtype(frames.dtype)
    count = jnp.atleast_1d(jnp.asarray(sides)).shape[-1]
    sides = broadcast_integers("sides", sides, frames, (count,))
    corners = broadcast_integers("corners", corners, frames, (count, 2))
    colors = broadcast_to_stacks(
        "colors", check_unit_range("colors", colors), frames, (count, frame_count, channel_count)
    )

    # Indexing with a slice would make the frame axis innermost, which requires a transpose.
    frame_indices = jnp.arange(frame_count)[:, None, None]

    def rasterize_boxes(corners: jax.Array, sides: jax.Array, colors: jax.Array) -> jax.Array:
        def compute_coverage(starts: jax.Array, length: int) -> jax.Array:
            """Returns (word, length) bitmasks with one bit per box, set at the coordinates that the box covers."""
            offsets = jnp.arange(length) - starts[:, None]
            is_covered = (offsets >= 0) & (offsets < sides[:, None])
            bits = jnp.pad(is_covered, [(0, -count % WORD_BITS), (0, 0)]).astype(jnp.uint32)
            return (bits.reshape(-1, WORD_BITS, length) << jnp.arange(WORD_BITS, dtype=jnp.uint32)[:, None]).sum(axis=1)

        coverage = compute_coverage(corners[:, 0], height)[:, :, None] & compute_coverage(corners[:, 1], width)[:, None]
        word_ends = WORD_BITS * jnp.arange(1, len(coverage) + 1)[:, None, None]
        box_indices = word_ends - jax.lax.clz(coverage).astype(jnp.int32)
        top_indices = jnp.where(coverage > 0, box_indices, 0).max(axis=0, initial=0)  # one-based; 0 means no box
        return jnp.pad(colors, [(1, 0), (0, 0), (0, 0)]).at[top_indices, frame_indices].get(mode="promise_in_bounds")

    canvas = jnp.vectorize(rasterize_boxes, signature="(n,2),(n),(n,t,c)->(t,h,w,c)")(
        corners, sides, scale_to_float(colors, dtype)
    )
    return from_float(scale_to_float(frames, dtype) + canvas, frames.dtype)


@accept_single_image
def random_boxes(key: chex.PRNGKey, frames: chex.Array, count: int = 50, spread: chex.Numeric = 2.0) -> jax.Array:
    """Applies `boxes` with per-stack parameters from `sample_squares`."""
    frames = check_unambiguous_stacks(frames)
    return boxes(frames, *sample_squares(key, frames.shape, count, spread))


def sample_squares(key: chex.PRNGKey, shape: tuple[int, ...], count: int, spread: chex.Numeric) -> Squares:
    """Samples squares inside frames of `shape`: sizes `max(1, trunc(N(0, spread)))`, and a uniform color per frame."""
    *batch_shape, frame_count, height, width, channel_count = shape
    sample_shape = (*batch_shape, check_static_integer("count", count, 0))
    check_bounds("spread", spread, 0, jnp.inf, "as a standard deviation")
    side_key, corner_key, color_key = jax.random.split(key, 3)
    sides = (spread * jax.random.normal(side_key, sample_shape)).astype(jnp.int32).clip(1, min(height, width))
    corners = jax.random.randint(corner_key, (*sample_shape, 2), 0, jnp.array([height, width]) - sides[..., None] + 1)
    return Squares(corners, sides, jax.random.uniform(color_key, (*sample_shape, frame_count, channel_count)))
