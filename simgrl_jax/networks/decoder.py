"""SGQN's mask decoder."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from simgrl_jax import augment
from simgrl_jax.networks.convolution.kernels import Layer
from simgrl_jax.networks.convolution.stack import ConvolutionConfig, convolve_stack

# For a 3-tap kernel on a 2x upsampled signal, the taps on the earlier and the later sample: [phase, 2, tap].
_PHASE_TAPS = np.array([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], np.float32)


def _apply_padded_layer(x: jax.Array, layer: Layer, convolution: ConvolutionConfig) -> jax.Array:
    return convolve_stack([layer], jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])[:, None], (1,), convolution)[0]


def apply_upsampled_layer(x: jax.Array, layer: Layer, convolution: ConvolutionConfig) -> jax.Array:
    """Upsamples [B, H, W, C] 2x by nearest neighbor and applies a zero-padded 3 x 3 layer, at 4/9 of the arithmetic.

    Each of the four phases of the result is a 2 x 2 convolution of `x` itself.
    """
    batch, height, width, channels = x.shape
    kernel = jnp.einsum("pay,qbx,yxio->abipqo", _PHASE_TAPS, _PHASE_TAPS, layer.kernel, precision="highest")
    y = _apply_padded_layer(x, Layer(kernel.reshape(2, 2, channels, -1), jnp.tile(layer.bias, 4)), convolution)
    y = y.reshape(batch, height + 1, width + 1, 2, 2, -1).swapaxes(2, 3)  # [B, H + 1, p, W + 1, q, outputs]
    rows = jnp.stack([y[:, :-1, 0], y[:, 1:, 1]], axis=2)
    return jnp.stack([rows[:, :, :, :-1, 0], rows[:, :, :, 1:, 1]], axis=4).reshape(batch, 2 * height, 2 * width, -1)


class MaskDecoder(nn.Module):
    frames: int
    frame_size: int
    dtype: DTypeLike
    filters: tuple[int, int, int] = (32, 128, 64)

    @nn.compact
    def __call__(self, embedding: jax.Array, action: jax.Array, convolution: ConvolutionConfig) -> jax.Array:
        """From a [B, width] projection and [B, A] actions to [B, T, H, W, 3] float32 logits."""
        size = math.ceil(self.frame_size / 4)
        # PyTorch's default initial scale, which the authors' decoder keeps.
        initializer = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        layers = [
            Layer(
                self.param(f"kernel{index}", initializer, (3, 3, inputs, outputs)),
                self.param(f"bias{index}", nn.initializers.zeros, (outputs,)),
            )
            for index, (inputs, outputs) in enumerate(
                zip(self.filters, (*self.filters[1:], 3 * self.frames), strict=True)
            )
        ]
        linear = nn.Dense(size * size * self.filters[0], dtype=self.dtype, kernel_init=initializer, name="linear")
        x = linear(jnp.concatenate([embedding, action], axis=-1)).reshape(len(action), size, size, -1)
        x = _apply_padded_layer(nn.relu(x), layers[0], convolution)
        for layer in layers[1:]:
            x = apply_upsampled_layer(nn.relu(x), layer, convolution)
        return augment.split_frames(x[:, : self.frame_size, : self.frame_size], self.frames).astype(jnp.float32)
