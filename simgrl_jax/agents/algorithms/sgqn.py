"""SGQN (Bertoin et al., 2022): Q must be consistent on the salient pixels alone, and a decoder predicts their mask."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from simgrl_jax import augment
from simgrl_jax.agents.attribution import compute_attribution, compute_quantile_mask
from simgrl_jax.agents.components import make_default_algorithm
from simgrl_jax.agents.gradients import accumulate_gradients, apply_gradients
from simgrl_jax.agents.losses import Plain, twin_error
from simgrl_jax.agents.parts import AgentState, Algorithm, LossOutput, SamplingContext, UpdateContext
from simgrl_jax.config.settings import Settings
from simgrl_jax.networks.convolution.stack import ConvolutionConfig
from simgrl_jax.networks.decoder import MaskDecoder
from simgrl_jax.networks.encoder_variables import Params
from simgrl_jax.networks.networks import Critic, EncoderOutput, Networks


def compute_saliency_mask(
    networks: Networks, critic: Critic, clean: EncoderOutput, action: jax.Array, quantile: float
) -> jax.Array:
    """The [B, T, H, W, 1] mask of each frame's most salient pixels."""
    return compute_quantile_mask(jnp.abs(compute_attribution(networks, critic, clean, action)).max(axis=-1), quantile)[
        ..., None
    ]


@dataclasses.dataclass(frozen=True)
class SgqnCriticLoss(Plain):
    quantile: float

    def draw(self, key: jax.Array, context: SamplingContext) -> jax.Array:
        """The value in [0, 1] that fills the pixels outside the mask."""
        frames = context.batch.observation
        return jax.random.uniform(key, minval=frames.min() / 255, maxval=frames.max() / 255)

    def __call__(self, critic: Critic, step: UpdateContext, target: jax.Array) -> jax.Array:
        networks, frames, action = step.networks, augment.to_float(step.batch.observation), step.batch.action
        clean = networks.encode_guided(critic.trunk, frames)
        masked = jnp.where(
            compute_saliency_mask(networks, critic, clean, action, self.quantile), frames, step.draws.critic
        )
        q = networks.q(critic, clean.features, action)
        masked_q = networks.q(critic, networks.encode(critic.trunk, masked), action)
        return twin_error(q, target) + 0.5 * twin_error(q, masked_q)


class PredictionState(NamedTuple):
    decoder: Params
    optimizer: optax.OptState  # of the trunk, the critic's projection and the decoder


@dataclasses.dataclass(frozen=True)
class MaskPrediction:
    quantile: float
    learning_rate: float
    filters: tuple[int, int, int] = MaskDecoder.filters

    def init(self, key: jax.Array, networks: Networks, critic: Critic) -> PredictionState:
        architecture = networks.architecture
        inputs = jnp.zeros((1, architecture.projection)), jnp.zeros((1, architecture.action_size))
        decoder = self._make_decoder(networks).init(key, *inputs, ConvolutionConfig())["params"]
        return PredictionState(decoder, optax.adam(self.learning_rate).init((critic.trunk, critic.projection, decoder)))

    def draw(self, key: jax.Array, context: SamplingContext) -> None:
        return None

    def update(self, agent: AgentState, step: UpdateContext, clean: EncoderOutput) -> tuple[AgentState, LossOutput]:
        networks, critic, state = step.networks, agent.critic, agent.auxiliary
        mask = compute_saliency_mask(networks, critic, clean, step.batch.action, self.quantile)

        def compute_loss(params: tuple[Params, Params, Params], step: UpdateContext, mask: jax.Array) -> jax.Array:
            trunk, projection, decoder = params
            embedding = networks.project(projection, networks.encode(trunk, step.strong_view()))
            logits = self._make_decoder(networks).apply(
                {"params": decoder}, embedding, step.batch.action, networks.convolution
            )
            return optax.sigmoid_binary_cross_entropy(logits, mask).mean()

        params = critic.trunk, critic.projection, state.decoder
        loss, gradient = accumulate_gradients(compute_loss, params, step, mask)
        (trunk, projection, decoder), optimizer = apply_gradients(
            optax.adam(self.learning_rate), params, state.optimizer, gradient
        )
        critic = critic._replace(trunk=trunk, projection=projection)
        return agent._replace(critic=critic, auxiliary=PredictionState(decoder, optimizer)), loss

    def _make_decoder(self, networks: Networks) -> MaskDecoder:
        return MaskDecoder(networks.architecture.frames, networks.architecture.frame_size, networks.dtype, self.filters)


def make_algorithm(settings: Settings) -> Algorithm:
    return dataclasses.replace(
        make_default_algorithm(settings),
        critic_loss=SgqnCriticLoss(settings.sgqn_quantile),
        auxiliary=MaskPrediction(settings.sgqn_quantile, settings.auxiliary_learning_rate),
    )
