"""An agent's networks as one hashable value with pure methods. Parameters are passed in."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from simgrl_jax import augment
from simgrl_jax.networks.convolution.stack import ConvolutionConfig, count_microbatches
from simgrl_jax.networks.encoder_variables import (
    COLLECTIONS,
    METRICS,
    Params,
    check_storable,
    check_variables,
    pack_variables,
    unpack_variables,
)
from simgrl_jax.networks.heads import Activation
from simgrl_jax.networks.trunk import Backpropagation
from simgrl_jax.signatures import select_keywords

OptionalKey = jax.Array | None


def _select_encoder_keywords(
    method: Callable[..., Any], convolution: ConvolutionConfig, training: bool
) -> dict[str, Any]:
    """Flax modules name their training flag in any of these ways."""
    flags = dict.fromkeys(("training", "train", "is_training"), training)
    flags |= dict.fromkeys(("deterministic", "use_running_average"), not training)
    return select_keywords(method, convolution=convolution, **flags)


class Critic(NamedTuple):
    """The variables that the critic's loss trains, and that the target copies."""

    trunk: Params  # the encoder's
    projection: Params
    heads: Params


class EncoderOutput(NamedTuple):
    features: jax.Array
    guided: Backpropagation  # to pixels in [0, 1]; a plain gradient if the encoder has no `encode_guided`


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The sizes of the networks' inputs, outputs and heads. The defaults are the paper's."""

    action_size: int
    frame_size: int = 84
    frames: int = 3
    channels: int = 3
    projection: int = 100
    hidden: int = 1024
    precision: Literal["float32", "bfloat16"] = "float32"

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(self.precision)

    @property
    def observation_shape(self) -> tuple[int, int, int, int]:
        return self.frames, self.frame_size, self.frame_size, self.channels


@dataclasses.dataclass(frozen=True)
class Networks:
    """
    Attributes:
        encoder: [B, T, H, W, C] floats in [0, 1] to [B, ...] features, for both the actor and the critic.
        projection: Features to the critic's [B, width] embedding.
        q_heads: That embedding and [B, A] actions to [2, B] values.
        actor: Features to [B, A or more] outputs, of which the first A are the action before tanh.
        training_key: Set during an update. It puts the encoder in training mode, and seeds its dropout.
    """

    architecture: Architecture
    encoder: nn.Module
    projection: nn.Module
    q_heads: nn.Module
    actor: nn.Module
    convolution: ConvolutionConfig = dataclasses.field(default_factory=ConvolutionConfig)
    training_key: OptionalKey = None

    @property
    def dtype(self) -> jnp.dtype:
        return self.architecture.dtype

    @property
    def has_guided_backpropagation(self) -> bool:
        return hasattr(self.encoder, "encode_guided")

    def set_matmul_precision(self) -> contextlib.AbstractContextManager[None]:
        """Products traced in this context compute in `architecture.precision`.

        By default XLA rounds float32 operands to TF32 on recent NVIDIA GPUs, and to bfloat16 on TPUs.
        """
        if self.architecture.precision == "float32":
            return jax.default_matmul_precision("highest")
        return contextlib.nullcontext()

    def count_gradient_microbatches(self, trunk: Params, batch_size: int) -> int:
        """Into how many microbatches to split a batch for its gradient."""
        is_sharded = self.convolution.mesh is not None and self.convolution.mesh.size > 1
        if is_sharded or COLLECTIONS in trunk:  # Batch statistics must cover the complete batch.
            return 1
        return count_microbatches(batch_size, self.convolution.kernels.gradient_batch_size)

    def initialize(self, key: jax.Array) -> tuple[Critic, Params]:
        """The critic's and the actor's variables, from the modules' initializers."""
        keys = jax.random.split(key, 5)
        frames = jnp.zeros((1, *self.architecture.observation_shape), self.dtype)
        keywords = _select_encoder_keywords(self.encoder.__call__, ConvolutionConfig(), training=False)
        features, variables = self.encoder.init_with_output({"params": keys[0], "dropout": keys[1]}, frames, **keywords)
        check_variables(self.encoder, variables)
        embedding, projection = self.projection.init_with_output(keys[2], features)
        heads = self.q_heads.init(keys[3], embedding, jnp.zeros((1, self.architecture.action_size)))
        actor = self.actor.init(keys[4], features)
        critic = Critic(pack_variables(variables), projection.get("params", {}), heads["params"])
        for name, params in zip(("encoder", "projection", "q_heads", "actor"), (*critic, actor["params"]), strict=True):
            check_storable(name, params)
        return critic, actor["params"]

    def get_shapes(self) -> tuple[Critic, Params]:
        """The shapes of what `initialize` returns. This starts no JAX backend."""
        return jax.eval_shape(lambda: self.initialize(jax.random.key(0)))

    def make_zero_features(self, trunk: Params) -> jax.Array:
        """Zeros in the shape of one sample's features."""
        unsharded = dataclasses.replace(self, convolution=ConvolutionConfig())
        frames = jnp.zeros((1, *self.architecture.observation_shape))
        return jnp.zeros_like(jax.eval_shape(unsharded.encode, trunk, frames))

    def encode(self, trunk: Params, frames: jax.Array) -> jax.Array:
        """[B, T, H, W, C] frames, uint8 or floats in [0, 1], to [B, ...] features."""
        return self._apply_encoder("__call__", trunk, frames)[0]

    def encode_guided(self, trunk: Params, frames: jax.Array) -> EncoderOutput:
        if self.has_guided_backpropagation:
            return EncoderOutput(*self._apply_encoder("encode_guided", trunk, frames)[0])

        @augment.skip_range_checks()
        def backpropagate(gradient: jax.Array) -> jax.Array:
            params, pixels, gradient = jax.lax.stop_gradient((trunk, augment.to_float(frames), gradient))
            return jax.vjp(lambda pixels: self.encode(params, pixels), pixels)[1](gradient)[0]

        return EncoderOutput(self.encode(trunk, frames), backpropagate)

    def update_encoder_state(self, trunk: Params, frames: jax.Array) -> tuple[Params, list[dict[str, jax.Array]]]:
        """`trunk` with its state collections updated on `frames`, and each metric that the encoder has sown."""
        variables = self._apply_encoder("__call__", trunk, frames)[1]
        sown = traverse_util.flatten_dict(variables.get(METRICS, {}))
        # `sow` collects a tuple, unless it is given a `reduce_fn`.
        metrics = [{path[-1]: value[-1] if isinstance(value, tuple) else value} for path, value in sown.items()]
        return trunk | pack_variables(variables), metrics

    @augment.skip_range_checks()
    def _apply_encoder(self, method: str, trunk: Params, frames: jax.Array) -> tuple[Any, Any]:
        """The method's result, and in training mode the updated collections."""
        training = self.training_key is not None
        return self.encoder.apply(
            unpack_variables(self.encoder, trunk),
            augment.to_float(frames).astype(self.dtype),
            method=method,
            mutable=nn.DenyList("params") if training else (),
            rngs=None if self.training_key is None else {"dropout": self.training_key},
            **_select_encoder_keywords(getattr(self.encoder, method), self.convolution, training),
        )

    def project(self, projection: Params, features: jax.Array) -> jax.Array:
        return self.projection.apply({"params": projection}, features)  # type: ignore[return-value]

    def embed(
        self, projection: Params, features: jax.Array, relu: Activation = nn.relu, dropout: OptionalKey = None
    ) -> jax.Array:
        """The input of the Q heads. Here and below, `dropout` is a key for a subclass whose heads have dropout."""
        return self.project(projection, features)

    def q(
        self,
        critic: Critic,
        features: jax.Array,
        action: jax.Array,
        relu: Activation = nn.relu,
        dropout: OptionalKey = None,
    ) -> jax.Array:
        """Both Q values, [2, B]."""
        embedding = self.embed(critic.projection, features, relu, dropout)
        keywords = select_keywords(self.q_heads.__call__, relu=relu)
        return self.q_heads.apply({"params": critic.heads}, embedding, action, **keywords)  # type: ignore[return-value]

    def apply_actor(self, actor: Params, features: jax.Array, dropout: OptionalKey = None) -> jax.Array:
        """The actor's raw outputs."""
        return self.actor.apply({"params": actor}, features)  # type: ignore[return-value]

    def compute_mode(self, actor: Params, features: jax.Array, dropout: OptionalKey = None) -> jax.Array:
        """The [B, A] actions without exploration."""
        return jnp.tanh(self.apply_actor(actor, features, dropout)[:, : self.architecture.action_size])

    def encode_center(self, trunk: Params, frames: jax.Array) -> jax.Array:
        """The features for acting. The frames may be larger than the input, by the weak augmentation's margin."""
        return self.encode(trunk, augment.center_crop(frames, self.architecture.frame_size))

    def select_actions(self, trunk: Params, actor: Params, frames: jax.Array) -> jax.Array:
        """The [B, A] actions of an evaluation, for [B, T, H, W, C] frames."""
        with self.set_matmul_precision():
            return self.compute_mode(actor, self.encode_center(trunk, frames))
