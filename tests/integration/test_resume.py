"""Resuming a run after a kill, a change of settings, file corruption or a move."""

import json
import shutil
import signal
import time
from unittest import mock

import psutil
import pytest
import runs

from simgrl_jax import evaluate
from simgrl_jax.config.presets import PRESETS
from simgrl_jax.distributed.hosts import SINGLE_HOST
from simgrl_jax.envs.rendering.renderer import find_renderer
from simgrl_jax.errors import Refusal, Stop
from simgrl_jax.runs.directory import RunDirectory
from simgrl_jax.training.run_spec import resolve_run_spec
from simgrl_jax.training.run_warnings import collect_warnings
from simgrl_jax.training.trainer import Trainer

# Runs the real command, but signals the process just before the n-th call of a function.
SIGNAL_SCRIPT = """-c
import os, pkgutil, runpy, sys, time
owner, name = pkgutil.resolve_name(sys.argv[1]), sys.argv[2]
call_count, signal_numbers = int(sys.argv[3]), eval(sys.argv[4])
del sys.argv[1:5]
original = getattr(owner, name)
from simgrl_jax.runs.async_writer import AsyncWriter
submit = AsyncWriter.submit
def submit_and_wait(self, job):  # so that the files at the time of a kill are deterministic
    submit(self, job)
    self.check_jobs(0)
AsyncWriter.submit = submit_and_wait
def signal_and_call(*arguments, **options):
    global call_count
    call_count -= name != "rmtree" or ".partial-old" in str(arguments[0])  # Libraries also call rmtree.
    if not call_count:
        for number in signal_numbers:
            os.kill(os.getpid(), number)
            time.sleep(0.3)
    return original(*arguments, **options)
setattr(owner, name, signal_and_call)
runpy.run_module("experiments.run", run_name="__main__")
""".replace("\n", " \n", 1)


def run_until_signal(run_dir, owner, name, call_count, signal_numbers=(signal.SIGKILL,), flags=(), status=-9):
    process = runs.start_process(
        SIGNAL_SCRIPT,
        f"simgrl_jax.{owner}",
        name,
        call_count,
        [*map(int, signal_numbers)],
        *runs.make_flags(run_dir, *flags),
    )
    output, errors = process.communicate(timeout=300)
    assert process.returncode == status, errors
    return output


def assert_runs_equal(run_dir, expected_run_dir):
    assert runs.read_learned_state(run_dir) == runs.read_learned_state(expected_run_dir)
    for name in ("metrics", "evaluations"):
        assert runs.read_log(run_dir, name) == runs.read_log(expected_run_dir, name)
    assert {path.name for path in (run_dir / "checkpoints").iterdir()} == {
        path.name for path in (expected_run_dir / "checkpoints").iterdir()
    }


@pytest.fixture
def run_copy(finished_run_directory, tmp_path):
    return shutil.copytree(finished_run_directory, tmp_path / "a moved run")


def test_repeatedly_killed_run_matches_uninterrupted_run(tmp_path):
    """The replay buffer wraps, checkpoints are mid-episode, and log rows and scores lie between checkpoints."""
    overrides = {"save_every": 46, "replay_capacity": 60, "eval_every": 92, "log_every": 20}
    flags = [flag for name, value in overrides.items() for flag in (f"--{name.replace('_', '-')}", value)]
    run_dir = tmp_path / "killed"
    kill_points = [
        ("runs.manifests", "_compute_checksum", 1, None),  # during the first save
        ("training.trainer:Trainer", "run_vector_step", 35, None),  # after a save and a later log row
        ("runs.manifests", "_compute_checksum", 2, 46),  # during a later save
        ("training.evaluator", "evaluate_mode", 2, 46),  # between the modes of an evaluation
        ("runs.checkpoints:shutil", "rmtree", 1, 92),  # while pruning
        ("evaluation.policy:Policy", "save", 3, 138),  # between the last checkpoint and its policy
    ]
    for owner, name, call_count, resumed_step in kill_points:
        output = run_until_signal(run_dir, owner, name, call_count, flags=flags)
        assert f"Resuming from step {resumed_step}." in output if resumed_step else "Resuming" not in output
        with (run_dir / "metrics.jsonl").open("a") as log:
            log.write('{"step": 1, "truncated')
    status, output, errors = runs.run_command("experiments.run", *runs.make_flags(run_dir, *flags))
    assert (status, "Resuming from step 200." in output, "Warming up" in output) == (0, True, False), errors
    assert_runs_equal(run_dir, runs.train_run(tmp_path / "uninterrupted", **overrides).run_dir)
    assert not psutil.Process().children(recursive=True)


