"""EAR's separator, which extracts the environment-agnostic part of the features, and the networks that use it.

Its running statistics are stored among its parameters. They have no gradient in training, so Adam ignores them.
"""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

from simgrl_jax.errors import Refusal
from simgrl_jax.networks.convolution.kernels import convolve
from simgrl_jax.networks.encoder_variables import Params
from simgrl_jax.networks.heads import Activation
from simgrl_jax.networks.initializers import sample_delta_orthogonal
from simgrl_jax.networks.networks import Critic, Networks, OptionalKey

HIDDEN_CHANNELS = 16

_BATCH_NORM = nn.BatchNorm(momentum=0.9, epsilon=1e-5, dtype=jnp.float32, use_fast_variance=False)


def initialize_separator(key: jax.Array, channels: int) -> Params:
    """The convolutions have no bias, which BatchNorm would cancel."""
    sizes = [(channels, HIDDEN_CHANNELS), (HIDDEN_CHANNELS, HIDDEN_CHANNELS), (HIDDEN_CHANNELS, channels)]
    return {
        f"layer{index}": {"kernel_padded": sample_delta_orthogonal(jax.random.fold_in(key, index), (3, 3, *size))}
        | {name: jnp.ones(size[1]) for name in ("scale", "variance")}
        | {name: jnp.zeros(size[1]) for name in ("bias", "mean")}
        for index, size in enumerate(sizes)
    }


def sample_dropout_masks(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """[*shape, 2, HIDDEN_CHANNELS] random bits for both dropouts. `nn.Dropout` would sample 32 times as many words."""
    bit_indices = jnp.arange(2 * HIDDEN_CHANNELS, dtype=jnp.uint32).reshape(2, HIDDEN_CHANNELS)
    return jax.random.bits(key, shape, jnp.uint32)[..., None, None] >> bit_indices & 1


def apply_separator(
    params: Params, features: jax.Array, dropout: OptionalKey, relu: Activation = nn.relu
) -> tuple[jax.Array, Params]:
    """Takes the trunk's [B, H, W, C] features, before their ReLU. A `dropout` key selects training mode.

    Returns:
        The agnostic part, as [B, H, W, C] float32, and `params` with the running statistics after this batch.
    """
    x, updated = features, {}
    masks = None if dropout is None else sample_dropout_masks(dropout, features.shape[:-1])
    for index in range(len(params)):
        layer = params[f"layer{index}"]
        x = relu(x)
        if index and masks is not None:
            x *= 2 * masks[..., index - 1, :]
        x = convolve(x.astype(features.dtype), layer["kernel_padded"].astype(features.dtype), padding=1)
        variables = {"params": layer, "batch_stats": {"mean": layer["mean"], "var": layer["variance"]}}
        x, state = _BATCH_NORM.apply(variables, x, use_running_average=masks is None, mutable="batch_stats")
        statistics = state["batch_stats"]
        updated[f"layer{index}"] = layer | {"mean": statistics["mean"], "variance": statistics["var"]}
    return x, updated


@dataclasses.dataclass(frozen=True)
class SeparatorNetworks(Networks):
    """The actor and the critic's projection each begin with a separator."""

    def count_gradient_microbatches(self, trunk: Params, batch_size: int) -> int:
        return 1  # Batch statistics must cover the complete batch.

    def initialize(self, key: jax.Array) -> tuple[Critic, Params]:
        base_key, critic_key, actor_key = jax.random.split(key, 3)
        critic, actor = super().initialize(base_key)
        *leading_shape, channels = self.make_zero_features(critic.trunk).shape
        if len(leading_shape) != 3:
            raise Refusal("ear's separator is convolutional, so its encoder must return (B, H, W, C) features.")
        projection = critic.projection | {"separator": initialize_separator(critic_key, channels)}
        return critic._replace(projection=projection), actor | {"separator": initialize_separator(actor_key, channels)}

    def embed(
        self, projection: Params, features: jax.Array, relu: Activation = nn.relu, dropout: OptionalKey = None
    ) -> jax.Array:
        return self.project(projection, apply_separator(projection["separator"], features, dropout, relu)[0])

    def apply_actor(self, actor: Params, features: jax.Array, dropout: OptionalKey = None) -> jax.Array:
        return super().apply_actor(actor, apply_separator(actor["separator"], features, dropout)[0])
