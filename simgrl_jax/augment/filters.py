"""Random convolution, which changes colors and textures and preserves shapes."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from simgrl_jax.augment.batching import map_stacks
from simgrl_jax.augment.layouts import accept_single_image, check_unambiguous_stacks
from simgrl_jax.augment.pixels import from_float, get_compute_dtype, scale_to_float
from simgrl_jax.augment.ranges import check_unit_range
from simgrl_jax.augment.validation import broadcast_to_stacks, check_stack_layout


@accept_single_image
def convolution(frames: chex.Array, kernels: chex.Array) -> jax.Array:
    """Convolves each stack with its own kernel, with edge padding, and applies a sigmoid (Lee et al., 2020).

    Args:
        frames: (..., frame, height, width, channel).
        kernels: (..., 3, 3, channel, channel), as row, column, input and output. They apply to values in 0..1 and
            are not flipped: tap `(0, 0)` reads the pixel above and to the left.
    """
    frames = check_unit_range("frames", check_stack_layout(frames))
    channel_count = frames.shape[-1]
    kernels = broadcast_to_stacks("kernels", kernels, frames, (3, 3, channel_count, channel_count))
    return map_stacks(_filter_stack, frames, kernels.astype(get_compute_dtype(frames.dtype)))


@accept_single_image
def random_convolution(key: chex.PRNGKey, frames: chex.Array) -> jax.Array:
    """Applies `convolution` with standard normal kernels."""
    frames = check_unambiguous_stacks(frames)
    channel_count = frames.shape[-1]
    return convolution(frames, jax.random.normal(key, (*frames.shape[:-4], 3, 3, channel_count, channel_count)))


def _filter_stack(frames: jax.Array, kernel: jax.Array) -> jax.Array:
    _, height, width, channel_count = frames.shape
    # Per-stack kernels would lower to a grouped convolution, and a channels-last layout would not fill a SIMD register.
    padded = jnp.pad(jnp.moveaxis(frames, -1, 0), [(0, 0), (0, 0), (1, 1), (1, 1)], "edge")
    planes = jax.lax.optimization_barrier(scale_to_float(padded, kernel.dtype))
    output_planes = [
        sum(
            planes[input_channel, :, y : y + height, x : x + width] * kernel[y, x, input_channel, output_channel]
            for y, x, input_channel in np.ndindex(3, 3, channel_count)
        )
        for output_channel in range(channel_count)
    ]
    output_planes = jax.lax.optimization_barrier(
        [from_float(jax.nn.sigmoid(logits), frames.dtype) for logits in output_planes]
    )
    return jnp.stack(output_planes, axis=-1)
