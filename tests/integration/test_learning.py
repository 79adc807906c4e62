"""A complete run learns a policy from pixels."""

import pytest
import runs

pytest.importorskip("gymnasium")
from target_task import EPISODE_STEPS

# A policy that ignores the frames gets at most 0.6 per step, and a perfect one 1.
MIN_MEAN_REWARD = 0.8


def train_and_get_mean_reward(run_dir, **overrides):
    overrides |= {"task": "factory/target_task:make_env", "action_repeat": 1, "discount": 0.5, "workers": 1}
    overrides |= {"steps": 1200, "warmup_steps": 200, "batch_size": 16, "save_every": 2000, "eval_every": 2000}
    (row,) = runs.train_run(run_dir, seed=0, final_episodes=10, record="none", **overrides).evaluations
    return row["mean"] / EPISODE_STEPS


def test_simgrl_learns_to_follow_the_target(tmp_path):
    assert train_and_get_mean_reward(tmp_path) > MIN_MEAN_REWARD


def test_same_run_fails_the_threshold_with_a_zeroed_actor_gradient(tmp_path):
    assert train_and_get_mean_reward(tmp_path, extension="target_task:zero_actor_gradient") < MIN_MEAN_REWARD - 0.1
