"""A policy's attribution, saliency masks and TID on given observations."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from simgrl_jax import augment
from simgrl_jax.analysis import tid
from simgrl_jax.config.tid import DEFAULT_RHOS, DEFAULT_TID_EPISODES
from simgrl_jax.envs.modes import Mode
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.evaluation.observation_sampling import Observations, sample_common_observations
from simgrl_jax.evaluation.policy import Policy
from simgrl_jax.file_io import Row
from simgrl_jax.networks.encoder_variables import Params
from simgrl_jax.networks.networks import Critic, Networks

_BATCH_SIZE = 8  # fixed, which bounds memory and needs one compilation

Rhos = tuple[float | str, ...]


class AttributionResult(NamedTuple):
    """For N observations, cropped to the encoder's input."""

    frames: np.ndarray  # uint8 (N, T, H, W, 3)
    objects: np.ndarray  # bool (N, T, H, W)
    magnitude: np.ndarray  # (N, T, H, W)
    masks: list[np.ndarray]  # for each rho, bool (N, T, H, W)
    tids: list[tid.Tid]  # for each rho


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attribute_batch(
    networks: Networks, rhos: Rhos, critic: Critic, actor: Params, observations: Observations
) -> tuple:
    size = networks.architecture.frame_size
    frames = augment.center_crop(observations.frames, size)
    objects = augment.center_crop(observations.objects[..., None].astype(np.uint8), size)[..., 0] > 0
    with networks.set_matmul_precision():
        magnitude = tid.magnitude(networks, critic, frames, networks.select_actions(critic.trunk, actor, frames))
    masks = [tid.salient(magnitude, objects, rho) for rho in rhos]
    return frames, objects, magnitude, masks, [tid.tid(mask, objects) for mask in masks]


def compute_attributions(policy: Policy, observations: Observations, rhos: Rhos) -> AttributionResult:
    """The attribution of the value of the policy's action. The policy must include its critic."""
    count, critic = len(observations.frames), policy.get_critic()
    results = []
    for start in range(0, count, _BATCH_SIZE):
        indices = range(start, start + _BATCH_SIZE)
        batch = Observations(*(array.take(indices, axis=0, mode="clip") for array in observations))
        results.append(jax.device_get(_attribute_batch(policy.networks, rhos, critic, policy.params["actor"], batch)))
    return AttributionResult(*jax.tree.map(lambda *arrays: np.concatenate(arrays)[:count], *results))


def make_tid_rows(policy: Policy, observations: Observations, rhos: Sequence[float | str], episodes: int) -> list[Row]:
    """For each rho, the means over the observations that show the object in every frame; None if there are none."""
    attribution = "guided" if policy.networks.has_guided_backpropagation else "gradient"
    rows = []
    for rho, result in zip(rhos, compute_attributions(policy, observations, tuple(rhos)).tids, strict=True):
        is_valid = ~np.isnan(np.asarray(result.score))
        score, variance = (float(np.mean(values[is_valid])) if is_valid.any() else None for values in result[:2])
        counts = {"episodes": episodes, "observations": int(is_valid.sum()), "left_out": int((~is_valid).sum())}
        rows.append({"rho": rho, "tid_score": score, "tid_variance": variance, "attribution": attribution} | counts)
    return rows


def measure_tid(policy: Policy, pool: EnvPool, mode: Mode) -> list[Row]:
    """What `saliency` measures by default, for an evaluation during training."""
    scene = policy.make_scene(mode)
    observations = sample_common_observations(pool, scene, policy.settings.frames, DEFAULT_TID_EPISODES)
    return make_tid_rows(policy, observations, DEFAULT_RHOS, DEFAULT_TID_EPISODES)
