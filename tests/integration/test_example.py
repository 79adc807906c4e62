"""examples/inverse_dynamics.py, through the commands in its docstring."""

import json

import numpy as np
import pytest
import runs

import simgrl_jax
from simgrl_jax.errors import Refusal

EXTENSION = "examples.inverse_dynamics:add_inverse_dynamics"
FLAGS = "--task", runs.TASK, "--preset", "debug", "--device", "cpu", "--algorithm", "svea", "--extension", EXTENSION


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("example")
    options = "--options", "weight=0.50", "filters=4,8", "--options", "ramp-updates=100"
    status, _, errors = runs.run_command("experiments.run", *FLAGS, "--n-step", 3, *options, cwd=directory)
    assert status == 0, errors
    (path,) = (directory / "runs").iterdir()
    return path


def test_options_are_typed_recorded_and_in_the_run_name(run_directory):
    assert "add_inverse_dynamics+filters=4,8+ramp_updates=100+weight=0.5-debug" in run_directory.name
    options = json.loads((run_directory / "config.json").read_text())["options"]
    assert options == {"filters": [4, 8], "ramp_updates": 100, "weight": 0.5}


def test_metrics_of_encoder_and_auxiliary_task_are_logged(run_directory):
    rows = runs.read_log(run_directory, "metrics")
    assert all(0 < row["active_fraction"] < 1 and row["action_error"] > 0 for row in rows)
    # The first row is the mean over updates 0, 2, ..., 30.
    assert [rows[0]["inverse_weight"], rows[-1]["inverse_weight"]] == pytest.approx([0.5 * 15 / 100, 0.5])


def test_evaluation_requires_trust_and_repeats_the_final_score(run_directory):
    status, _, errors = runs.run_command("experiments.evaluate", run_directory)
    assert status == 2 and "'examples.inverse_dynamics'" in errors and "--trust-code" in errors
    with pytest.raises(Refusal, match="trust_code=True"):
        simgrl_jax.load_policy(run_directory)
    flags = "--trust-code", "--modes", "train", "--episodes", 1, "--json"
    status, output, errors = runs.run_command("experiments.evaluate", run_directory, *flags)
    assert status == 0, errors
    assert json.loads(output)[0]["returns"] == runs.read_log(run_directory, "evaluations")[0]["returns"]


def test_saliency_reports_plain_gradients(run_directory, monkeypatch):
    monkeypatch.syspath_prepend(runs.ROOT)
    (row,) = simgrl_jax.saliency(run_directory, ["train"], ["auto"], episodes=1, trust_code=True)
    assert row["attribution"] == "gradient" and np.isfinite(row["tid_score"])


@pytest.mark.parametrize(
    "option, message",
    [
        ("wieght=1", "'wieght'. Did you mean weight?"),
        ("weight=0,5", "must be float, not '0,5'"),
        ("weight", "name=value"),
    ],
)
def test_invalid_option_exits_2_and_writes_nothing(tmp_path, option, message):
    status, _, errors = runs.run_command("experiments.run", *FLAGS, "--options", option, cwd=tmp_path)
    assert status == 2 and message in errors and not any(tmp_path.iterdir())


def test_resume_with_another_option_value_is_rejected(run_directory):
    flags = "--n-step", 3, "--options", "weight=2", "filters=4,8", "ramp_updates=100", "--run-dir", run_directory
    status, _, errors = runs.run_command("experiments.run", *FLAGS, *flags)
    assert status == 2 and "options: was" in errors
