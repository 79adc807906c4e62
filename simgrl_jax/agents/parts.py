"""The values that an update works on, and the protocol of each component of an algorithm.

Any component but the encoder may also define `compute_metrics(agent, step) -> Metrics`, which is called after each
update. `StrongAugmentation.draw` and `WeakAugmentation.__call__` receive `update_count` if they declare that keyword.
"""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import numpy as np
import optax

from simgrl_jax import augment
from simgrl_jax.errors import Refusal
from simgrl_jax.networks.encoder_variables import Params
from simgrl_jax.networks.networks import Architecture, Critic, EncoderOutput, Networks
from simgrl_jax.replay.buffer import Batch
from simgrl_jax.signatures import select_keywords

Metrics = dict[str, jax.Array]  # scalars, whose means are logged under these names
LossOutput = jax.Array | tuple[jax.Array, Metrics]  # a scalar loss, alone or with metrics
RandomParams = Any  # what a component's `draw` returns: a pytree whose leaves are per sample or scalar


class AgentState(NamedTuple):
    """All learned state. The actor uses the critic's encoder."""

    critic: Critic
    target: Critic
    actor: Params
    critic_optimizer: optax.OptState
    actor_optimizer: optax.OptState
    log_temperature: Any = None  # SAC's
    temperature_optimizer: Any = None
    learner: Any = None  # any other state of the learner
    auxiliary: Any = None  # the auxiliary task's state


class UpdateRandomness(NamedTuple):
    """An update's random values. They are sampled separately, so that tests can supply a reference's."""

    next_noise: jax.Array  # [B, A] standard normal
    actor_noise: jax.Array  # [B, A] standard normal
    dropout: jax.Array  # a PRNG key
    strong: RandomParams = None
    critic: RandomParams = None
    actor: RandomParams = None
    auxiliary: RandomParams = None


class SamplingContext(NamedTuple):
    """The inputs for sampling a component's random parameters."""

    algorithm: "Algorithm"
    batch: Batch  # after the weak augmentation
    images: jax.Array | None  # the [N, size, size, 3] overlay bank, if the strong augmentation needs one
    sample_auxiliary_batch: Callable[[jax.Array], Batch]  # from a key to an independent batch, without augmentation
    update_count: jax.Array  # int32: the number of earlier updates

    def apply_weak(self, key: jax.Array, frames: jax.Array) -> jax.Array:
        weak = self.algorithm.weak
        return weak(key, frames, **select_keywords(weak, update_count=self.update_count))

    def draw_strong(self, key: jax.Array, batch_size: int | None = None) -> RandomParams:
        """Samples the strong augmentation's parameters, by default for `batch`."""
        strong = self.algorithm.get_strong()
        return draw_augmentation(strong, key, batch_size or len(self.batch.action), self.images, self.update_count)


class UpdateContext(NamedTuple):
    """The inputs that the components of one update share. Protocols call it `step`."""

    algorithm: "Algorithm"
    networks: Networks
    batch: Batch  # after the weak augmentation
    draws: UpdateRandomness  # the results of the components' `draw` methods
    initial_state: AgentState  # before this update
    update_count: jax.Array  # int32: the number of earlier updates

    def augmented(self, params: RandomParams, frames: jax.Array) -> jax.Array:
        """`frames` under the strong augmentation with `params`, as floats."""
        return self.algorithm.get_strong().apply(params, augment.to_float(frames))

    def strong_view(self) -> jax.Array:
        """`batch.observation` under the strong augmentation with `draws.strong`."""
        return self.augmented(self.draws.strong, self.batch.observation)

    def dropout(self, name: str) -> jax.Array:
        """A PRNG key for each `name`. The name is hashed into the key, so renaming one changes results."""
        return jax.random.fold_in(self.draws.dropout, zlib.crc32(name.encode()))


class WeakAugmentation(Protocol):
    @property
    def margin(self) -> int:
        """By how many pixels a stored frame's size exceeds the encoder's input size."""

    def __call__(self, key: jax.Array, frames: jax.Array) -> jax.Array: ...


class StrongAugmentation(Protocol):
    def image_size(self, frames: int, frame_size: int) -> int | None:
        """The size of the overlay images that it needs, if any."""

    def draw(self, key: jax.Array, batch_size: int, images: jax.Array | None) -> RandomParams: ...

    def apply(self, params: RandomParams, frames: jax.Array) -> jax.Array: ...


