"""Untrusted policy files and run directories."""

import json
import shutil
import sys

import numpy as np
import pytest
import runs

from simgrl_jax import evaluate, load_policy, report, saliency
from simgrl_jax.errors import Refusal

# An import in any process, including a worker, leaves a marker file.
MODULE_SOURCE = "import pathlib\npathlib.Path(__file__).with_suffix('.imported').touch()\n"


def copy_run_with_record(source, destination, **changes):
    shutil.copytree(source, destination)
    with np.load(source / "policy.npz") as policy:
        record = json.loads(str(policy["record"])) | changes
        np.savez(destination / "policy.npz", **dict(policy) | {"record": json.dumps(record)})
    (destination / "config.json").write_text(json.dumps(record))
    return destination


@pytest.fixture
def import_marker(tmp_path, monkeypatch):
    (tmp_path / "untrusted_module.py").write_text(MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "untrusted_module.imported"
    sys.modules.pop("untrusted_module", None)


@pytest.mark.parametrize("task", ["factory/untrusted_module:make", " Gymnasium/untrusted_module:Untrusted-v0"])
def test_no_reader_imports_the_task_module_without_trust_code(task, import_marker, finished_run_directory, tmp_path):
    run_dir = copy_run_with_record(
        finished_run_directory, tmp_path / "run", task=task, extension="untrusted_module:extend"
    )
    rows = []
    with pytest.raises(Refusal, match=r"module 'untrusted_module'.*--trust-code"):
        evaluate(run_dir / "policy.npz")
    with pytest.raises(Refusal, match=r"module 'untrusted_module'.*--trust-code"):
        saliency([finished_run_directory, run_dir], on_result=rows.append)
    policy = load_policy(run_dir)
    assert policy(np.zeros(policy.observation_shape, np.uint8)).shape == (1,)
    (run_dir / "metrics.jsonl").unlink()  # avoids plotting
    assert len(report(run_dir, tmp_path / "report")["runs"]) == 1
    assert not rows and not import_marker.exists()


def test_resume_does_not_import_the_stored_extension(import_marker, finished_run_directory, tmp_path):
    run_dir = copy_run_with_record(finished_run_directory, tmp_path / "run", extension="untrusted_module:extend")
    with pytest.raises(Refusal, match="extension: was untrusted_module:extend"):
        runs.train_run(run_dir)
    assert not import_marker.exists()


@pytest.mark.parametrize("command", ["evaluate", "saliency"])
def test_trust_code_flag_allows_the_import(command, import_marker, finished_run_directory, tmp_path):
    pytest.importorskip("gymnasium")
    run_dir = copy_run_with_record(finished_run_directory, tmp_path / "run", task="factory/untrusted_module:make")
    status, _, errors = runs.run_command(f"experiments.{command}", run_dir, "--trust-code", "--episodes", 1)
    assert (status, import_marker.exists()) == (2, True) and "no attribute 'make'" in errors


@pytest.mark.parametrize("step", ["/../../outside", 2.5, None])
def test_non_integer_step_is_rejected_before_use_in_a_file_name(step, finished_run_directory, tmp_path):
    run_dir = copy_run_with_record(finished_run_directory, tmp_path / "run", step=step)
    with pytest.raises(Refusal, match="not a policy file"):
        evaluate(run_dir, ["train"], 1, films=tmp_path / "videos")
