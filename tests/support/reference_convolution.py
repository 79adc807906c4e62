"""A reference implementation of the convolution stack, which the optimized kernels are compared with."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from simgrl_jax.networks.convolution.kernels import Layer


def make_random_layers(rng, shapes):
    """Returns a He-initialized layer with a random bias for each (kernel size, in_channels, out_channels)."""
    return [
        Layer(
            rng.standard_normal((size, size, in_channels, out_channels), np.float32) * (2 / in_channels) ** 0.5 / size,
            rng.standard_normal(out_channels, np.float32) / 10,
        )
        for size, in_channels, out_channels in shapes
    ]


def apply_reference_layer(images, layer, stride):
    y = lax.conv(images.transpose(0, 3, 1, 2), layer.kernel.transpose(3, 2, 0, 1), (stride, stride), "VALID")
    return y.transpose(0, 2, 3, 1) + layer.bias


@jax.custom_gradient
def clip_negative_gradient(x):
    return x, lambda gradient: jnp.maximum(gradient, 0)


def apply_reference_stack(layers, frames, strides, guided=False):
    """Applies `layers` per frame under `vmap`, and concatenates the frames where a layer has more input channels."""
    x = frames
    for index, layer in enumerate(layers):
        if layer.kernel.shape[2] != x.shape[-1]:
            x = jnp.concatenate(list(x.swapaxes(0, 1)), axis=-1)[:, None]
        if index:
            x = clip_negative_gradient(jax.nn.relu(x)) if guided else jax.nn.relu(x)
        x = jax.vmap(apply_reference_layer, (1, None, None), 1)(x, layer, strides[index])
    return x[:, 0]
