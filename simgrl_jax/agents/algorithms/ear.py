"""An interpretation of EAR (Choi et al., 2023): environment-agnostic and environment-specific features.

It follows the authors' release, with the bug in its reconstruction loss fixed. It has not been checked against the
paper.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from simgrl_jax import augment
from simgrl_jax.agents.augmentations import BoxesOrJitter, Crop
from simgrl_jax.agents.components import make_default_algorithm, make_ear_mix, make_sac
from simgrl_jax.agents.gradients import apply_gradients
from simgrl_jax.agents.learners.sac import Sac
from simgrl_jax.agents.losses import Plain, compute_direction_error, l2_normalize
from simgrl_jax.agents.parts import AgentState, Algorithm, RandomParams, SamplingContext, UpdateContext
from simgrl_jax.config.settings import Settings
from simgrl_jax.networks.encoder_variables import Params
from simgrl_jax.networks.heads import Perceptron
from simgrl_jax.networks.networks import Critic, EncoderOutput, Networks
from simgrl_jax.networks.predictors import Transition
from simgrl_jax.networks.separator import SeparatorNetworks, apply_separator


@dataclasses.dataclass(frozen=True)
class EarCriticLoss(Plain):
    """The critic's input is always a strong view, and the target critic's is a low-strength one."""

    target_augmentation: BoxesOrJitter

    def draw(self, key: jax.Array, context: SamplingContext) -> tuple[RandomParams, RandomParams]:
        actor_key, target_key = jax.random.split(key)
        return context.draw_strong(actor_key), self.target_augmentation.draw(
            target_key, len(context.batch.action), None
        )

    def next_views(self, step: UpdateContext) -> tuple[jax.Array, jax.Array]:
        frames = augment.to_float(step.batch.next_observation)
        return step.augmented(step.draws.critic[0], frames), self.target_augmentation.apply(
            step.draws.critic[1], frames
        )

    def view(self, step: UpdateContext) -> jax.Array:
        return step.strong_view()


@dataclasses.dataclass(frozen=True, kw_only=True)
class EarLearner(Sac):
    networks_class: ClassVar[type[Networks]] = SeparatorNetworks


def _swap_adjacent_rows(rows: jax.Array) -> jax.Array:
    """Exchanges each even row with the next. A scalar is returned unchanged."""
    return rows.reshape(-1, 2, *rows.shape[1:])[:, ::-1].reshape(rows.shape) if rows.ndim else rows


class FactorState(NamedTuple):
    heads: dict[str, Params]  # its own separator and projection, and the networks of `_make_heads`
    optimizer: optax.OptState  # of the trunk and the heads


@dataclasses.dataclass(frozen=True)
class Factorization:
    critic_loss: EarCriticLoss  # provides the target view of the state-shift loss
    learning_rate: float

    def init(self, key: jax.Array, networks: Networks, critic: Critic) -> FactorState:
        architecture = networks.architecture
        inputs = {
            "transition": (networks.make_zero_features(critic.trunk), jnp.zeros((1, architecture.action_size))),
            "prediction": (jnp.zeros((1, architecture.projection)),),
            "inverse": (jnp.zeros((1, 2 * architecture.projection)),),
        }
        heads = {"projection": jax.tree.map(jnp.copy, critic.projection)}
        for index, (name, module) in enumerate(_make_heads(networks).items()):
            heads[name] = module.init(jax.random.fold_in(key, index), *inputs[name])["params"]
        return FactorState(heads, optax.adam(self.learning_rate).init((critic.trunk, heads)))

    def draw(self, key: jax.Array, context: SamplingContext) -> RandomParams:
        return context.draw_strong(key)

    def update(self, agent: AgentState, step: UpdateContext, clean: EncoderOutput) -> tuple[AgentState, jax.Array]:
        networks, target = step.networks, step.initial_state.target
        next_features = networks.encode(target.trunk, self.critic_loss.next_views(step)[1])
        target_embedding = networks.embed(target.projection, next_features, dropout=step.dropout("target"))

        params = agent.critic.trunk, agent.auxiliary.heads
        (loss, features), gradient = jax.value_and_grad(_compute_factorization_loss, has_aux=True)(
            params, step, target_embedding
        )
        (trunk, heads), optimizer = apply_gradients(
            optax.adam(self.learning_rate), params, agent.auxiliary.optimizer, gradient
        )

        def update_statistics(owner: Params) -> Params:
            """A separator's running statistics, which it uses for acting, are those of strong views."""
            return owner | {"separator": apply_separator(owner["separator"], features, step.dropout("statistics"))[1]}

        critic = agent.critic._replace(trunk=trunk, projection=update_statistics(agent.critic.projection))
        state = FactorState(heads, optimizer)
        return agent._replace(critic=critic, actor=update_statistics(agent.actor), auxiliary=state), loss


