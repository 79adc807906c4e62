"""Convolution kernels optimized for CPUs.

They use only NHWC convolutions and matrix multiplications, the forms that XLA runs fast inside a loop. Wide 3 x 3
layers use Winograd's F(4, 3) along the height axis (Lavin and Gray, 2016): four output rows cost six 1 x 3
convolutions instead of twelve. Transforming the width too costs more in memory traffic than it saves.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from simgrl_jax.networks.convolution.kernels import Kernels, convolve, flip_kernel

# The Winograd transforms of six input rows, of three kernel rows, and back to four output rows.
_INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT_TRANSFORM = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])


def _combine_linearly(matrix: np.ndarray, arrays: list[jax.Array]) -> list[jax.Array]:
    """Computes `matrix @ arrays` as weighted sums that omit the zero weights."""
    terms = ([weight * array for weight, array in zip(row, arrays, strict=True) if weight] for row in matrix.tolist())
    return [sum(remaining, first) for first, *remaining in terms]


def _transform_tiles(images: jax.Array, matrix: np.ndarray) -> list[jax.Array]:
    """Multiplies each tile of rows, at stride 4, by `matrix`: [N, H, W, C] to six [N, tile_count, W, C]."""
    tile_height = matrix.shape[1]
    images = jnp.pad(images, [(0, 0), (0, (tile_height - images.shape[1]) % 4), (0, 0), (0, 0)])
    rows = [images[:, row : images.shape[1] - tile_height + row + 1 : 4] for row in range(tile_height)]
    return lax.optimization_barrier(_combine_linearly(matrix, rows))


def _convolve_winograd(images: jax.Array, kernel: jax.Array) -> jax.Array:
    pairs = zip(
        _transform_tiles(images, _INPUT_TRANSFORM), _combine_linearly(_KERNEL_TRANSFORM, list(kernel)), strict=True
    )
    products = lax.optimization_barrier([convolve(tiles, kernel_row[None]) for tiles, kernel_row in pairs])
    output_rows = _combine_linearly(_OUTPUT_TRANSFORM, products)
    return lax.collapse(jnp.stack(output_rows, axis=2), 1, 3)[:, : images.shape[1] - 2]


def _correlate_with_gradient(images: jax.Array, gradient: jax.Array) -> jax.Array:
    """Computes a kernel's gradient as a convolution, with the channels as the batch and `gradient` as the kernel."""
    return convolve(images.transpose(3, 1, 2, 0), gradient.transpose(1, 2, 0, 3)).transpose(1, 2, 0, 3)


def _extract_patches(images: jax.Array, kernel_size: int, stride: int) -> jax.Array:
    """im2col: [N, H, W, C] to [N, H', W', kernel_size * kernel_size * C], the receptive field of each output pixel."""
    if kernel_size == stride:  # A single transpose, which is slow if XLA fuses it with the producer of `images`.
        rows, columns = images.shape[1] // kernel_size, images.shape[2] // kernel_size
        cropped = lax.optimization_barrier(images)[:, : rows * kernel_size, : columns * kernel_size]
        patches = cropped.reshape(len(images), rows, kernel_size, columns, -1).swapaxes(2, 3)
        return patches.reshape(len(images), rows, columns, -1)
    height, width = images.shape[1] - kernel_size + 1, images.shape[2] - kernel_size + 1
    taps = [
        images[:, y : y + height : stride, x : x + width : stride]
        for y in range(kernel_size)
        for x in range(kernel_size)
    ]
    return jnp.concatenate(taps, axis=-1)


def _gather_patches(images: jax.Array, kernel_size: int, stride: int) -> jax.Array:
    """Like `_extract_patches`, with one copy per patch row. Its transpose would be a slow scatter."""
    batch_size, height, width, channel_count = images.shape
    if kernel_size == stride or channel_count < 8:  # patch rows too short for a speedup
        return _extract_patches(images, kernel_size, stride)
    y_stop, x_stop = height - kernel_size + 1, width - kernel_size + 1
    image, y, x, row = np.ogrid[:batch_size, :y_stop:stride, :x_stop:stride, :kernel_size]
    starts = ((image * height + y + row) * width + x) * channel_count
    dimension_numbers = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,))
    values = lax.optimization_barrier(images).ravel()  # prevents recomputing a value for every patch that contains it
    rows = lax.gather(
        values, starts.reshape(-1, 1), dimension_numbers, (kernel_size * channel_count,), mode="promise_in_bounds"
    )
    return rows.reshape(*starts.shape[:3], -1)


def _flatten_to_matrix(array: jax.Array) -> jax.Array:
    return array.reshape(-1, array.shape[-1])


@dataclasses.dataclass(frozen=True)
class CpuKernels(Kernels):
    microbatch_size: int = 16  # small enough that a layer's input and output stay in cache
    gradient_batch_size: int = 8  # a larger workspace incurs page faults on every call
    min_winograd_channels: int = 32  # minimum channel count; with fewer, the transforms cost as much as they save
    min_winograd_height: int = 16  # minimum input height

    def _should_use_winograd(self, images: jax.Array, kernel: jax.Array, stride: int) -> bool:
        is_large = min(kernel.shape[2:]) >= self.min_winograd_channels and images.shape[1] >= self.min_winograd_height
        # The transforms amplify rounding errors, so they require float32.
        return is_large and len(kernel) == 3 and stride == 1 and images.dtype == jnp.float32

    def _should_use_im2col(self, images: jax.Array, stride: int) -> bool:
        """Returns whether im2col is faster than XLA's convolution, which is slow for small images and few channels."""
        return stride > 1 or images.shape[1] < self.min_winograd_height

    def _convolve(self, images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
        if self._should_use_winograd(images, kernel, stride):
            return _convolve_winograd(images, kernel)
        if self._should_use_im2col(images, stride):
            return _gather_patches(images, len(kernel), stride) @ _flatten_to_matrix(kernel)
        return convolve(images, kernel)

    def _convolve_transposed(self, images: jax.Array, kernel: jax.Array, stride: int, gradient: jax.Array) -> jax.Array:
        if self._should_use_winograd(images, kernel, stride):
            return _convolve_winograd(jnp.pad(gradient, [(0, 0), (2, 2), (2, 2), (0, 0)]), flip_kernel(kernel))
        if self._should_use_im2col(images, stride):
            transpose_patches = jax.linear_transpose(
                lambda images: _extract_patches(images, len(kernel), stride), images
            )
            return transpose_patches(gradient @ _flatten_to_matrix(kernel).T)[0]
        return convolve(gradient, flip_kernel(kernel), padding=len(kernel) - 1)

    def _compute_kernel_gradient(
        self, images: jax.Array, kernel: jax.Array, stride: int, gradient: jax.Array
    ) -> jax.Array:
        if self._should_use_winograd(images, kernel, stride):
            image_tiles = _transform_tiles(images, _INPUT_TRANSFORM)
            gradient_tiles = _transform_tiles(gradient, _OUTPUT_TRANSFORM.T)
            rows = map(_correlate_with_gradient, image_tiles, gradient_tiles)
            return jnp.concatenate(_combine_linearly(_KERNEL_TRANSFORM.T, list(rows)))
        if self._should_use_im2col(images, stride):
            # One operand must be transposed in memory. The barriers select `gradient`, the smaller operand.
            transposed_gradient = lax.optimization_barrier(_flatten_to_matrix(gradient).T)
            patches = _flatten_to_matrix(_gather_patches(images, len(kernel), stride))
            product = lax.optimization_barrier(transposed_gradient @ patches)
            return product.T.reshape(kernel.shape)
        return _correlate_with_gradient(images, gradient)