def test_signal_at_any_stage_preserves_the_result(finished_run_directory, tmp_path, capsys):
    term, interrupt, vector_step = signal.SIGTERM, signal.SIGINT, ("training.trainer:Trainer", "run_vector_step")
    assert "Compiling" in run_until_signal(tmp_path, *vector_step, 11, [term], status=-term)
    assert not list(tmp_path.glob("checkpoints/[0-9]*"))
    assert "Interrupted at step 66" in run_until_signal(tmp_path, *vector_step, 33, [interrupt], status=130)
    # During a save, one signal lets it finish and saves nothing more. A second ends the process at once.
    # The earlier calls of `_compute_checksum` are the restore's.
    assert "Interrupted at step 100" in run_until_signal(
        tmp_path, "runs.manifests", "_compute_checksum", 2, [term], status=143
    )
    run_until_signal(tmp_path, "runs.manifests", "_compute_checksum", 3, [term, term], status=-term)
    runs.train_run(tmp_path)
    assert "Resuming from step 100." in capsys.readouterr().out
    assert_runs_equal(tmp_path, finished_run_directory)


def test_run_resumes_with_another_device_count(run_copy, tmp_path):
    single_device_run = shutil.copytree(run_copy, tmp_path / "single_device_run")
    for steps, devices in [(220, 4), (240, 1)]:
        runs.train_run(run_copy, steps=steps, devices=devices, eval_modes=())
        runs.train_run(single_device_run, steps=steps, eval_modes=())
    assert runs.read_log(run_copy, "metrics")[4:] == [
        pytest.approx(row, rel=1e-3) for row in runs.read_log(single_device_run, "metrics")[4:]
    ]
    actual, expected = runs.read_learned_state(run_copy), runs.read_learned_state(single_device_run)
    shared_bytes = 200 * 24 * 24 * 3
    assert actual["frames"][:shared_bytes] == expected["frames"][:shared_bytes]
    assert actual["replay.frame_numbers"] == expected["replay.frame_numbers"]


def test_finished_run_is_not_modified(run_copy):
    before = runs.snapshot_directory(run_copy)
    status, output, _ = runs.run_command("experiments.run", *runs.make_flags(run_copy))
    assert (status, "already finished" in output, runs.snapshot_directory(run_copy) == before) == (0, True, True)


def test_changed_settings_are_rejected_with_old_and_new_values(run_copy):
    before = runs.snapshot_directory(run_copy)
    status, _, errors = runs.run_command(
        "experiments.run", *runs.make_flags(run_copy, "--batch-size", 4, "--steps", 100)
    )
    assert status == 2 and "Traceback" not in errors
    assert "batch_size: was 8, now 4" in errors and "steps: was 200, now 100" in errors
    assert runs.snapshot_directory(run_copy) == before


