"""Adapts a convolution stack to `hopper_products`: dense 3 x 3 layers of stride 1, over groups of 8 samples."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from simgrl_jax.errors import Refusal
from simgrl_jax.networks import hopper_products
from simgrl_jax.networks.convolution.kernels import Gate, Kernels, Layer, Strides, flip_kernel
from simgrl_jax.networks.hopper_products import GROUP_SIZE

SUPPORTED_CHANNEL_COUNTS = (16, 32, 48)  # multiples of the tile width that fit in the registers


def _make_block_diagonal(layers: list[Layer], frame_count: int, channel_count: int) -> list[Layer]:
    """Returns equivalent layers for frames concatenated along the channels: per-frame kernels become block diagonal."""
    dense_layers = []
    for kernel, bias in layers:
        if frame_count > 1 and kernel.shape[2] == channel_count:
            kernel_size, _, in_channels, channel_count = kernel.shape
            blocks = kernel[:, :, None, :, None, :] * jnp.eye(frame_count)[:, None, :, None]
            dense_kernel = blocks.reshape(kernel_size, kernel_size, frame_count * in_channels, -1)
            dense_layers.append(Layer(dense_kernel, jnp.tile(bias, frame_count)))
        else:
            frame_count = 1
            dense_layers.append(Layer(kernel, bias))
    return dense_layers


def _space_to_depth(pixels: jax.Array, cell_counts: tuple[int, int], stride: int) -> jax.Array:
    """[H, W, C, ...] to [*cell_counts, C', ...]: each stride x stride cell becomes channels, padded to full tiles."""
    (height, width), trailing_shape = pixels.shape[:2], pixels.shape[3:]
    no_padding = [(0, 0, 0)] * len(trailing_shape)
    spatial_padding = [(0, cell_counts[0] * stride - height, 0), (0, cell_counts[1] * stride - width, 0), (0, 0, 0)]
    pixels = jax.lax.pad(pixels, jnp.zeros((), pixels.dtype), spatial_padding + no_padding)
    pixels = pixels.reshape(cell_counts[0], stride, cell_counts[1], -1, *trailing_shape).swapaxes(1, 2)
    pixels = pixels.reshape(*cell_counts, -1, *trailing_shape)
    return jax.lax.pad(
        pixels, jnp.zeros((), pixels.dtype), [(0, 0, 0)] * 2 + [(0, -pixels.shape[2] % 16, 0)] + no_padding
    )


def _group_samples(images: jax.Array) -> jax.Array:
    """Converts [B, H, W, C] to [B / 8, W * 8, H, C], the layout of `hopper_products`."""
    return jax.lax.collapse(images.reshape(-1, GROUP_SIZE, *images.shape[1:]).transpose(0, 3, 1, 2, 4), 1, 3)


@dataclasses.dataclass(frozen=True)
class HopperKernels(Kernels):
    multiprocessor_count: int

    def verify_against_xla(self) -> None:
        """Raises `Refusal` unless a small layer matches XLA's results, as Pallas's GPU backend is not yet stable."""
        generator = np.random.default_rng(0)
        x, gradient = generator.standard_normal((2, GROUP_SIZE, 1, 11, 11, 32)).astype(jnp.bfloat16)
        layer = Layer(jnp.asarray(generator.standard_normal((3, 3, 32, 32))), jnp.asarray(np.ones(32)))

        @functools.partial(jax.jit, static_argnums=0)
        def run_forward_and_backward(kernels: Kernels, x: jax.Array, gradient: jax.Array) -> list[jax.Array]:
            x, gradient = (_group_samples(array[:, 0]) if kernels is self else array for array in (x, gradient))
            y = kernels.apply_layer(x, layer, 1, True)
            x_gradient = kernels.compute_input_gradient(x, layer, 1, gradient, "relu")
            return [
                *map(kernels.unpack_output, (y, x_gradient)),
                *kernels.compute_layer_gradient(x, layer, 1, gradient),
            ]

        actual_arrays, expected_arrays = (
            run_forward_and_backward(kernels, x, gradient[:, :, 2:, 2:]) for kernels in (self, Kernels())
        )
        for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
            actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
            if not np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected):
                raise Refusal(
                    f"The Hopper kernels do not match XLA's results under JAX {jax.__version__}. Pass --kernels xla."
                )

    def supports_stack(self, layers: list[Layer], frames: jax.Array, strides: Strides, device_count: int) -> bool:
        stride, *later_strides = strides
        if stride == 1 or any(later_stride > 1 for later_stride in later_strides):
            return False
        if (
            frames.dtype != jnp.bfloat16
            or len(frames) % (GROUP_SIZE * device_count)
            or len(layers[0].kernel) > 3 * stride
        ):
            return False
        packed_layers = jax.eval_shape(
            lambda layers, frames: self.pack_stack(layers, frames, strides)[0], layers, frames
        )
        return all(count in SUPPORTED_CHANNEL_COUNTS for layer in packed_layers for count in layer.kernel.shape[2:])

    def pack_stack(
        self, layers: list[Layer], frames: jax.Array, strides: Strides
    ) -> tuple[list[Layer], jax.Array, Strides]:
        (batch_size, frame_count, height, width, channel_count), stride = frames.shape, strides[0]
        first_layer, *later_layers = _make_block_diagonal(layers, frame_count, channel_count)
        # The first layer's output size plus 2, as its kernel is padded to 3 x 3 cells.
        kernel_size = len(first_layer.kernel)
        cell_counts = (height - kernel_size) // stride + 3, (width - kernel_size) // stride + 3
        images = jnp.moveaxis(frames, 1, 3).reshape(batch_size, height, width, -1)
        x = _group_samples(jax.vmap(lambda image: _space_to_depth(image, cell_counts, stride))(images))
        first_layer = Layer(_space_to_depth(first_layer.kernel, (3, 3), stride), first_layer.bias)
        return [first_layer, *later_layers], x, (1,) * len(layers)

    def unpack_output(self, y: jax.Array) -> jax.Array:
        return jax.lax.collapse(y.reshape(len(y), -1, GROUP_SIZE, *y.shape[2:]).transpose(0, 2, 3, 1, 4), 0, 2)

    def apply_layer(self, x: jax.Array, layer: Layer, stride: int, relu: bool) -> jax.Array:
        return hopper_products.convolve(
            x, *layer, padding=0, gate="relu" if relu else "none", multiprocessor_count=self.multiprocessor_count
        )

    def compute_input_gradient(
        self, x: jax.Array, layer: Layer, stride: int, gradient: jax.Array, gate: Gate
    ) -> jax.Array:
        return hopper_products.convolve(
            gradient, flip_kernel(layer.kernel), x, padding=2, gate=gate, multiprocessor_count=self.multiprocessor_count
        )

    def compute_layer_gradient(self, x: jax.Array, layer: Layer, stride: int, gradient: jax.Array) -> Layer:
        return Layer(
            *hopper_products.compute_layer_gradient(x, gradient, multiprocessor_count=self.multiprocessor_count)
        )
