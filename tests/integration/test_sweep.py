"""Sweeps of real runs. `scripts/check-slurm` tests the same on a real Slurm."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import time

import psutil
import pytest
import runs

import simgrl_jax
from simgrl_jax import SweepConfig
from simgrl_jax.config.algorithms import ALGORITHMS
from simgrl_jax.sweeps import slurm
from simgrl_jax.sweeps.config import read_request
from simgrl_jax.sweeps.display import SweepProgress
from simgrl_jax.sweeps.plan import plan_runs

NAME_PREFIX = f"{runs.TASK}-simgrl-debug-procedural-seed"
SWEEP_SETTINGS = {"tasks": [runs.TASK], "preset": "debug", "device": "cpu", "workers": 1, "log_every": 2}
FLAGS = "--tasks", runs.TASK, "--preset", "debug", "--device", "cpu", "--workers", 1, "--log-every", 2
WARMUP_ONLY = {"steps": 100_000, "warmup_steps": 100_000}  # a long run that compiles no update


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_interrupted_steps(log_path):
    return [int(step) for step in re.findall(r"Interrupted at step (\d+)", log_path.read_text())]


@pytest.mark.parametrize(
    ("overrides", "expected_status"),
    [
        ({}, "finished"),
        ({"log_every": 7}, "finished"),
        ({"steps": 2000}, "waiting"),
        ({"eval_modes": ["color_easy"]}, "waiting"),
        ({"hidden": 64}, "failed"),
        ({"final_episodes": 1}, "finished"),
        ({"final_episodes": 3}, "failed"),
        ({"final_episodes": 3, "steps": 300}, "waiting"),
    ],
)
def test_stored_run_is_finished_only_if_it_satisfies_the_request(
    overrides, expected_status, finished_run_directory, tmp_path
):
    shutil.copytree(finished_run_directory, tmp_path / f"{NAME_PREFIX}0")
    (run,) = plan_runs(read_request(SweepConfig(tasks=[runs.TASK], out=tmp_path, **overrides)), "debug")
    assert (run.status, run.step) == (expected_status, 200)
    has_error = re.search("hidden: was 32, now 64|final_episodes 3: Run", run.error or "")
    assert bool(has_error) == (expected_status == "failed")


def test_unknown_task_is_rejected_before_the_slow_imports():
    process = runs.start_process("-Ximporttime -mexperiments.sweep", "--tasks", "finger_spn")
    stderr = process.communicate()[1]
    assert process.returncode == 2
    assert "Did you mean finger_spin" in stderr
    assert not re.search(r"\| +(jax|numpy)$", stderr, re.MULTILINE)


def test_planning_starts_no_jax_backend(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "unavailable")  # Starting a backend raises an error.
    flags = "--tasks", runs.TASK, "--algorithms", *ALGORITHMS, "--device", "cpu", "--dry-run"
    status, stdout, stderr = runs.run_command("experiments.sweep", *flags, cwd=tmp_path)
    assert status == 0, stderr
    assert f"{len(ALGORITHMS)} waiting" in stdout


def test_option_values_train_separate_runs_that_a_rerun_skips_and_a_report_separates(tmp_path):
    (tmp_path / "sweep.toml").write_text(
        """
        extension = "sweep_extensions:set_weight"
        steps = 4
        warmup_steps = 4
        eval_modes = ["train"]
        [[groups]]
        options = {weight = 0.5}
        [[groups]]
        [groups.options]
        weight = 1
        """
    )

    def run_sweep(*options):
        return runs.run_command(
            "experiments.sweep", "sweep.toml", *FLAGS, "--json", "--options", *options, cwd=tmp_path
        )

    status, _, stderr = run_sweep("lable=x")
    assert status == 2 and "Did you mean label" in stderr and not (tmp_path / "runs").exists()

    label = "<b> $(x) 'y'"
    status, stdout, stderr = run_sweep(f"label={label}")
    assert status == 0, stderr
    records = [json.loads((tmp_path / row["run_dir"] / "config.json").read_text()) for row in json.loads(stdout)]
    assert [record["options"] for record in records] == [{"label": label, "weight": weight} for weight in (0.5, 1.0)]

    snapshot = runs.snapshot_directory(tmp_path / "runs")
    assert run_sweep(f"label={label}")[:2] == (0, stdout)
    assert runs.snapshot_directory(tmp_path / "runs") == snapshot

    assert [row["method"] for row in simgrl_jax.report(tmp_path / "runs", tmp_path / "report")["seeds"]] == [
        f'SimGRL (extension=sweep_extensions:set_weight, options.label="{label}", options.weight={weight})'
        for weight in (0.5, 1.0)
    ]


def test_finished_runs_are_skipped_and_a_failure_does_not_stop_other_runs(finished_run_directory, tmp_path):
    output_directory = tmp_path / "my [runs]"
    for group in ("finished", "extended"):
        shutil.copytree(finished_run_directory, output_directory / group / f"{NAME_PREFIX}0")
    snapshot = runs.snapshot_directory(output_directory / "finished")
    (tmp_path / "sweep.toml").write_text(
        """
        [[groups]]
        name = "rejected"
        overlay = "nowhere"
        [[groups]]
        name = "finished"
        [[groups]]
        name = "extended"
        steps = 202
        eval_modes = []
        """
    )
    status, stdout, stderr = runs.run_command(
        "experiments.sweep", "sweep.toml", *FLAGS, "--out", output_directory, "--parallel", 1, "--json", cwd=tmp_path
    )
    rejected, finished, extended = json.loads(stdout)
    assert status == 1
    assert [row["status"] for row in (rejected, finished, extended)] == ["failed", "finished", "finished"]
    assert re.search(rf"Failed: {rejected['name']} \(log: .*my \[runs\].*\)\n  .*nowhere", stderr)
    assert runs.snapshot_directory(output_directory / "finished") == snapshot
    assert not (output_directory / "logs" / "finished").exists()
    assert [row["mean"] for row in finished["evaluations"]] == [
        row["mean"] for row in runs.read_log(finished_run_directory, "evaluations")
    ]
    assert extended["step"] == 202
    assert "Resuming from step 200" in (output_directory / "logs" / "extended" / f"{NAME_PREFIX}0.log").read_text()


@pytest.mark.parametrize(("signal_number", "seed_count"), [(signal.SIGINT, 2), (signal.SIGKILL, 1)])
def test_runs_save_and_exit_when_the_sweep_is_interrupted_or_killed(signal_number, seed_count, tmp_path):
    extra_flags = (
        "--steps",
        "100k",
        "--warmup-steps",
        "100k",
        "--eval-modes",
        "--parallel",
        seed_count,
        "--seeds",
        0,
        1,
        2,
    )
    sweep = runs.start_process("-m experiments.sweep", *FLAGS, *extra_flags, "--out", tmp_path, start_new_session=True)
    try:
        wait_until(
            lambda: all(runs.read_log(tmp_path / f"{NAME_PREFIX}{seed}", "metrics") for seed in range(seed_count))
        )
        children = psutil.Process(sweep.pid).children(recursive=True)
    finally:
        os.killpg(sweep.pid, signal_number)
    stdout = sweep.communicate(timeout=300)[0]
    if signal_number == signal.SIGKILL:
        wait_until(lambda: all(map(has_exited, children)))
    else:
        assert sweep.returncode == 130
        assert "3 runs: 2 interrupted, 1 waiting" in stdout
    assert len(children) >= 2 * seed_count
    assert all(map(has_exited, children))
    for seed in range(seed_count):
        (step,) = read_interrupted_steps(tmp_path / "logs" / f"{NAME_PREFIX}{seed}.log")
        assert (tmp_path / f"{NAME_PREFIX}{seed}" / "checkpoints" / str(step)).is_dir()
    assert not (tmp_path / f"{NAME_PREFIX}2").exists()


def test_runs_save_when_terminal_closes_and_sighup_repeats(tmp_path):
    controller, terminal = pty.openpty()
    extra_flags = "--steps", "100k", "--warmup-steps", "100k", "--eval-modes", "--out", tmp_path
    sweep = runs.start_process("-m experiments.sweep", *FLAGS, *extra_flags, stdout=terminal, stderr=terminal)
    os.close(terminal)
    os.set_blocking(controller, False)

    def has_started():
        with contextlib.suppress(BlockingIOError):
            os.read(controller, 65536)  # so that the sweep never blocks on its output
        return runs.read_log(tmp_path / f"{NAME_PREFIX}0", "metrics")

    try:
        wait_until(has_started)
    finally:
        os.close(controller)
        for _ in range(2):
            sweep.send_signal(signal.SIGHUP)
            time.sleep(0.05)  # Signals that are pending together count as one.
    assert sweep.wait(timeout=300) == 128 + signal.SIGHUP
    (step,) = read_interrupted_steps(tmp_path / "logs" / f"{NAME_PREFIX}0.log")
    assert (tmp_path / f"{NAME_PREFIX}0" / "checkpoints" / str(step)).is_dir()


def test_job_resumes_after_requeue_and_is_not_requeued_after_cancellation(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PYTHONPATH", str(runs.ROOT))
    existing_children = set(psutil.Process().children())

    def list_controllers():
        return [child for child in set(psutil.Process().children()) - existing_children if not has_exited(child)]

    def signal_job(signal_number):
        """Signals every process of the job, as Slurm may."""
        for process in list_controllers()[0].children(recursive=True):
            process.send_signal(signal_number)

    # The local executor names a job after the process that controls it.
    monkeypatch.setattr(slurm, "query_job_states", lambda: {str(child.pid): "RUNNING" for child in list_controllers()})
    request = read_request(SweepConfig(**SWEEP_SETTINGS, **WARMUP_ONLY, eval_modes=[], out=tmp_path))
    (run,), (duplicate,) = plan_runs(request, "debug"), plan_runs(request, "debug")
    slurm.submit_jobs([run], request, SweepProgress([run]), cluster="local")
    try:
        slurm.submit_jobs([duplicate], request, SweepProgress([duplicate]), cluster="local")
        assert (duplicate.job_id, len(list_controllers())) == (run.job_id, 1)

        wait_until(lambda: runs.read_log(run.run_dir, "metrics"))
        signal_job(signal.SIGUSR2)
        wait_until(lambda: "Resuming" in run.log_path.read_text())
        (first_step,) = read_interrupted_steps(run.log_path)
        assert f"Resuming from step {first_step}." in run.log_path.read_text()
        wait_until(lambda: any(row["step"] > first_step for row in runs.read_log(run.run_dir, "metrics")))
    finally:
        signal_job(signal.SIGTERM)
    slurm.wait_for_jobs([run], request, SweepProgress([run]), [])
    assert (run.status, run.step) == ("interrupted", read_interrupted_steps(run.log_path)[1])
    assert [row["step"] for row in runs.read_log(run.run_dir, "metrics")] == list(range(2, run.step + 1, 2))


def test_failed_and_missing_jobs_are_reported(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PYTHONPATH", str(runs.ROOT))
    request = read_request(SweepConfig(**SWEEP_SETTINGS, seeds=[0, 1], overlay="nowhere", out=tmp_path))
    rejected, missing = planned = plan_runs(request, "debug")
    monkeypatch.setattr(slurm, "query_job_states", dict)
    slurm.submit_jobs([rejected], request, SweepProgress(planned), cluster="local")
    wait_until(lambda: has_exited(psutil.Process(int(rejected.job_id))))
    missing.status, missing.job_id = "submitted", "5_1"
    slurm.wait_for_jobs(planned, request, SweepProgress(planned), [])
    assert rejected.status == missing.status == "failed"
    assert "nowhere" in rejected.error
    assert "job 5_1 ended before its run did" in missing.error