def _make_heads(networks: Networks) -> dict[str, nn.Module]:
    architecture = networks.architecture
    return {
        "transition": Transition(networks.dtype),
        "prediction": nn.Dense(architecture.projection),
        "inverse": Perceptron(
            architecture.hidden, architecture.action_size, networks.dtype, kernel_init=nn.initializers.lecun_normal()
        ),
    }


def _compute_factorization_loss(
    params: tuple[Params, Params], step: UpdateContext, target_embedding: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The loss, and the trunk's features of the first view."""
    (trunk, heads), networks, batch, augmentation = params, step.networks, step.batch, step.draws.auxiliary

    def apply_head(name: str, *inputs: jax.Array) -> Any:
        return _make_heads(networks)[name].apply({"params": heads[name]}, *inputs)

    def project(agnostic: jax.Array) -> jax.Array:
        return networks.project(heads["projection"], agnostic)

    def factorize(frames: jax.Array, name: str) -> tuple[jax.Array, jax.Array, jax.Array]:
        features = networks.encode(trunk, frames)
        agnostic, _ = apply_separator(heads["projection"]["separator"], features, step.dropout(name))
        return features, agnostic, nn.relu(features) - agnostic

    def compute_mse(first: jax.Array, second: jax.Array) -> jax.Array:
        return jnp.square(first - second).mean()

    features, agnostic, specific = factorize(step.augmented(augmentation, batch.observation), "first view")
    # In the second view, each sample has the transform that its adjacent row had.
    swapped_view = step.augmented(jax.tree.map(_swap_adjacent_rows, augmentation), batch.observation)
    _, swapped_agnostic, swapped_specific = factorize(swapped_view, "second view")
    _, next_agnostic, _ = factorize(batch.next_observation, "next")

    separation = jnp.abs(
        (l2_normalize(agnostic.mean((1, 2))) * l2_normalize(specific.mean((1, 2)))).sum(axis=-1)
    ).mean()
    adjacent_specific = _swap_adjacent_rows(specific)
    # Twice a mean over all rows is the sum of the means over the even and over the odd ones.
    reconstruction = 2 * compute_mse(agnostic + adjacent_specific, swapped_agnostic + swapped_specific)
    reconstruction += 0.2 * (compute_mse(adjacent_specific, swapped_specific) + compute_mse(agnostic, swapped_agnostic))
    shift = compute_direction_error(
        apply_head("prediction", project(apply_head("transition", agnostic, batch.action))), target_embedding, 1e-3
    )
    inverse = compute_mse(
        apply_head("inverse", jnp.concatenate([project(agnostic), project(next_agnostic)], -1)), batch.action
    )
    return inverse + 0.01 * separation + reconstruction + 10 * shift, features


def make_algorithm(settings: Settings) -> Algorithm:
    critic_loss = EarCriticLoss(make_ear_mix(settings, strength=0.2))
    return dataclasses.replace(
        make_default_algorithm(settings),
        learner=make_sac(settings, EarLearner),
        weak=Crop(settings.crop_margin),
        critic_loss=critic_loss,
        auxiliary=Factorization(critic_loss, settings.auxiliary_learning_rate),
    )
