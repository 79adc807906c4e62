"""The robot tasks, compared with values measured in the original scene."""

import numpy as np
import pytest
import runs
from simulators import compute_mean_difference, import_suite, open_environment

from simgrl_jax import evaluate
from simgrl_jax.evaluation.policy import Policy
from simgrl_jax.runs.formatting import describe_score


def load_simulation(name):
    import_suite()
    from simgrl_jax.envs.backends import robot

    return robot.load_simulation(name, "train", np.random.RandomState(0))


def get_goal_offset(env, goal):
    data = env.physics.data.ptr
    return data.body(goal).xpos - (data.body("peg") if goal == "box" else data.site("grasp")).xpos


@pytest.mark.parametrize(
    "name, goal, gain, original_return", [("reach", "target", 15, 32.7), ("pegbox", "box", 8, 187)]
)
def test_scripted_policy_return_matches_original_scene(name, goal, gain, original_return):
    env, returns = load_simulation(name), []
    for _ in range(200):
        env.reset()
        steps = [env.step(np.clip(gain * get_goal_offset(env, goal)[:2], -1, 1)) for _ in range(50)]
        assert steps[-1].last() and steps[-1].discount == 1 and not steps[-2].last()
        returns.append(sum(step.reward for step in steps))
    assert np.mean(returns) == pytest.approx(original_return, rel=0.1)


@pytest.mark.parametrize("name, fractions", [("reach", (0.66, 0.66)), ("pegbox", (0.24, 0.40))])
def test_hand_tracks_command_as_in_original_scene_and_stops_at_workspace_bounds(name, fractions):
    env = load_simulation(name)
    env.reset()
    positions = [env.physics.data.ptr.site("grasp").xpos.copy()]
    for _ in range(40):
        env.step(np.array([1.0, -1.0]))
        positions.append(env.physics.data.ptr.site("grasp").xpos.copy())
    assert np.diff(positions, axis=0)[:2, 0] / 0.05 == pytest.approx(fractions, abs=0.05)
    assert (
        1.70 < positions[-1][0] < 1.74
        and 0.11 < positions[-1][1] < 0.15
        and abs(positions[-1][2] - positions[0][2]) < 0.01
    )


def test_peg_rests_in_box_with_three_axes():
    env = load_simulation("pegbox_xyz")
    env.reset()
    for _ in range(49):
        planar_offset = get_goal_offset(env, "box")[:2]
        env.step(np.array([*np.clip(8 * planar_offset, -1, 1), -0.5 * (np.linalg.norm(planar_offset) < 0.02)]))
    assert get_goal_offset(env, "box")[2] == pytest.approx(-0.035, abs=0.003)  # half the peg's height
    assert env.task.is_success(env.physics)


def test_test_modes_change_only_appearance():
    steps, masks = [], []
    for mode in ("train", "test1", "test2", "test3"):
        with open_environment("robot_reach", mode) as env:
            env.reset()
            steps.append(env.step(np.float32([1, 0.5])))
            masks.append(env.render_mask())
    assert len({step[1:] for step in steps}) == 1 and all((mask == masks[0]).all() for mask in masks)
    assert all(compute_mean_difference(a.frame, b.frame) > 20 for a in steps for b in steps if a is not b)
    red = (steps[0].frame > (200, -1, -1)).all(axis=-1) & (steps[0].frame[..., 1] < 50)
    assert red.sum() > 30 and masks[0][red].all() and masks[0].mean() < 0.2
    white, *tables = (step.frame[60:, :15].mean(axis=(0, 1)) for step in steps)
    np.testing.assert_allclose(tables / white, [(0.74, 0.62, 0.49), (0.23,) * 3, (0.65,) * 3], atol=0.04)


def test_run_reports_success_rate(tmp_path, monkeypatch):
    result = runs.train_run(tmp_path, task="robot_reach", algorithm="sac", action_repeat=5, steps=30)
    assert [row["mode"] for row in result.evaluations] == ["train", "test1", "test2", "test3"]
    assert "success rate" in describe_score(result.evaluations[0])

    forward_action, expected = np.float32([0.25, 0]), []
    with open_environment("robot_reach", size=8, repeat=1, seed=42) as env:
        for _ in range(6):
            env.reset()
            expected.append(any(env.step(forward_action).reward == 1 for _ in range(50)))
    monkeypatch.setattr(Policy, "__call__", lambda _, stacks: np.tile(forward_action, (len(stacks), 1)))
    (row,) = evaluate(tmp_path, ["test2"], 6, workers=1)
    assert row["successes"] == expected and 0 < row["success_rate"] == np.mean(expected) < 1