def test_moved_run_extends_its_budget_through_a_relative_path(run_copy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.train_run(run_copy.name, preset=None, steps=1100, log_every=500, save_every=1000, eval_modes=())
    record = json.loads((run_copy / "config.json").read_text())
    assert record["replay_capacity"] == 1100
    assert record["changes"][0]["step"] == 200
    assert (record["changes"][0]["changed"]["steps"], record["changes"][0]["changed"]["log_every"]) == (
        [200, 1100],
        [50, 500],
    )
    assert [row["step"] for row in runs.read_log(run_copy, "metrics")] == [50, 100, 150, 200, 500, 1000, 1100]
    assert [row["step"] for row in runs.read_log(run_copy, "evaluations")] == [200, 200]


def test_extended_run_equals_run_that_began_with_the_longer_budget(tmp_path):
    """The first budget fills its replay buffer exactly. The first extension is killed before it saves."""
    options = {"algorithm": "drq", "warmup_steps": 980, "action_repeat": 5, "log_every": 20, "eval_modes": ()}
    expected = runs.train_run(tmp_path / "long", steps=1040, **options).run_dir
    extended = runs.train_run(tmp_path / "extended", steps=1000, **options).run_dir
    with mock.patch.object(Trainer, "run_vector_step", side_effect=Stop("killed")), pytest.raises(Stop):
        runs.train_run(extended, steps=1020, **options)
    runs.train_run(extended, steps=1040, **options)
    assert_runs_equal(extended, expected)
    assert json.loads((extended / "config.json").read_text())["replay_capacity"] == 1040


def test_explicit_capacity_persists_through_commands_that_omit_it(tmp_path):
    for options in [{"steps": 2, "replay_capacity": 1000}, {"steps": 4}]:
        runs.train_run(tmp_path, algorithm="drq", eval_modes=(), **options)
    assert (
        resolve_run_spec(runs.make_config(tmp_path, algorithm="drq", steps=5000), SINGLE_HOST).settings.replay_capacity
        == 1000
    )


def update_record(run_dir, overrides=None, **values):
    record = json.loads((run_dir / "config.json").read_text()) | values
    (run_dir / "config.json").write_text(json.dumps(record | {"overrides": record["overrides"] | (overrides or {})}))


def test_capacity_may_grow_only_until_the_replay_buffer_has_wrapped(run_copy):
    assert (
        resolve_run_spec(
            runs.make_config(run_copy, steps=5000, replay_capacity=3000), SINGLE_HOST
        ).settings.replay_capacity
        == 3000
    )
    update_record(run_copy, steps=2000)  # as release 0.2.0 left a run that it extended
    spec = resolve_run_spec(runs.make_config(run_copy, steps=5000), SINGLE_HOST)
    assert spec.settings.replay_capacity == 1000
    assert "would hold 5,000" in " ".join(collect_warnings(spec, find_renderer()))
    with pytest.raises(Refusal, match="replay_capacity: was 1000, now 5000"):
        runs.train_run(run_copy, steps=5000, replay_capacity=5000)


def test_stored_run_with_an_unread_setting_resumes_with_and_without_it(run_copy):
    update_record(run_copy, {"sgqn_quantile": 0.8}, sgqn_quantile=0.8)
    for options in ({"sgqn_quantile": 0.8}, {}):
        record = resolve_run_spec(runs.make_config(run_copy, steps=300, **options), SINGLE_HOST).record
        assert (record["sgqn_quantile"], record["overrides"]["sgqn_quantile"]) == (0.8, 0.8)
    with pytest.raises(Refusal, match="sgqn_quantile has no effect"):
        runs.train_run(run_copy, steps=300, sgqn_quantile=0.7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"final_episodes": 3}, r"final_episodes 3: Run .*evaluate .* --modes train video_procedural --episodes 3"),
        ({"final_episodes": 3, "eval_modes": ["train", "color_easy"]}, "--modes train --episodes 3"),
        ({"eval_tid": True}, "experiments.saliency"),
        ({"record": "gif"}, "--record-format gif"),
        ({"eval_episodes": 3}, "eval_episodes 3: It applies only during training"),
        ({"eval_every": 50}, "eval_every 50"),
        ({"eval_at_start": True}, "eval_at_start True"),
    ],
)
def test_finished_run_rejects_evaluation_settings_that_cannot_take_effect(options, message, run_copy):
    before = runs.snapshot_directory(run_copy)
    with pytest.raises(Refusal, match=message):
        runs.train_run(run_copy, **options)
    assert runs.snapshot_directory(run_copy) == before


def test_finished_run_accepts_evaluation_settings_that_it_satisfies_or_can_apply(run_copy):
    assert runs.train_run(run_copy, final_episodes=1, record="none", eval_tid=False, eval_every=2000).step == 200
    rows = runs.train_run(run_copy, final_episodes=2, eval_modes=["color_easy"], record="none").evaluations
    assert {row["mode"]: row["episodes"] for row in rows} == {"train": 1, "video_procedural": 1, "color_easy": 2}


@pytest.mark.parametrize("pattern", ["200/manifest.json", "200/arrays/**/d/*", "frames/*"])
def test_resume_falls_back_to_previous_checkpoint_when_latest_is_corrupt(
    pattern, run_copy, finished_run_directory, capsys
):
    path = max((run_copy / "checkpoints").glob(pattern))
    path.write_bytes(path.read_bytes()[:-1])
    (run_copy / "policy.npz").unlink()
    runs.train_run(run_copy)
    output = capsys.readouterr().out
    assert "200 is corrupt" in output and "Resuming from step 100." in output
    assert_runs_equal(run_copy, finished_run_directory)


