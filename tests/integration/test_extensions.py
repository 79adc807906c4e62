"""Extensions in the compiled update. `released_examples/ideas.py` is from a released manual and must not be edited."""

import json
import shutil
import sys

import numpy as np
import pytest
import runs
from updates import get_gradients, jit_unoptimized, make_settings, run_one_update

from simgrl_jax import evaluate, load_policy
from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.errors import Refusal

EXAMPLE_PATH = runs.ROOT / "tests/released_examples/ideas.py"


def test_released_example_adds_its_penalty_to_svea_loss(monkeypatch, request):
    monkeypatch.syspath_prepend(EXAMPLE_PATH.parent)
    request.addfinalizer(lambda: sys.modules.pop("ideas", None))
    extended = run_one_update(1, algorithm="svea", extension="ideas:agreement")
    built_in = run_one_update(1, algorithm="svea")
    assert extended.metrics["target_q"] == pytest.approx(built_in.metrics["target_q"])
    assert extended.metrics["critic_loss"] > built_in.metrics["critic_loss"]
    assert not np.allclose(get_gradients(extended.after)["critic"][0], get_gradients(built_in.after)["critic"][0])


def test_released_example_command_trains_and_its_policy_evaluates_without_the_module(tmp_path):
    shutil.copy(EXAMPLE_PATH, tmp_path)
    documented_flags = ["--task", "finger_spin", "--algorithm", "svea", "--extension", "ideas:agreement"]
    debug_flags = ["--preset", "debug", "--steps", 24, "--eval-modes"]
    status, _, errors = runs.run_command("experiments.run", *documented_flags, *debug_flags, cwd=tmp_path)
    assert status == 0, errors
    run_dir = tmp_path / "runs/finger_spin-svea+ideas.agreement-debug-procedural-seed0"
    assert json.loads((run_dir / "config.json").read_text())["algorithm_name"] == "svea+ideas.agreement"
    assert runs.read_log(run_dir, "metrics")[-1]["critic_loss"] > 0

    (tmp_path / "ideas.py").unlink()
    assert load_policy(run_dir, "cpu").settings.algorithm_name == "svea+ideas.agreement"
    (row,) = evaluate(run_dir, ["train"], 1)
    assert row["algorithm"] == "svea+ideas.agreement" and "ideas" not in sys.modules


def test_auxiliary_extension_trains_trunk_projection_and_its_head():
    result = run_one_update(1, extension="sample_extensions:add_action_prediction")
    assert result.metrics["auxiliary_loss"] == pytest.approx(1, abs=0.2)
    assert [bool(gradient.any()) for gradient in get_gradients(result.after)["auxiliary"]] == [True] * 3


def test_strong_augmentation_extension_replaces_the_overlay():
    strong = make_algorithm(make_settings(extension="sample_extensions:use_threshold_overlay")).strong
    frames = np.full((2, 1, 24, 24, 3), (0.2, 0.3, 0.5), np.float32)
    frames[..., 8:12, 8:12, :] = 0.8, 0.6, 0.3
    expected = (frames + 1) / 2
    expected[1, :, 8:12, 8:12] = frames[1, :, 8:12, 8:12]
    params = np.ones((2, 24, 24, 3), np.float32), np.zeros((2, 2), int), np.float32([1, 0.5])
    np.testing.assert_allclose(jit_unoptimized(strong.apply)(params, frames), expected, atol=1e-6)


def test_refusal_from_extension_reaches_the_caller():
    with pytest.raises(Refusal, match="needs an algorithm with an overlay"):
        make_algorithm(make_settings(algorithm="drq", extension="sample_extensions:use_threshold_overlay"))
