"""Helpers that construct scenes, and environments in the test's own process."""

import contextlib
import functools
import os
from unittest import mock

import numpy as np

from simgrl_jax.config.tasks import resolve_task
from simgrl_jax.envs.interface import LoadRequest, Scene
from simgrl_jax.envs.modes import resolve_mode
from simgrl_jax.envs.rendering.renderer import find_renderer
from simgrl_jax.envs.worker import EnvironmentServer
from simgrl_jax.user_code.script import capture_script


@functools.cache
def find_software_renderer():
    return find_renderer("software")


def import_suite():
    """dm_control selects its OpenGL backend once, so call this before any import of it or of MuJoCo."""
    with mock.patch.dict(os.environ, find_software_renderer().get_worker_environment(0)):
        from dm_control import suite

    return suite


def make_test_scene(task, mode="train", size=84, repeat=4, quality="fast"):
    return Scene(resolve_task(task), resolve_mode(mode), size, repeat, quality)


@contextlib.contextmanager
def open_environment(*arguments, seed=0, **options):
    """Yields the object that a worker would load for `make_test_scene(*arguments, **options)`."""
    import_suite()
    scene = make_test_scene(*arguments, **options)
    with contextlib.closing(EnvironmentServer()) as server:
        server.load_environments([LoadRequest(scene, seed, 0, capture_script(scene.task))])
        yield server._environments[0]


def step_pool(pool, *actions):
    """Takes one step, with an action for each active environment."""
    pool.send(np.float32(actions))
    return pool.receive()


def compute_mean_difference(first, second):
    return abs(first.astype(int) - second).mean()
