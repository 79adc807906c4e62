"""The components of an algorithm that a trained policy needs in order to act."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from simgrl_jax.agents.builder import make_built_in_algorithm
from simgrl_jax.agents.parts import Algorithm, Preprocessor
from simgrl_jax.config.settings import Settings
from simgrl_jax.errors import Refusal
from simgrl_jax.networks.encoder_variables import Params, check_storable
from simgrl_jax.networks.networks import Architecture, Networks
from simgrl_jax.user_code.loading import fingerprint_extension


@dataclasses.dataclass(frozen=True)
class PolicyModel:
    networks: Networks
    preprocessor: Preprocessor | None
    rendered_size: int  # of the environment's frames

    def select_actions(self, params: Params, frames: jax.Array) -> jax.Array:
        """[B, A] actions without exploration, for the environment's [B, T, H, W, 3] uint8 frames."""
        if self.preprocessor:
            with self.networks.set_matmul_precision():
                outputs = self.preprocessor.apply(params["preprocessor"], jax.lax.collapse(frames, 0, 2), None)
            frames = outputs.reshape(*frames.shape[:2], *outputs.shape[1:])
        return self.networks.select_actions(params["trunk"], params["actor"], frames)


def make_policy_model(settings: Settings, algorithm: Algorithm, action_size: int) -> PolicyModel:
    stored_size, _, channels = get_stored_frame_shape(settings, algorithm)
    architecture = Architecture(
        action_size=action_size,
        frame_size=stored_size - algorithm.weak.margin,
        frames=settings.frames,
        channels=channels,
        projection=settings.projection,
        hidden=settings.hidden,
        precision=settings.precision,
    )
    networks = algorithm.learner.make_networks(architecture, algorithm.encoder)
    return PolicyModel(networks, algorithm.preprocessor, get_rendered_size(settings, algorithm))


def get_rendered_size(settings: Settings, algorithm: Algorithm) -> int:
    return settings.frame_size + algorithm.weak.margin


def get_stored_frame_shape(settings: Settings, algorithm: Algorithm) -> tuple[int, int, int]:
    """The (H, W, C) of a frame in the replay buffer."""
    size = get_rendered_size(settings, algorithm)
    if not (preprocessor := algorithm.preprocessor):
        return size, size, 3

    def preprocess_frame() -> jax.Array:
        key = jax.random.key(0)
        params = preprocessor.init(key, size)
        check_storable("preprocessor.init()", params, ("float32", "int32", "uint8", "bool"))
        return preprocessor.apply(params, jnp.zeros((1, size, size, 3), jnp.uint8), key)

    output = jax.eval_shape(preprocess_frame)
    if output.dtype != jnp.uint8 or output.ndim != 4 or output.shape[1] != output.shape[2]:
        raise Refusal(
            f"preprocessor.apply must return uint8 frames of shape (N, S, S, C), not {output.dtype} {output.shape}."
        )
    return output.shape[1:]


def fingerprint_policy_code(settings: Settings, algorithm: Algorithm) -> dict[str, str] | None:
    """The fingerprint of what the extension changed in the policy, or None if the policy works without it."""
    if not settings.extension:
        return None
    extended, built_in = (
        _list_policy_values(settings, each) for each in (algorithm, make_built_in_algorithm(settings))
    )
    changed = {name: value for name, value in extended.items() if value != built_in[name]}
    return fingerprint_extension(settings.extension, changed).get_entries() if changed else None


def _list_policy_values(settings: Settings, algorithm: Algorithm) -> dict[str, Any]:
    networks = make_policy_model(settings, algorithm, action_size=1).networks
    modules = {name: getattr(networks, name) for name in ("encoder", "projection", "q_heads", "actor")}
    return modules | {
        "networks": type(networks),
        "preprocessor": algorithm.preprocessor,
        "margin": algorithm.weak.margin,
    }