def draw_augmentation(
    strong: StrongAugmentation,
    key: jax.Array,
    batch_size: int,
    images: jax.Array | None,
    update_count: jax.Array | None,
) -> RandomParams:
    """Calls `strong.draw`, with `update_count` if it declares that keyword."""
    return strong.draw(key, batch_size, images, **select_keywords(strong.draw, update_count=update_count))


class CriticLoss(Protocol):
    def draw(self, key: jax.Array, context: SamplingContext) -> RandomParams: ...

    def next_views(self, step: UpdateContext) -> tuple[jax.Array, jax.Array]:
        """The next observation for the actor and for the target critic, from which the Bellman targets come."""

    def gradient(self, critic: Critic, step: UpdateContext, target: jax.Array) -> tuple[LossOutput, Critic]:
        """The loss and the critic's gradient, given the [B] Bellman targets."""


class ActorInputs(NamedTuple):
    """The actor acts on each of `views` with its noise, and the critic evaluates each action on `critic_features`."""

    views: list[jax.Array]  # features
    noises: list[jax.Array]  # each [B, A]
    critic_features: jax.Array


class ActorLoss(Protocol):
    def draw(self, key: jax.Array, context: SamplingContext) -> RandomParams: ...

    def inputs(self, critic: Critic, step: UpdateContext, clean: jax.Array) -> ActorInputs:
        """The inputs of the learner's actor objective. `clean` is the features of `step.batch.observation`."""


class AuxiliaryTask(Protocol):
    def init(self, key: jax.Array, networks: Networks, critic: Critic) -> Any:
        """The task's state, which becomes `AgentState.auxiliary`."""

    def draw(self, key: jax.Array, context: SamplingContext) -> RandomParams: ...

    def update(self, agent: AgentState, step: UpdateContext, clean: EncoderOutput) -> tuple[AgentState, LossOutput]:
        """The agent after one step, and the loss. `clean` is the observation encoded by `agent.critic`."""


class Learner(Protocol):
    """The heads, the optimizers, exploration, the Bellman target and the actor's objective."""

    @property
    def actor_interval(self) -> int:
        """The actor, the target, the encoder's state and the auxiliary task are updated every this many updates."""

    def make_networks(self, architecture: Architecture, encoder: nn.Module) -> Networks: ...

    def init(self, networks: Networks, critic: Critic, actor: Params) -> AgentState: ...

    def explore(
        self, networks: Networks, agent: AgentState, features: jax.Array, noise: jax.Array, update_count: jax.Array
    ) -> jax.Array:
        """The [E, A] training actions in [-1, 1], given [E, A] standard normal `noise`."""

    def compute_target(self, agent: AgentState, step: UpdateContext) -> jax.Array:
        """The [B] Bellman targets."""

    def update_critic(self, agent: AgentState, step: UpdateContext, gradient: Critic) -> AgentState: ...

    def update_actor(self, agent: AgentState, step: UpdateContext, clean: jax.Array) -> tuple[AgentState, Metrics]:
        """`clean` is the features of `step.batch.observation`, after the critic's step."""

    def update_target(self, agent: AgentState, step: UpdateContext) -> AgentState: ...


class Preprocessor(Protocol):
    """Fitted once after the warm-up, then frozen. The replay buffer and the encoder receive its output frames."""

    def init(self, key: jax.Array, frame_size: int) -> Params:
        """Its initial parameters, as nested dictionaries of arrays. Must work under `jit`."""

    def fit(self, key: jax.Array, params: Params, frames: np.ndarray) -> tuple[Params, Metrics]:
        """The parameters after fitting to the warm-up's [N, H, W, 3] uint8 frames. Not called under `jit`."""

    def apply(self, params: Params, frames: jax.Array, key: jax.Array | None) -> jax.Array:
        """[N, H, W, 3] uint8 to [N, S, S, C] uint8. `key` is None in evaluation."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Algorithm:
    """A frozen value of frozen components, so that a variant is one `dataclasses.replace`.

    `encoder` is any Flax module from [B, T, H, W, C] floats in [0, 1] to [B, ...] features. See docs/extending.md for
    its optional keywords and methods.
    """

    encoder: nn.Module
    learner: Learner
    weak: WeakAugmentation
    critic_loss: CriticLoss
    actor_loss: ActorLoss
    strong: StrongAugmentation | None = None
    auxiliary: AuxiliaryTask | None = None
    preprocessor: Preprocessor | None = None

    def get_strong(self) -> StrongAugmentation:
        if not self.strong:
            raise Refusal(
                "A component reads the strong view, but the algorithm has no strong augmentation. "
                "Add --strong-augmentation, or extend --algorithm svea."
            )
        return self.strong
