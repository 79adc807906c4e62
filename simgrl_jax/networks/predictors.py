"""The networks of SODA's and EAR's auxiliary tasks. They run only in training, on batch statistics."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def _normalize_batch(x: jax.Array) -> jax.Array:
    """BatchNorm without running statistics, over the batch of all devices."""
    axes = tuple(range(x.ndim - 1))
    return nn.LayerNorm(1e-5, jnp.float32, reduction_axes=axes, use_fast_variance=False, name="norm")(x)


class Block(nn.Module):
    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """[B, ...] to [B, width] float32."""
        # The normalization would cancel a bias.
        x = nn.Dense(self.width, use_bias=False, dtype=self.dtype, name="linear0")(x.reshape(len(x), -1))
        return nn.Dense(self.width, dtype=jnp.float32, name="linear1")(nn.relu(_normalize_batch(x)))


class Transition(nn.Module):
    dtype: DTypeLike

    @nn.compact
    def __call__(self, features: jax.Array, action: jax.Array) -> jax.Array:
        """From [B, H, W, C] features and [B, A] actions to the next features."""
        channels = features.shape[-1]
        tiled = jnp.broadcast_to(action[:, None, None], (*features.shape[:-1], action.shape[-1]))
        x = nn.Conv(3 * channels, (3, 3), dtype=self.dtype, name="layer0")(jnp.concatenate([features, tiled], -1))
        return nn.relu(nn.Conv(channels, (3, 3), dtype=self.dtype, name="layer1")(_normalize_batch(nn.relu(x))))
