"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

import dataclasses
import math
from typing import ClassVar

import chex
import jax
import jax.numpy as jnp
import optax

from simgrl_jax.agents.gradients import apply_gradients
from simgrl_jax.agents.learners.actor_critic import ActorCritic
from simgrl_jax.agents.parts import AgentState, Metrics, UpdateContext
from simgrl_jax.networks.encoder_variables import Params
from simgrl_jax.networks.networks import Critic, Networks


def split_gaussian(outputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The actor's [B, 2A] outputs as the mean and the log standard deviation before tanh. The latter is in (-10, 2)."""
    mean, raw = jnp.split(outputs, 2, axis=-1)
    return mean, -10 + 6 * (jnp.tanh(raw) + 1)


def sample_tanh_normal(mean: jax.Array, log_std: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Maps [B, A] standard normal noise to [B, A] actions in [-1, 1] and their [B] log probabilities."""
    chex.assert_equal_shape([mean, log_std, noise])
    action = jnp.tanh(mean + jnp.exp(log_std) * noise)
    log_density = -(noise**2) / 2 - log_std - math.log(2 * math.pi) / 2 - jnp.log(jax.nn.relu(1 - action**2) + 1e-6)
    return action, log_density.sum(axis=-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sac(ActorCritic):
    outputs_per_action: ClassVar[int] = 2

    temperature_learning_rate: float
    initial_temperature: float

    def make_temperature_optimizer(self) -> optax.GradientTransformation:
        return optax.adam(self.temperature_learning_rate, b1=0.5)

    def init(self, networks: Networks, critic: Critic, actor: Params) -> AgentState:
        log_temperature = jnp.float32(math.log(self.initial_temperature))
        state = self.make_temperature_optimizer().init(log_temperature)
        agent = super().init(networks, critic, actor)
        return agent._replace(log_temperature=log_temperature, temperature_optimizer=state)

    def get_temperature(self, agent: AgentState) -> jax.Array:
        return jnp.exp(agent.log_temperature)

    def explore(
        self, networks: Networks, agent: AgentState, features: jax.Array, noise: jax.Array, update_count: jax.Array
    ) -> jax.Array:
        return sample_tanh_normal(*split_gaussian(networks.apply_actor(agent.actor, features)), noise)[0]

    def sample_action(
        self, actor: Params, step: UpdateContext, features: jax.Array, noise: jax.Array, dropout: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return sample_tanh_normal(*split_gaussian(step.networks.apply_actor(actor, features, dropout)), noise)

    def update_actor(self, agent: AgentState, step: UpdateContext, clean: jax.Array) -> tuple[AgentState, Metrics]:
        agent, metrics = super().update_actor(agent, step, clean)
        temperature = self.get_temperature(agent)
        # The target entropy is -A. This loss is its own derivative with respect to the log temperature.
        loss = temperature * (metrics["entropy"] + step.networks.architecture.action_size)
        log_temperature, state = apply_gradients(
            self.make_temperature_optimizer(), agent.log_temperature, agent.temperature_optimizer, loss
        )
        agent = agent._replace(log_temperature=log_temperature, temperature_optimizer=state)
        return agent, metrics | {"temperature_loss": loss, "temperature": temperature}
