"""Brax tasks, compared with Brax. Each batch size takes long to compile, so every test has two environments."""

import importlib.util
import json

import cv2
import jax
import numpy as np
import pytest
import runs
from simulators import find_software_renderer, import_suite, make_test_scene, open_environment, step_pool

from simgrl_jax.config.tasks import TASKS
from simgrl_jax.envs.interface import Pose, derive_episode_seeds
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.envs.rendering import procedural_backgrounds
from simgrl_jax.errors import Refusal

TASK = "brax/inverted_pendulum"
needs_brax = pytest.mark.skipif(not importlib.util.find_spec("brax"), reason="needs the brax extra")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module")
def pool():
    import_suite()
    with EnvPool(find_software_renderer(), 1) as pool:
        yield pool


def roll_out(pool, actions):
    return [step_pool(pool, *action) for action in actions]


def test_missing_extra_is_rejected_with_install_command(pool, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(Refusal, match=r"pip install .\.\[brax\]"):
        pool.load(make_test_scene(TASK), [0])


@needs_brax
def test_episodes_terminate_on_the_same_step_as_brax(pool):
    from brax import envs

    from simgrl_jax.envs.backends import brax_batch

    stock, lengths = envs.get_environment("inverted_pendulum", backend="mjx"), []
    reset, step = jax.jit(stock.reset), jax.jit(stock.step)
    for seed, force in [(0, 0.02), (1, -0.3)]:
        state, length = reset(jax.random.PRNGKey(derive_episode_seeds(seed, 1)[0])), 0
        while not state.done:
            state, length = step(state, np.float32([force])), length + 1
        lengths.append(length)

    assert pool.load(make_test_scene(TASK, size=32, repeat=3), [0, 1]) == (1, 334)
    pool.reset()
    steps = roll_out(pool, [[[0.02], [-0.3]]] * 12)
    for index, length in enumerate(lengths):
        last = [each.terminated[index] for each in steps].index(True)
        episode = steps[: last + 1]
        assert sum(each.reward[index] for each in episode) == length
        assert sum(each.simulator_steps[index] for each in episode) == length
        np.testing.assert_array_equal(steps[last].first_frame[index], pool.reset([2, 2])[index])
    assert brax_batch._step_batch._cache_size() == 1
    assert len(set(lengths)) == 2 and not any(each.truncated.any() for each in steps)


@needs_brax
def test_time_limit_truncates_within_action_repeat(pool):
    pool.load(make_test_scene(TASK, size=8, repeat=3), [0, 1])
    pool.reset([1])
    batch = pool._batch
    batch._episodes = batch._episodes._replace(control_steps=batch._episodes.control_steps + 996)
    outcomes = [(*each.truncated, *each.terminated, *each.simulator_steps) for each in roll_out(pool, [[[0]]] * 3)]
    assert outcomes == [(False, False, 3), (True, False, 1), (False, False, 3)]


@needs_brax
def test_restored_snapshot_continues_identically_including_background(pool):
    actions = np.random.default_rng(0).uniform(-0.3, 0.3, (12, 2, 1))
    pool.load(make_test_scene(TASK, "video_procedural", size=32, repeat=1), [0, 1])
    pool.reset()
    third_frame = roll_out(pool, actions[:3])[-1].frame[0]
    background = cv2.resize(
        next(procedural_backgrounds.stream_frames(1, 84, 3)), (32, 32), interpolation=cv2.INTER_AREA
    )
    np.testing.assert_array_equal(third_frame[:8], background[:8])
    assert 10 < pool.get_masks()[0].sum() < 100
    snapshot, expected = json.dumps(pool.snapshot()), roll_out(pool, actions[3:])
    assert any(each.terminated.any() for each in expected)
    pool.load(make_test_scene(TASK, "video_procedural", size=32, repeat=1), [0, 1])
    pool.restore(json.loads(snapshot))
    np.testing.assert_equal(roll_out(pool, actions[3:]), expected)


@needs_brax
@pytest.mark.parametrize("name", [name for name in TASKS if name.startswith("brax/")])
def test_rendered_model_matches_brax_joints_and_floor_tracks_distant_body(pool, name, tmp_path, monkeypatch):
    import mujoco
    from brax.io import mjcf
    from etils import epath

    monkeypatch.chdir(tmp_path)  # MuJoCo logs its warnings in the working directory.
    file = name.removeprefix("brax/").replace("halfcheetah", "half_cheetah")
    model = mjcf.load_mjmodel(epath.resource_path("brax") / "envs" / "assets" / f"{file}.xml")
    data = mujoco.MjData(model)
    data.qpos += np.random.default_rng(0).uniform(-0.1, 0.1, model.nq)
    mujoco.mj_kinematics(model, data)
    with open_environment(name, size=32) as view:
        initial_frame = view.render_pose(Pose(1, 0, data.qpos.tolist()))
        np.testing.assert_allclose(view.physics.data.xanchor, data.xanchor, atol=1e-5)
        assert 0.005 < view.render_mask().mean() < 0.3
        if model.ncam:  # The body can move arbitrarily far.
            data.qpos[0] += 200
            assert abs(view.render_pose(Pose(1, 1, data.qpos.tolist())).astype(int) - initial_frame).mean() < 1


@needs_brax
def test_run_trains_and_evaluates(pool, tmp_path):
    result = runs.train_run(tmp_path, task=TASK, action_repeat=1, steps=50, final_episodes=2)
    assert [row["mode"] for row in result.evaluations] == ["train", "video_procedural"]
    assert runs.read_log(tmp_path, "metrics")[-1]["episodes"] > 2 and 1 <= result.evaluations[0]["mean"] < 1000
