"""Compares the resource estimates with the shapes of a run's arrays."""

import functools

import jax
import numpy as np
import pytest
from updates import make_settings

from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.agents.update import initialize_agent
from simgrl_jax.config.algorithms import ALGORITHMS
from simgrl_jax.distributed.devices import make_mesh
from simgrl_jax.envs.interface import EnvInfo
from simgrl_jax.pytrees import count_bytes
from simgrl_jax.training.compiled_functions import CompiledFunctions
from simgrl_jax.training.overlay_bank import get_overlay_image_size
from simgrl_jax.training.resource_estimates import estimate_resources


@pytest.mark.parametrize(
    ("name", "preset"), [*((name, "full") for name in ALGORITHMS), ("simgrl", "small"), ("sgqn", "debug")]
)
def test_memory_estimate_is_a_tight_upper_bound(name, preset):
    settings = make_settings(preset, task="walker_walk", algorithm=name)
    algorithm, info = make_algorithm(settings), EnvInfo(6, 1000 // settings.action_repeat)
    compiled = CompiledFunctions(settings, algorithm, info, make_mesh(jax.devices("cpu")))
    first_frames = np.zeros((settings.num_envs, compiled.rendered_size, compiled.rendered_size, 3), np.uint8)
    replay_bytes = count_bytes(jax.eval_shape(compiled.create_replay, first_frames, None, 0))
    make_agent = functools.partial(initialize_agent, algorithm, compiled.networks)
    agent_bytes = count_bytes(jax.eval_shape(make_agent, *compiled.networks.get_shapes(), jax.random.key(0)))
    overlay_bytes = 3 * settings.overlay_bank * (get_overlay_image_size(settings, algorithm) or 0) ** 2

    estimate = estimate_resources(settings, algorithm, action_size=6)
    assert replay_bytes <= estimate.replay_bytes <= 1.001 * replay_bytes
    assert estimate.agent_bytes == agent_bytes
    assert replay_bytes + agent_bytes + overlay_bytes < estimate.device_bytes
    assert estimate.device_bytes <= estimate_resources(settings, algorithm).device_bytes


def test_disk_estimate_grows_with_steps_until_replay_buffer_wraps():
    def estimate_disk_bytes(steps):
        settings = make_settings("full", task="walker_walk", steps=steps, replay_capacity=500_000)
        return estimate_resources(settings, make_algorithm(settings)).disk_bytes

    increment = pytest.approx(100_000 * 84 * 84 * 3, rel=0.01)
    assert estimate_disk_bytes(200_000) - estimate_disk_bytes(100_000) == increment
    assert estimate_disk_bytes(700_000) - estimate_disk_bytes(500_000) == increment
    assert estimate_disk_bytes(5_000_000) == pytest.approx(estimate_disk_bytes(700_000), rel=0.01)
