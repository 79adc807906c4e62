"""Small extensions for the tests of sweeps, reports and saliency."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp

from simgrl_jax.agents.losses import SveaCriticLoss


def set_weight(algorithm, settings, *, weight: float = 1.0, label: str = "", tags: tuple[str, ...] = ()):
    return dataclasses.replace(algorithm, critic_loss=SveaCriticLoss(weight))


class LinearEncoder(nn.Module):
    """Has no `encode_guided`."""

    @nn.compact
    def __call__(self, frames):
        return nn.Dense(8)(frames.reshape(len(frames), -1))


def use_linear_encoder(algorithm, settings):
    return dataclasses.replace(algorithm, encoder=LinearEncoder())


@dataclasses.dataclass(frozen=True)
class Inversion:
    def init(self, key, frame_size):
        return {"maximum": jnp.float32(255)}

    def fit(self, key, params, frames):
        return params, {}

    def apply(self, params, frames, key):
        return (params["maximum"] - frames).astype(jnp.uint8)


def invert_frames(algorithm, settings):
    return dataclasses.replace(algorithm, preprocessor=Inversion())
