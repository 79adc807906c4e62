"""The worker pool: stepping, snapshots, switching backends and worker failures."""

import importlib.util
import json
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from simulators import find_software_renderer, make_test_scene, step_pool

from simgrl_jax.config.tasks import resolve_task
from simgrl_jax.envs.backends.registry import BACKENDS
from simgrl_jax.envs.modes import Mode, resolve_mode
from simgrl_jax.envs.pool import EnvPool, Scene
from simgrl_jax.errors import Stop


@pytest.fixture(scope="module")
def pool():
    with EnvPool(find_software_renderer(), worker_count=2) as pool:
        yield pool


def make_short_scene(mode="train"):
    """Episodes of four agent steps, of which the last has fewer control steps."""
    return make_test_scene("finger_spin", mode, size=32, repeat=300)


def roll_out(pool, environment_count, step_count):
    phases = np.arange(environment_count)[:, None] + np.ones(2)
    return [step_pool(pool, *np.sin(phases + index)) for index in range(step_count)]


def test_final_step_returns_last_frame_and_first_frame_of_next_episode(pool):
    assert pool.load(make_short_scene(), [0, (0, 1)]) == (2, 4)
    second_initial_frames = pool.reset([2, 2])
    pool.reset([1, 1])
    *_, before, last = roll_out(pool, 2, 4)
    assert not before.truncated.any() and not before.first_frame.any()
    assert last.truncated.all() and not last.terminated.any() and last.simulator_steps.tolist() == [100, 100]
    assert last.reward.dtype == np.float32 and (last.frame != last.first_frame).any()
    np.testing.assert_array_equal(last.first_frame, second_initial_frames)


@pytest.mark.parametrize("mode", ["color_hard", "video_procedural"])
def test_reset_to_episode_equals_sequential_resets(pool, mode):
    pool.load(make_short_scene(mode), [5])
    initial_frames = np.concatenate([pool.reset() for _ in range(3)])
    pool.load(make_short_scene(mode), [5, 5, 5])
    np.testing.assert_array_equal(pool.reset([3, 1, 2]), initial_frames[[2, 0, 1]])
    np.testing.assert_array_equal(pool.reset([2]), initial_frames[[1]])
    assert len(roll_out(pool, 1, 1)[0].frame) == 1


def test_restored_snapshot_continues_identically_with_different_worker_count(pool):
    with EnvPool(find_software_renderer(), worker_count=1) as other:
        pool.load(make_short_scene("video_procedural"), [1, 2, 3])
        pool.reset()
        roll_out(pool, 3, 6)
        other.load(make_short_scene("video_procedural"), [1, 2, 3])
        other.restore(json.loads(json.dumps(pool.snapshot())))
        np.testing.assert_equal(roll_out(other, 3, 4), roll_out(pool, 3, 4))


@pytest.mark.parametrize("task, count", [("finger_spin", 484), ("ball_in_cup_catch", 71)])
def test_masks_cover_the_bodies_in_any_mode(pool, task, count):
    masks = []
    for mode in ("video_procedural", "train"):
        pool.load(Scene(resolve_task(task), resolve_mode(mode), 84, 2, "fast"), [0, 1])
        red, green, blue = np.moveaxis(pool.reset()[0], -1, 0)
        masks.append(pool.get_masks())
    np.testing.assert_array_equal(*masks)
    mask, brown = masks[0][0], (red > blue) & (green > blue)
    assert masks[0].shape == (2, 84, 84) and mask.sum() == pytest.approx(count, rel=0.03)
    assert (mask & brown).sum() / (mask | brown).sum() > 0.8


def test_non_finite_action_is_rejected_before_simulation(pool):
    pool.load(make_short_scene(), [0])
    pool.reset()
    with pytest.raises(Stop, match="NaN"):
        pool.send(np.array([[0, np.nan]], np.float32))
    assert pool.snapshot()[0]["actions"] == []


def test_worker_errors_propagate_to_parent(pool, tmp_path):
    with pytest.raises(Stop, match="raised ValueError: Seed must be"):
        pool.load(make_short_scene(), [-1])
    missing_clip_mode = Mode("video_hard", "video_hard_custom", (tmp_path / "missing.mp4",))
    pool.load(Scene(resolve_task("finger_spin"), missing_clip_mode, 32, 2, "fast"), [0])
    with pytest.raises(Stop, match=r"missing.mp4 does not decode"):
        pool.reset()


@pytest.mark.parametrize(
    "signal_number, message", [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "did not respond")]
)
def test_killed_or_unresponsive_worker_raises_stop(signal_number, message):
    with EnvPool(find_software_renderer(), worker_count=1, timeout=1) as pool:
        os.kill(pool.process_ids[0], signal_number)
        with pytest.raises(Stop, match=message):
            pool.load(make_short_scene(), [0])
    assert not psutil.pid_exists(pool.process_ids[0])


def test_workers_survive_job_wide_signals(pool):
    pool.load(make_short_scene(), [0, 1])
    expected = pool.reset([1, 1])
    for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        for process_id in pool.process_ids:
            os.kill(process_id, signal_number)
    np.testing.assert_array_equal(pool.reset([1, 1]), expected)


def test_workers_exit_with_parent_and_parent_does_not_import_mujoco():
    script = """
import os, sys
from simgrl_jax.envs import pool
from simgrl_jax.envs.rendering import renderer
workers = pool.EnvPool(renderer.find_renderer(), 1)
print(*workers.process_ids, *{"mujoco", "OpenGL", "cv2", "jax"} & set(sys.modules), flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker_id, *heavy_modules = parent.stdout.readline().split()
        worker = psutil.Process(int(worker_id))
        parent.kill()
    assert heavy_modules == []
    _, alive = psutil.wait_procs([worker], timeout=10)
    assert not alive or worker.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("family", BACKENDS)
def test_worker_module_of_each_backend_does_not_import_jax(family):
    backend = BACKENDS[family]
    if backend.extra and not importlib.util.find_spec(backend.extra):
        pytest.skip(f"needs the {backend.extra} extra")
    code = f"import sys, simgrl_jax.envs.worker, {backend.worker_module}; assert 'jax' not in sys.modules"
    environment = os.environ | find_software_renderer().get_worker_environment(0)
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_pool_switches_between_backends_and_to_fewer_environments_than_workers(pool):
    pool.load(make_short_scene(), [0, 1, 2])
    expected = pool.reset()[:1]
    assert pool.load(make_test_scene("robot_reach", size=8, repeat=1), [0]) == (2, 50)
    assert pool.reset().shape == (1, 8, 8, 3)
    pool.load(make_short_scene(), [0])
    np.testing.assert_array_equal(pool.reset(), expected)
