"""The Flax modules after the encoder. Parameters are float32, and `dtype` is that of the wide matrix products."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from simgrl_jax.networks.convolution.kernels import apply_gate
from simgrl_jax.networks.initializers import sample_orthogonal

Activation = Callable[[jax.Array], jax.Array]


@jax.custom_vjp
def guided_relu(x: jax.Array) -> jax.Array:
    """A ReLU that backpropagates only positive gradients."""
    return nn.relu(x)


guided_relu.defvjp(lambda x: (nn.relu(x), x), lambda x, gradient: (apply_gate(gradient, x, "guided"),))


class Projection(nn.Module):
    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        """[B, ...] to [B, width] float32 in (-1, 1)."""
        linear = nn.Dense(self.width, dtype=self.dtype, kernel_init=sample_orthogonal, name="linear")
        x = linear(features.reshape(len(features), -1))
        return jnp.tanh(nn.LayerNorm(epsilon=1e-5, use_fast_variance=False, dtype=jnp.float32, name="norm")(x))


class Perceptron(nn.Module):
    hidden_size: int
    output_size: int
    dtype: DTypeLike
    relu: Activation = nn.relu
    kernel_init: nn.initializers.Initializer = sample_orthogonal  # type: ignore[assignment]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """[B, inputs] to [B, output_size] float32."""
        for name in ("linear0", "linear1"):
            x = self.relu(nn.Dense(self.hidden_size, dtype=self.dtype, kernel_init=self.kernel_init, name=name)(x))
        return nn.Dense(self.output_size, dtype=jnp.float32, kernel_init=self.kernel_init, name="linear2")(x)


class Actor(nn.Module):
    projection_size: int
    hidden_size: int
    output_size: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        """[B, ...] features to [B, output_size] raw outputs."""
        embedding = Projection(self.projection_size, self.dtype, name="projection")(features)
        return Perceptron(self.hidden_size, self.output_size, self.dtype, name="perceptron")(embedding)


class TwinQ(nn.Module):
    hidden_size: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, embedding: jax.Array, action: jax.Array, relu: Activation = nn.relu) -> jax.Array:
        """Both Q values as [2, B], from the critic's [B, width] projection and [B, A] actions."""
        twins = nn.vmap(Perceptron, variable_axes={"params": 0}, split_rngs={"params": True}, in_axes=None, axis_size=2)
        inputs = jnp.concatenate([embedding, action], axis=-1)
        return twins(self.hidden_size, 1, self.dtype, relu, name="twins")(inputs)[..., 0]
