"""A complete method in one file: a group-normalized encoder that also learns inverse dynamics.

From the checkout's root:

    python -m experiments.run --task cartpole_swingup --algorithm svea \\
        --extension examples.inverse_dynamics:add_inverse_dynamics --options weight=0.5 filters=16,32
    python -m experiments.evaluate RUN_DIR --trust-code
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from simgrl_jax import augment
from simgrl_jax.agents.gradients import apply_gradients
from simgrl_jax.agents.parts import AgentState, Algorithm, LossOutput, Metrics, SamplingContext, UpdateContext
from simgrl_jax.config.settings import Settings
from simgrl_jax.networks.networks import Critic, EncoderOutput, Networks


class NormalizedEncoder(nn.Module):
    filters: tuple[int, ...]

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        """[B, T, H, W, 3] floats in [0, 1] to [B, H', W', C] features."""
        x = augment.join_frames(frames)
        for filters in self.filters:
            x = nn.relu(nn.GroupNorm(num_groups=1)(nn.Conv(filters, (4, 4), strides=3)(x)))
        self.sow("metrics", "active_fraction", (x > 0).mean())
        return x


class ActionPredictor(nn.Module):
    output_size: int

    @nn.compact
    def __call__(self, features: jax.Array, next_features: jax.Array) -> jax.Array:
        x = jnp.concatenate([features, next_features], axis=-1).reshape(len(features), -1)
        return jnp.tanh(nn.Dense(self.output_size)(nn.relu(nn.Dense(64)(x))))


@dataclasses.dataclass(frozen=True)
class InverseDynamics:
    """Predicts the actions between an observation's strong view and the next observation."""

    n_step: int
    learning_rate: float
    ramp_updates: int  # over which the loss weight rises from 0 to `weight`
    weight: float

    def init(self, key: jax.Array, networks: Networks, critic: Critic) -> Any:
        features = networks.make_zero_features(critic.trunk)
        predictor = self._make_predictor(networks).init(key, features, features)
        return predictor, optax.sgd(self.learning_rate, momentum=0.9).init((critic.trunk, predictor))

    def draw(self, key: jax.Array, context: SamplingContext) -> Any:
        return context.draw_strong(key)

    def update(self, agent: AgentState, step: UpdateContext, clean: EncoderOutput) -> tuple[AgentState, LossOutput]:
        networks, batch, (predictor, optimizer_state) = step.networks, step.batch, agent.auxiliary
        weight = self.weight * jnp.minimum(step.update_count / self.ramp_updates, 1)

        def compute_loss(params: Any) -> tuple[jax.Array, Metrics]:
            views = step.augmented(step.draws.auxiliary, batch.observation), batch.next_observation
            features = [networks.encode(params[0], view) for view in views]
            predicted = self._make_predictor(networks).apply(params[1], *features).reshape(batch.actions.shape)  # type: ignore[union-attr]
            is_taken = jnp.arange(self.n_step) < batch.step_count[:, None]  # An episode may end within a sample.
            error = jnp.square(predicted - batch.actions).mean(where=is_taken[..., None])
            return weight * error, {"action_error": error, "inverse_weight": weight}

        params = agent.critic.trunk, predictor
        output, gradient = jax.value_and_grad(compute_loss, has_aux=True)(params)
        optimizer = optax.sgd(self.learning_rate, momentum=0.9)
        (trunk, predictor), optimizer_state = apply_gradients(optimizer, params, optimizer_state, gradient)
        return agent._replace(critic=agent.critic._replace(trunk=trunk), auxiliary=(predictor, optimizer_state)), output

    def _make_predictor(self, networks: Networks) -> ActionPredictor:
        return ActionPredictor(self.n_step * networks.architecture.action_size)


def add_inverse_dynamics(
    algorithm: Algorithm,
    settings: Settings,
    *,
    weight: float = 1.0,
    ramp_updates: int = 1000,
    filters: tuple[int, ...] = (16, 32),
) -> Algorithm:
    task = InverseDynamics(settings.n_step, settings.auxiliary_learning_rate, ramp_updates, weight)
    return dataclasses.replace(algorithm, encoder=NormalizedEncoder(filters), auxiliary=task)
