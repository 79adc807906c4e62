"""SODA (Hansen and Wang, 2021): an auxiliary task predicts a clean crop's EMA embedding from an overlaid crop."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from simgrl_jax.agents.augmentations import Crop
from simgrl_jax.agents.components import make_default_algorithm
from simgrl_jax.agents.gradients import apply_gradients
from simgrl_jax.agents.losses import Plain, compute_direction_error
from simgrl_jax.agents.parts import AgentState, Algorithm, RandomParams, SamplingContext, UpdateContext
from simgrl_jax.config.settings import Settings
from simgrl_jax.networks.encoder_variables import Params
from simgrl_jax.networks.networks import Critic, EncoderOutput, Networks
from simgrl_jax.networks.predictors import Block


class Crops(NamedTuple):
    """Two weak views of the auxiliary batch, and the strong augmentation's parameters for the first."""

    online: jax.Array
    target: jax.Array
    strong: RandomParams


class LatentState(NamedTuple):
    projector: Params
    predictor: Params
    target: tuple[Params, Params]  # EMA targets of the trunk and the projector
    optimizer: optax.OptState  # of the trunk, the projector and the predictor


@dataclasses.dataclass(frozen=True)
class LatentConsistency:
    learning_rate: float
    target_rate: float = 0.005

    def init(self, key: jax.Array, networks: Networks, critic: Critic) -> LatentState:
        block, keys = _make_block(networks), jax.random.split(key)
        projector = block.init(keys[0], networks.make_zero_features(critic.trunk))["params"]
        predictor = block.init(keys[1], jnp.zeros((1, block.width)))["params"]
        optimizer = optax.adam(self.learning_rate).init((critic.trunk, projector, predictor))
        return LatentState(projector, predictor, jax.tree.map(jnp.copy, (critic.trunk, projector)), optimizer)

    def draw(self, key: jax.Array, context: SamplingContext) -> Crops:
        keys = jax.random.split(key, 4)
        frames = context.sample_auxiliary_batch(keys[0]).observation
        online, target = (context.apply_weak(key, frames) for key in keys[1:3])
        return Crops(online, target, context.draw_strong(keys[3], len(frames)))

    def update(self, agent: AgentState, step: UpdateContext, clean: EncoderOutput) -> tuple[AgentState, jax.Array]:
        networks, state, crops, block = step.networks, agent.auxiliary, step.draws.auxiliary, _make_block(step.networks)

        def embed(trunk: Params, projector: Params, frames: jax.Array) -> jax.Array:
            return block.apply({"params": projector}, networks.encode(trunk, frames))  # type: ignore[return-value]

        def compute_loss(params: tuple[Params, Params, Params]) -> jax.Array:
            trunk, projector, predictor = params
            online = embed(trunk, projector, step.augmented(crops.strong, crops.online))
            return compute_direction_error(block.apply({"params": predictor}, online), target, 1e-12)  # type: ignore[arg-type]

        target = embed(state.target[0], state.target[1], crops.target)
        params = agent.critic.trunk, state.projector, state.predictor
        # No microbatches, because BatchNorm needs the complete batch.
        loss, gradient = jax.value_and_grad(compute_loss)(params)
        (trunk, projector, predictor), optimizer = apply_gradients(
            optax.adam(self.learning_rate), params, state.optimizer, gradient
        )
        targets = optax.incremental_update((trunk, projector), state.target, self.target_rate)
        state = LatentState(projector, predictor, targets, optimizer)
        return agent._replace(critic=agent.critic._replace(trunk=trunk), auxiliary=state), loss


def _make_block(networks: Networks) -> Block:
    return Block(networks.architecture.projection, networks.dtype)


def make_algorithm(settings: Settings) -> Algorithm:
    return dataclasses.replace(
        make_default_algorithm(settings),
        weak=Crop(settings.crop_margin),
        critic_loss=Plain(),
        auxiliary=LatentConsistency(settings.auxiliary_learning_rate),
    )
