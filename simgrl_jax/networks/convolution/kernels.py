"""A convolution layer's forward pass, input gradient and parameter gradient, computed by XLA on any device.

Activations are [batch, frame, height, width, channel]. A layer with `channel` input channels is applied to each frame
separately. A layer with `frame * channel` concatenates the frames, oldest first, and its output has one frame.
"""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# The backward rule of the activation that produced a layer's input.
Gate = Literal["none", "relu", "guided"]
Strides = tuple[int, ...]  # one for each layer of a stack


class Layer(NamedTuple):
    kernel: jax.Array  # [kernel_size, kernel_size, in_channels, out_channels]
    bias: jax.Array  # [out_channels]


def convolve(images: jax.Array, kernel: jax.Array, stride: int = 1, padding: int = 0) -> jax.Array:
    """Cross-correlates [N, H, W, C] `images` with a [kernel_size, kernel_size, C, out_channels] `kernel`."""
    return lax.conv_general_dilated(
        images,
        kernel,
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )


def apply_gate(gradient: jax.Array, x: jax.Array, gate: Gate) -> jax.Array:
    """Backpropagates `gradient` through the ReLU whose output is `x`. A `guided` gate also zeroes negative values."""
    if gate == "none":
        return gradient
    return jnp.where(x > 0, jnp.maximum(gradient, 0) if gate == "guided" else gradient, 0)


def flip_kernel(kernel: jax.Array) -> jax.Array:
    """Returns the kernel whose fully padded convolution is the transpose of `kernel`'s unpadded one."""
    return kernel[::-1, ::-1].swapaxes(2, 3)


def _fold_frames(x: jax.Array, in_channels: int) -> jax.Array:
    """Reshapes [B, T, H, W, C] to [N, H, W, in_channels], folding T into N, as `vmap` would, or into C."""
    return x.reshape(-1, *x.shape[2:]) if x.shape[-1] == in_channels else lax.collapse(jnp.moveaxis(x, 1, 3), 3)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernels:
    """XLA's default convolutions. Subclasses compute the same values faster on one device type."""

    microbatch_size: int | None = None  # maximum sample count per pass through the stack
    gradient_batch_size: int | None = None  # maximum sample count whose activations are saved for a backward pass

    def supports_stack(self, layers: list[Layer], frames: jax.Array, strides: Strides, device_count: int) -> bool:
        """Returns whether these kernels can run the stack. If not, `convolve_stack` falls back to `Kernels`."""
        return True

    def pack_stack(
        self, layers: list[Layer], frames: jax.Array, strides: Strides
    ) -> tuple[list[Layer], jax.Array, Strides]:
        """Converts `layers`, `frames` and `strides` to the layout that the per-layer methods use."""
        return layers, frames, strides

    def unpack_output(self, y: jax.Array) -> jax.Array:
        """Converts the last layer's output to [batch, height, width, channel]."""
        return y[:, 0]

    def apply_layer(self, x: jax.Array, layer: Layer, stride: int, relu: bool) -> jax.Array:
        y = self._convolve(_fold_frames(x, layer.kernel.shape[2]), layer.kernel.astype(x.dtype), stride)
        y = y + layer.bias.astype(x.dtype)
        return (jnp.maximum(y, 0) if relu else y).reshape(len(x), -1, *y.shape[1:])

    def compute_input_gradient(
        self, x: jax.Array, layer: Layer, stride: int, gradient: jax.Array, gate: Gate
    ) -> jax.Array:
        images, unfold_frames = jax.vjp(lambda x: _fold_frames(x, layer.kernel.shape[2]), x)
        gradient = gradient.reshape(-1, *gradient.shape[2:])
        image_gradient = self._convolve_transposed(images, layer.kernel.astype(x.dtype), stride, gradient)
        return apply_gate(unfold_frames(image_gradient)[0], x, gate)

    def compute_layer_gradient(self, x: jax.Array, layer: Layer, stride: int, gradient: jax.Array) -> Layer:
        gradient = gradient.reshape(-1, *gradient.shape[2:])
        images = _fold_frames(x, layer.kernel.shape[2])
        kernel = self._compute_kernel_gradient(images, layer.kernel.astype(x.dtype), stride, gradient)
        return Layer(kernel.astype(jnp.float32), gradient.sum((0, 1, 2), dtype=jnp.float32))

    def _convolve(self, images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
        return convolve(images, kernel, stride)

    def _convolve_transposed(self, images: jax.Array, kernel: jax.Array, stride: int, gradient: jax.Array) -> jax.Array:
        return jax.linear_transpose(lambda images: convolve(images, kernel, stride), images)(gradient)[0]

    def _compute_kernel_gradient(
        self, images: jax.Array, kernel: jax.Array, stride: int, gradient: jax.Array
    ) -> jax.Array:
        return jax.linear_transpose(lambda kernel: convolve(images, kernel, stride), kernel)(gradient)[0]
