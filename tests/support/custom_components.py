"""Extensions that use every component protocol."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from simgrl_jax import augment
from simgrl_jax.agents.learners.sac import Sac
from simgrl_jax.agents.losses import Plain


class StatefulEncoder(nn.Module):
    frozen_name: str

    @nn.compact
    def __call__(self, frames, training):
        x = nn.Conv(4, (3, 3), strides=2, name="frozen")(augment.join_frames(frames))
        x = nn.BatchNorm(use_running_average=not training, momentum=0.5, name="norm")(x)
        x = nn.Dropout(0.2, deterministic=not training)(nn.relu(x))
        x = nn.Conv(4, (3, 3), strides=2, kernel_init=nn.initializers.constant(0.25), name="own")(x)
        return nn.Dense(4, name="shared")(x)

    def make_optimizers(self):
        return {self.frozen_name: None, "own": optax.sgd(0.125)}


class LinearHeads(nn.Module):
    @nn.compact
    def __call__(self, embedding, action):
        return nn.Dense(2)(jnp.concatenate([embedding, action], axis=-1)).T


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearSac(Sac):
    def make_networks(self, architecture, encoder):
        return dataclasses.replace(super().make_networks(architecture, encoder), q_heads=LinearHeads())


@dataclasses.dataclass(frozen=True)
class CountingAugmentation:
    """Writes the update count into the top row, so that a test can read it back."""

    margin: int = 0

    def __call__(self, key, frames, update_count):
        return frames.at[:, :, 0].set(update_count.astype(jnp.uint8))

    def compute_metrics(self, agent, step):
        return {"top_row": step.batch.observation[:, :, 0].mean()}


@dataclasses.dataclass(frozen=True)
class ReportingLoss(Plain):
    name: str = "mean_reward"
    is_scalar: bool = True

    def __call__(self, critic, step, target):
        reward = step.batch.reward
        return super().__call__(critic, step, target), {self.name: reward.mean() if self.is_scalar else reward}


@dataclasses.dataclass(frozen=True)
class BackgroundSubtractor:
    """The distance from the warm-up's median frame, at half the resolution. In training it adds noise."""

    def init(self, key, frame_size):
        return {"background": jnp.zeros((frame_size, frame_size, 3))}

    def fit(self, key, params, frames):
        return {"background": jnp.median(frames, axis=0)}, {"fitted_frames": len(frames)}

    def apply(self, params, frames, key):
        distance = jnp.abs(frames - params["background"]).mean(axis=-1, keepdims=True)[:, ::2, ::2]
        noise = 0 if key is None else jax.random.uniform(key, distance.shape)
        return jnp.minimum(distance + noise, 255).astype(jnp.uint8)


def use_stateful_encoder(algorithm, settings, *, frozen_name="frozen"):
    learner = LinearSac(**vars(algorithm.learner))
    return dataclasses.replace(algorithm, encoder=StatefulEncoder(frozen_name), learner=learner)


def report_metrics(algorithm, settings, *, name: str = "mean_reward", is_scalar: bool = True):
    return dataclasses.replace(algorithm, weak=CountingAugmentation(), critic_loss=ReportingLoss(name, is_scalar))


def subtract_background(algorithm, settings):
    return dataclasses.replace(algorithm, preprocessor=BackgroundSubtractor())
