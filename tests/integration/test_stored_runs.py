"""Run directories that earlier releases stored in format 1.

`format1.zip` is one finished run of 30 steps. Each run in `format1_algorithms.zip` finished 60 steps under release
0.2.0, and keeps its checkpoint of step 40. `<algorithm>.npz` holds that release's actions.
"""

import json
import shutil

import numpy as np
import pytest
import runs

import simgrl_jax
from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import read_rows
from simgrl_jax.runs.migrations import FORMAT_VERSION

ALGORITHMS = ("simgrl", "drq", "sgqn", "soda", "ear")


@pytest.fixture
def stored_runs(tmp_path):
    shutil.unpack_archive(runs.ROOT / "tests" / "stored_runs" / "format1_algorithms.zip", tmp_path / "runs")
    return tmp_path / "runs"


def read_record(run_dir):
    return json.loads((run_dir / "config.json").read_text())


def resume_run(run_dir):
    return simgrl_jax.train(simgrl_jax.Config(**read_record(run_dir)["overrides"], run_dir=run_dir))


def assert_stored_actions(stored_runs, algorithm, tolerance):
    with np.load(stored_runs / f"{algorithm}.npz") as expected:
        actions = simgrl_jax.load_policy(stored_runs / algorithm)(expected["observations"])
        np.testing.assert_allclose(actions, expected["actions"], rtol=0, atol=tolerance)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_policy_reproduces_the_stored_actions_and_score(stored_runs, algorithm):
    assert read_record(stored_runs / algorithm)["format_version"] == 1
    assert_stored_actions(stored_runs, algorithm, 1e-5)
    (expected,), (actual,) = (
        read_rows(stored_runs / algorithm / "evaluations.jsonl"),
        simgrl_jax.evaluate(stored_runs / algorithm, ["train"], 1),
    )
    # Another Mesa version may render a few pixels differently.
    assert actual["mean"] == pytest.approx(expected["mean"], rel=0.2)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_resume_repeats_the_stored_updates(stored_runs, algorithm, capsys):
    run_dir = stored_runs / algorithm
    expected = read_rows(run_dir / "metrics.jsonl")
    (run_dir / "policy.npz").unlink()  # as if the run had been killed after step 40
    resume_run(run_dir)
    assert "Resuming from step 40." in capsys.readouterr().out
    # The row of step 50 includes the checkpoint's accumulated metrics.
    for actual, row in zip(read_rows(run_dir / "metrics.jsonl"), expected, strict=True):
        assert actual | {"elapsed_seconds": 0} == pytest.approx(row | {"elapsed_seconds": 0}, rel=0.02, abs=2e-3)
    assert_stored_actions(stored_runs, algorithm, 0.02)
    assert read_record(run_dir)["format_version"] == FORMAT_VERSION


def test_report_and_finished_run_leave_the_directories_unchanged(stored_runs, tmp_path):
    def read_files():
        return {path: path.read_bytes() for path in stored_runs.rglob("*") if path.is_file()}

    before = read_files()
    assert resume_run(stored_runs / "drq").step == 60
    report = simgrl_jax.report([stored_runs], tmp_path / "report")
    assert {row["run"]: row["status"] for row in report["runs"]} == dict.fromkeys(ALGORITHMS, "finished")
    assert read_files() == before


def test_later_format_is_rejected(stored_runs):
    record = read_record(stored_runs / "drq")
    (stored_runs / "drq" / "config.json").write_text(json.dumps(record | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(Refusal, match=f"format version {FORMAT_VERSION + 1}.* upgrade"):
        resume_run(stored_runs / "drq")


def test_finished_run_evaluates_and_extends_to_a_longer_budget(tmp_path, capsys):
    shutil.unpack_archive(runs.ROOT / "tests" / "stored_runs" / "format1.zip", tmp_path)
    expected = runs.read_log(tmp_path, "evaluations")[0]
    assert simgrl_jax.evaluate(tmp_path, ["train"], 1)[0]["mean"] == pytest.approx(expected["mean"], rel=0.2)
    runs.train_run(tmp_path, steps=60)
    assert "Resuming from step 30." in capsys.readouterr().out
    assert [(row["step"], row["updates"]) for row in runs.read_log(tmp_path, "metrics")] == [
        (30, 12),
        (50, 32),
        (60, 42),
    ]