def test_run_without_a_valid_checkpoint_is_rejected_and_not_restarted(run_copy):
    min((run_copy / "checkpoints" / "frames").iterdir()).write_bytes(b"")
    before = runs.snapshot_directory(run_copy)
    with pytest.raises(Refusal, match=r"No valid checkpoint .* steps \[200, 100\] failed verification"):
        runs.train_run(run_copy, steps=300)
    assert runs.snapshot_directory(run_copy) == before


@pytest.mark.parametrize(
    ("config", "message"),
    [('{"format_version": 99}', "format version 99"), ("{", "is corrupt"), (None, "no config.json")],
)
def test_invalid_or_missing_config_file_is_rejected(config, message, run_copy):
    (run_copy / "config.json").write_text(config) if config else (run_copy / "config.json").unlink()
    with pytest.raises(Refusal, match=message):
        runs.train_run(run_copy)


def test_locked_directory_is_rejected_with_the_owner_pid(run_copy):
    with (
        RunDirectory(run_copy).acquire_lock(),
        pytest.raises(Refusal, match=f"in use by process {psutil.Process().pid}"),
    ):
        runs.train_run(run_copy, steps=300)


def test_one_of_two_concurrent_runs_proceeds_and_can_be_evaluated_while_training(tmp_path):
    processes = [
        runs.start_process("-m experiments.run", *runs.make_flags(tmp_path, "--steps", "1M", "--eval-modes"))
        for _ in range(2)
    ]
    try:
        while not (tmp_path / "policy.npz").exists() or all(process.poll() is None for process in processes):
            assert any(process.poll() is None for process in processes)
            time.sleep(0.1)
        rejected, running = sorted(processes, key=lambda process: process.returncode is None)
        assert rejected.returncode == 2 and f"in use by process {running.pid}" in rejected.communicate()[1]
        assert evaluate(tmp_path, ["train"], 1)[0]["step"] >= 100
        running.terminate()
        running.communicate(timeout=120)
        assert running.returncode == 143
    finally:
        for process in processes:
            process.kill()


def test_run_without_checkpoints_keeps_its_results(run_copy):
    shutil.rmtree(run_copy / "checkpoints")
    before = runs.snapshot_directory(run_copy)
    assert runs.train_run(run_copy).step == 200
    with pytest.raises(Refusal, match="no checkpoint to resume from"):
        runs.train_run(run_copy, steps=300)
    assert runs.snapshot_directory(run_copy) == before


def test_resume_keeps_stored_settings_when_the_preset_changes(run_copy, monkeypatch):
    monkeypatch.setitem(
        PRESETS, "debug", PRESETS["debug"] | {"layers": 50, "hidden": 8, "color_gain": 3.0, "steps": 900}
    )
    assert runs.train_run(run_copy).step == 200
    assert runs.train_run(run_copy, steps=210, eval_modes=()).step == 210
    record = json.loads((run_copy / "config.json").read_text())
    assert (record["hidden"], record["color_gain"]) == (32, 1)


def test_resume_keeps_stored_modes_when_benchmark_clips_are_installed(run_copy, monkeypatch):
    monkeypatch.setattr("simgrl_jax.data.clips.has_benchmark_clips", lambda name: True)
    assert [row["mode"] for row in runs.train_run(run_copy).evaluations] == ["train", "video_procedural"]


@pytest.mark.parametrize("name", ["metrics.jsonl", "evaluations.jsonl"])
def test_corrupt_log_line_is_reported_with_its_number(name, run_copy):
    (run_copy / name).write_text('{"step": 1}\n{"st\n')
    before = runs.snapshot_directory(run_copy)
    with pytest.raises(Refusal, match=f"Line 2 of .*{name}"):
        runs.train_run(run_copy, steps=300)
    assert runs.snapshot_directory(run_copy) == before


def test_run_directory_name_may_contain_special_characters(finished_run_directory, tmp_path, capfd):
    run_dir = tmp_path / "[lr=1e-3] {a,b} 5%d é?*"
    runs.train_run(run_dir, steps=100, eval_modes=())
    runs.train_run(run_dir, eval_modes=["train"])
    output, errors = capfd.readouterr()
    assert "Resuming from step 100." in output and f"{run_dir}/recordings" in output and not errors
    assert (run_dir / "recordings" / "train.mp4").stat().st_size > 0
    assert runs.read_learned_state(run_dir.rename(tmp_path / "plain")) == runs.read_learned_state(
        finished_run_directory
    )
