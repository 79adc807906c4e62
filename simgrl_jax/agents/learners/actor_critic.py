"""The base class of off-policy learners with twin Q heads and a target critic."""

import abc
import dataclasses
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from simgrl_jax.agents.gradients import apply_gradients
from simgrl_jax.agents.parts import ActorInputs, AgentState, Metrics, UpdateContext
from simgrl_jax.networks.encoder_variables import Params, get_own_optimizers
from simgrl_jax.networks.heads import Actor, Projection, TwinQ
from simgrl_jax.networks.networks import Architecture, Critic, Networks


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCritic(abc.ABC):
    """A subclass implements `sample_action` and `explore`, and overrides whatever else differs."""

    networks_class: ClassVar[type[Networks]] = Networks
    outputs_per_action: ClassVar[int] = 1

    critic_learning_rate: float
    actor_learning_rate: float
    head_target_rate: float
    projection_target_rate: float
    encoder_target_rate: float | None  # None: the target critic uses the online encoder
    actor_interval: int = 1
    shared_projection: bool = False

    @abc.abstractmethod
    def sample_action(
        self, actor: Params, step: UpdateContext, features: jax.Array, noise: jax.Array, dropout: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """[B, A] actions for an update, differentiable in `actor`, and their [B] log probabilities."""

    def get_temperature(self, agent: AgentState) -> jax.Array | float:
        """The weight of the entropy bonus."""
        return 0.0

    def make_networks(self, architecture: Architecture, encoder: nn.Module) -> Networks:
        width, hidden_size, dtype = architecture.projection, architecture.hidden, architecture.dtype
        actor = Actor(width, hidden_size, self.outputs_per_action * architecture.action_size, dtype)
        return self.networks_class(architecture, encoder, Projection(width, dtype), TwinQ(hidden_size, dtype), actor)

    def make_critic_optimizer(self) -> optax.GradientTransformation:
        return optax.adam(self.critic_learning_rate)

    def make_actor_optimizer(self) -> optax.GradientTransformation:
        return optax.adam(self.actor_learning_rate)

    def init(self, networks: Networks, critic: Critic, actor: Params) -> AgentState:
        return AgentState(
            critic=critic,
            target=jax.tree.map(jnp.copy, critic),  # An update donates both, so they cannot share buffers.
            actor=actor,
            critic_optimizer=self._partition_optimizer(networks, critic).init(critic),
            actor_optimizer=self.make_actor_optimizer().init(actor),
        )

    def compute_target(self, agent: AgentState, step: UpdateContext) -> jax.Array:
        networks, batch = step.networks, step.batch
        actor_view, target_view = step.algorithm.critic_loss.next_views(step)
        features = networks.encode(agent.critic.trunk, actor_view)
        action, log_probability = self.sample_action(
            agent.actor, step, features, step.draws.next_noise, step.dropout("next action")
        )
        target_trunk = agent.critic.trunk if self.encoder_target_rate is None else agent.target.trunk
        q = networks.q(agent.target, networks.encode(target_trunk, target_view), action, dropout=step.dropout("target"))
        return batch.reward + batch.discount * (q.min(axis=0) - self.get_temperature(agent) * log_probability)

    def update_critic(self, agent: AgentState, step: UpdateContext, gradient: Critic) -> AgentState:
        optimizer = self._partition_optimizer(step.networks, agent.critic)
        critic, state = apply_gradients(optimizer, agent.critic, agent.critic_optimizer, gradient)
        actor = agent.actor
        if self.shared_projection:  # The actor holds a copy, so that it works without the critic.
            actor = actor | {"projection": {name: critic.projection[name] for name in actor["projection"]}}
        return agent._replace(critic=critic, critic_optimizer=state, actor=actor)

    def update_actor(self, agent: AgentState, step: UpdateContext, clean: jax.Array) -> tuple[AgentState, Metrics]:
        inputs = step.algorithm.actor_loss.inputs(agent.critic, step, clean)

        def compute_loss(actor: Params) -> tuple[jax.Array, Metrics]:
            if self.shared_projection:
                actor = actor | {"projection": agent.actor["projection"]}
            return self.compute_actor_loss(actor, agent, step, inputs)

        (loss, metrics), gradient = jax.value_and_grad(compute_loss, has_aux=True)(agent.actor)
        actor, state = apply_gradients(self.make_actor_optimizer(), agent.actor, agent.actor_optimizer, gradient)
        return agent._replace(actor=actor, actor_optimizer=state), {"actor_loss": loss} | metrics

    def compute_actor_loss(
        self, actor: Params, agent: AgentState, step: UpdateContext, inputs: ActorInputs
    ) -> tuple[jax.Array, Metrics]:
        """The mean over `inputs.views` of temperature * log probability - min Q."""
        losses, entropies = [], []
        for index, (features, noise) in enumerate(zip(inputs.views, inputs.noises, strict=True)):
            action, log_probability = self.sample_action(actor, step, features, noise, step.dropout(f"action {index}"))
            q = step.networks.q(agent.critic, inputs.critic_features, action, dropout=step.dropout("judge"))
            losses.append(jnp.mean(self.get_temperature(agent) * log_probability - q.min(axis=0)))
            entropies.append(-log_probability.mean())
        metrics = {} if agent.log_temperature is None else {"entropy": jnp.stack(entropies).mean()}
        return jnp.stack(losses).mean(), metrics

    def update_target(self, agent: AgentState, step: UpdateContext) -> AgentState:
        rates = Critic(self.encoder_target_rate or 1.0, self.projection_target_rate, self.head_target_rate)
        return agent._replace(target=Critic(*map(optax.incremental_update, agent.critic, agent.target, rates)))

    def _partition_optimizer(self, networks: Networks, critic: Critic) -> optax.GradientTransformation:
        """The critic's optimizer, except for the encoder's parameters that have their own."""
        if not (own_optimizers := get_own_optimizers(networks.encoder)):
            return self.make_critic_optimizer()
        optimizers = {f"encoder_{name}": each or optax.set_to_zero() for name, each in own_optimizers.items()}
        trunk_labels = {name: f"encoder_{name}" if name in own_optimizers else "critic" for name in critic.trunk}
        labels = Critic(trunk_labels, "critic", "critic")
        return optax.partition(optimizers | {"critic": self.make_critic_optimizer()}, labels)
