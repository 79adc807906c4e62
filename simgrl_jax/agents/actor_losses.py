"""The values of the `actor_loss` setting: on which views the actor trains."""

import dataclasses

import jax

from simgrl_jax.agents.losses import interleave_views
from simgrl_jax.agents.parts import ActorInputs, RandomParams, SamplingContext, UpdateContext
from simgrl_jax.networks.networks import Critic


@dataclasses.dataclass(frozen=True)
class SacActorLoss:
    """The actor and the critic both use the clean features."""

    def draw(self, key: jax.Array, context: SamplingContext) -> RandomParams:
        return None

    def inputs(self, critic: Critic, step: UpdateContext, clean: jax.Array) -> ActorInputs:
        return ActorInputs([clean], [step.draws.actor_noise], critic_features=clean)


@dataclasses.dataclass(frozen=True)
class SadaActorLoss:
    """The actor acts on the clean and on the strong view. The critic evaluates both actions on the clean one."""

    def draw(self, key: jax.Array, context: SamplingContext) -> jax.Array:
        return jax.random.normal(key, context.batch.action.shape)

    def inputs(self, critic: Critic, step: UpdateContext, clean: jax.Array) -> ActorInputs:
        # The features of the critic's loss, from before its step, as in the authors' code.
        features = step.networks.encode(step.initial_state.critic.trunk, interleave_views(step))
        views = [features[0::2], features[1::2]]
        return ActorInputs(views, [step.draws.actor_noise, step.draws.actor], critic_features=views[0])


@dataclasses.dataclass(frozen=True)
class EarActorLoss:
    """The actor and the critic each use an independent strong view."""

    def draw(self, key: jax.Array, context: SamplingContext) -> list[RandomParams]:
        return [context.draw_strong(key) for key in jax.random.split(key)]

    def inputs(self, critic: Critic, step: UpdateContext, clean: jax.Array) -> ActorInputs:
        views = (step.augmented(params, step.batch.observation) for params in step.draws.actor)
        actor_features, critic_features = (step.networks.encode(critic.trunk, view) for view in views)
        return ActorInputs([actor_features], [step.draws.actor_noise], critic_features)
