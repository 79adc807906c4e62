"""The default encoder: a stack of convolutions."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from simgrl_jax.networks.convolution.kernels import Layer, Strides
from simgrl_jax.networks.convolution.stack import ConvolutionConfig, convolve_stack
from simgrl_jax.networks.initializers import sample_delta_orthogonal, sample_relu_orthogonal

MEAN_PIXEL = 0.35

# From a gradient of the features to the gradient of the frames.
Backpropagation = Callable[[jax.Array], jax.Array]


def _apply_color_gains(kernel: jax.Array, color_gain: float, blue_gain: float) -> jax.Array:
    """The first kernel, as if each pixel's chroma were scaled by `color_gain`, and its blue-yellow axis by both gains.

    The RGB channels are correlated, so without a gain a kernel learns luma long before chroma. The gains do not
    change which functions the layer can represent.
    """
    if color_gain == blue_gain == 1:
        return kernel
    taps = kernel.reshape(-1, 3, kernel.shape[-1])
    gray = taps.mean(axis=1, keepdims=True)
    blue = (taps - gray)[:, 2:] * jnp.array([[-0.5], [-0.5], [1]])
    return (gray + color_gain * (taps - gray + (blue_gain - 1) * blue)).reshape(kernel.shape)


class Trunk(nn.Module):
    """Unpadded convolutions with ReLUs between them. The frames are concatenated after the first `frame_layers`.

    `frame_layers=0` is the usual image-level stack, and any other value SimGRL's feature-level stack.
    """

    filters: tuple[int, ...]
    frame_layers: int
    first_kernel: int
    strides: Strides
    color_gain: float = 1.0
    blue_gain: float = 1.0

    def __call__(self, frames: jax.Array, convolution: ConvolutionConfig | None = None) -> jax.Array:
        """[B, T, H, W, C] floats in [0, 1] to [B, H', W', filters] features of the same dtype."""
        return self.encode_guided(frames, convolution)[0]

    @nn.compact
    def encode_guided(
        self, frames: jax.Array, convolution: ConvolutionConfig | None = None
    ) -> tuple[jax.Array, Backpropagation]:
        """The features, and guided backpropagation from them to the frames."""
        layers, channels = [], frames.shape[-1]
        for index, filters in enumerate(self.filters):
            size = 3 if index else self.first_kernel
            input_channels = channels * frames.shape[1] if index == self.frame_layers else channels
            layers.append(self.declare_layer(index, (size, size, input_channels, filters)))
            channels = filters
        if frames.shape[-1] == 3:  # A preprocessor's channels need not be RGB.
            first_kernel = _apply_color_gains(layers[0].kernel, self.color_gain, self.blue_gain)
            layers[0] = layers[0]._replace(kernel=first_kernel)
        return convolve_stack(layers, frames, self.strides, convolution or ConvolutionConfig())

    def declare_layer(self, index: int, shape: tuple[int, int, int, int]) -> Layer:
        """Declares the parameters of the layer `index`, whose kernel has `shape`."""
        is_patch_layer = index == 0 and self.first_kernel <= self.strides[0]
        # In the strided layers that the paper does not have, a center tap alone would skip most pixels.
        uses_all_taps = is_patch_layer or (index == 1 and self.strides[1] > 1)
        kernel = self.param(
            f"kernel{index}", sample_relu_orthogonal if uses_all_taps else sample_delta_orthogonal, shape
        )

        def initialize_bias(key: jax.Array) -> jax.Array:
            # Without centering, about a third of a patch layer's few filters would start dead.
            return -MEAN_PIXEL * kernel.sum(axis=(0, 1, 2)) if is_patch_layer else jnp.zeros(shape[-1])

        return Layer(kernel, self.param(f"bias{index}", initialize_bias))
