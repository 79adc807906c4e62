"""DrQ-v2 (Yarats et al., 2021): DDPG with random shifts, n-step returns and scheduled exploration noise."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

from simgrl_jax.agents.components import make_default_algorithm, make_trunk
from simgrl_jax.agents.learners.actor_critic import ActorCritic
from simgrl_jax.agents.parts import AgentState, Algorithm, Metrics, UpdateContext
from simgrl_jax.config.settings import Settings
from simgrl_jax.networks.convolution.kernels import Layer, apply_gate
from simgrl_jax.networks.convolution.stack import ConvolutionConfig
from simgrl_jax.networks.encoder_variables import Params
from simgrl_jax.networks.initializers import sample_relu_orthogonal
from simgrl_jax.networks.networks import Networks
from simgrl_jax.networks.trunk import Backpropagation, Trunk

_MAX_ACTION = 1 - 1e-6


class CenteredTrunk(Trunk):
    """The trunk on pixels in [-0.5, 0.5], with a ReLU after its last layer and orthogonal kernels over all taps."""

    def encode_guided(
        self, frames: jax.Array, convolution: ConvolutionConfig | None = None
    ) -> tuple[jax.Array, Backpropagation]:
        features, backpropagate = super().encode_guided(frames - 0.5, convolution)
        return nn.relu(features), lambda gradient: backpropagate(apply_gate(gradient, features, "guided"))

    def declare_layer(self, index: int, shape: tuple[int, int, int, int]) -> Layer:
        kernel = self.param(f"kernel{index}", sample_relu_orthogonal, shape)
        return Layer(kernel, self.param(f"bias{index}", nn.initializers.zeros, shape[-1:]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ddpg(ActorCritic):
    """A deterministic actor with Gaussian noise, whose standard deviation falls linearly over `decay_updates`."""

    initial_noise: float
    final_noise: float
    decay_updates: float
    noise_clip: float

    def compute_noise_scale(self, update_count: jax.Array) -> jax.Array:
        progress = jnp.minimum(update_count / self.decay_updates, 1)
        return self.initial_noise + progress * (self.final_noise - self.initial_noise)

    def explore(
        self, networks: Networks, agent: AgentState, features: jax.Array, noise: jax.Array, update_count: jax.Array
    ) -> jax.Array:
        action = networks.compute_mode(agent.actor, features) + self.compute_noise_scale(update_count) * noise
        return action.clip(-_MAX_ACTION, _MAX_ACTION)

    def sample_action(
        self, actor: Params, step: UpdateContext, features: jax.Array, noise: jax.Array, dropout: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        noise = (self.compute_noise_scale(step.update_count) * noise).clip(-self.noise_clip, self.noise_clip)
        action = step.networks.compute_mode(actor, features, dropout) + noise
        # Straight-through, so that an action at its limit still has a gradient.
        action += jax.lax.stop_gradient(action.clip(-_MAX_ACTION, _MAX_ACTION) - action)
        return action, jnp.zeros(len(action))  # There is no entropy bonus.

    def update_actor(self, agent: AgentState, step: UpdateContext, clean: jax.Array) -> tuple[AgentState, Metrics]:
        # The features of the critic's loss, from before its step, as in the authors' code.
        features = step.networks.encode(step.initial_state.critic.trunk, step.batch.observation)
        agent, metrics = super().update_actor(agent, step, features)
        return agent, metrics | {"exploration_noise": self.compute_noise_scale(step.update_count)}


def make_algorithm(settings: Settings) -> Algorithm:
    learner = Ddpg(
        critic_learning_rate=settings.critic_learning_rate,
        actor_learning_rate=settings.actor_learning_rate,
        head_target_rate=settings.head_target_rate,
        projection_target_rate=settings.head_target_rate,
        encoder_target_rate=None,
        shared_projection=settings.shared_projection,
        initial_noise=settings.drqv2_initial_noise,
        final_noise=settings.drqv2_final_noise,
        decay_updates=settings.drqv2_noise_updates,
        noise_clip=settings.drqv2_noise_clip,
    )
    encoder = make_trunk(settings, stacks_features=settings.components.trunk == "feature", trunk_class=CenteredTrunk)
    return dataclasses.replace(make_default_algorithm(settings), encoder=encoder, learner=learner)
