"""A trained policy: its parameters, and the function from observations to actions."""

import dataclasses
import functools
import json
from pathlib import Path

import jax
import numpy as np
from flax import traverse_util

from simgrl_jax.agents.parts import Algorithm
from simgrl_jax.agents.policy_model import PolicyModel, make_policy_model
from simgrl_jax.config.settings import Settings
from simgrl_jax.envs.interface import Scene
from simgrl_jax.envs.modes import Mode
from simgrl_jax.evaluation.scenes import make_scene
from simgrl_jax.file_io import Row, write_atomically
from simgrl_jax.networks.convolution.selection import choose_kernels
from simgrl_jax.networks.convolution.stack import ConvolutionConfig
from simgrl_jax.networks.encoder_variables import Params
from simgrl_jax.networks.networks import Critic
from simgrl_jax.runs.policy_file import compute_policy_hash

_select_actions = jax.jit(PolicyModel.select_actions, static_argnums=0)


def make_policy_params(critic: Critic, actor: Params, preprocessor: Params = None) -> Params:
    """The parameters that a policy stores. The critic's serve attribution, which needs only the first of twin heads."""
    heads = {"heads": critic.heads}
    if critic.heads.keys() == {"twins"}:
        heads = {"head": jax.tree.map(lambda twins: np.asarray(twins)[0], critic.heads)}
    return {
        "trunk": critic.trunk,
        "actor": actor,
        "critic": {"projection": critic.projection} | heads,
        "preprocessor": preprocessor or {},
    }


class Policy:
    """Maps a `(frame, height, width, 3)` uint8 observation, oldest frame first, to an action in [-1, 1].

    A batch of observations, with any leading axes, gives a batch of actions. It acts without exploration, and computes
    in float32 whatever the training precision, so that it behaves the same on all devices.
    """

    def __init__(
        self, record: Row, settings: Settings, algorithm: Algorithm, params: Params, device: jax.Device
    ) -> None:
        """`record` is the run's `config.json` with the policy's `step`; `params` is from `make_policy_params`."""
        self.record, self.settings, self.algorithm, self.device = record, settings, algorithm, device
        model = make_policy_model(dataclasses.replace(settings, precision="float32"), algorithm, record["action_size"])
        convolution = ConvolutionConfig(choose_kernels("auto", device, "float32"))
        self.networks = dataclasses.replace(model.networks, convolution=convolution)
        self._model = dataclasses.replace(model, networks=self.networks)
        # A file omits empty trees. The arrays are copied through the host, because training donates its own.
        self.params = jax.device_put(jax.tree.map(np.array, {"trunk": {}, "preprocessor": {}} | params), device)
        self.rendered_size = model.rendered_size
        self.observation_shape = (settings.frames, self.rendered_size, self.rendered_size, 3)

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        frames = np.asarray(observation)
        if frames.dtype != np.uint8 or frames.shape[-4:] != self.observation_shape:
            raise ValueError(
                f"An observation must be uint8 of shape {self.observation_shape}, not {frames.dtype} {frames.shape}."
            )
        params = {name: self.params[name] for name in ("trunk", "actor", "preprocessor")}
        actions = _select_actions(self._model, params, frames.reshape(-1, *frames.shape[-4:]))
        return np.array(actions).reshape(*frames.shape[:-4], -1)

    @functools.cached_property
    def policy_hash(self) -> str:
        return compute_policy_hash(self.record, traverse_util.flatten_dict(self.params, sep="."))

    def make_scene(self, mode: Mode) -> Scene:
        return make_scene(self.settings, mode, self.rendered_size)

    def get_critic(self) -> Critic:
        """The stored critic. If only the first of twin heads is stored, it is both heads."""
        stored = self.params["critic"]
        heads = stored.get("heads") or jax.tree.map(lambda array: np.stack([array, array]), stored["head"])
        return Critic(self.params["trunk"], stored.get("projection", {}), heads)

    def save(self, path: Path) -> None:
        arrays = traverse_util.flatten_dict(self.params, sep=".")
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, record=json.dumps(self.record), **arrays)
