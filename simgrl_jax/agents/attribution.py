"""Attribution of a critic's value to pixels."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from simgrl_jax.networks.heads import guided_relu
from simgrl_jax.networks.networks import Critic, EncoderOutput, Networks


def compute_attribution(networks: Networks, critic: Critic, encoded: EncoderOutput, action: jax.Array) -> jax.Array:
    """The gradient of the first Q value with respect to pixels in [0, 1], as [B, T, H, W, C]. Not differentiable.

    It is a guided gradient if the encoder supports that, and else a plain one.
    """
    critic, features = lax.stop_gradient((critic, encoded.features))
    relu = guided_relu if networks.has_guided_backpropagation else nn.relu
    return encoded.guided(jax.grad(lambda features: networks.q(critic, features, action, relu)[0].sum())(features))


def compute_quantile_mask(magnitude: jax.Array, quantile: float) -> jax.Array:
    """Marks the pixels of non-negative [..., H, W] maps that reach their map's interpolated quantile."""
    pixel_count = magnitude.shape[-2] * magnitude.shape[-1]
    marked_count = pixel_count - math.ceil(round(quantile * (pixel_count - 1), 6))
    # Non-negative floats have the order of their bit patterns, and a bitwise search is faster than a sort.
    bit_count = 8 * magnitude.dtype.itemsize
    bits = lax.bitcast_convert_type(magnitude, jnp.dtype(f"int{bit_count}"))
    threshold = jnp.zeros((*magnitude.shape[:-2], 1, 1), bits.dtype)
    for bit in reversed(range(bit_count - 1)):
        candidate = threshold | 1 << bit
        has_enough = jnp.sum(bits >= candidate, axis=(-2, -1), keepdims=True) >= marked_count
        threshold = jnp.where(has_enough, candidate, threshold)
    return bits >= threshold
