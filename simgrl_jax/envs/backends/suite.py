"""The backend of the DeepMind Control Suite."""

import contextlib
from collections.abc import Sequence

import numpy as np
from dm_control import suite
from dm_control.rl import control

from simgrl_jax.envs.backends.control_env import ControlEnv
from simgrl_jax.envs.interface import LoadRequest, Scene


class SuiteEnv(ControlEnv):
    def _load_simulation(self, scene: Scene, rng: np.random.RandomState) -> control.Environment:
        simulation = suite.load(scene.task.domain, scene.task.task, task_kwargs={"random": rng})
        simulation.task.get_observation = lambda physics: None  # Only pixels are observed.
        return simulation


def load_environments(requests: Sequence[LoadRequest], exit_stack: contextlib.ExitStack) -> list[SuiteEnv]:
    return [exit_stack.enter_context(contextlib.closing(SuiteEnv(each.scene, each.seed))) for each in requests]
