"""Complete runs on real dm_control frames."""

import contextlib
import io
import json
import os
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
import runs
from PIL import Image

from simgrl_jax import load_policy
from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.config.resolution import resolve_settings
from simgrl_jax.config.settings import FIELDS, Settings
from simgrl_jax.distributed import devices, resources
from simgrl_jax.distributed.hosts import SINGLE_HOST
from simgrl_jax.distributed.resources import get_free_device_bytes
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.envs.rendering.renderer import find_renderer
from simgrl_jax.errors import Refusal, Stop
from simgrl_jax.evaluation.policy import Policy
from simgrl_jax.file_io import read_rows
from simgrl_jax.replay import buffer
from simgrl_jax.runs.migrations import FORMAT_VERSION
from simgrl_jax.training import resource_estimates
from simgrl_jax.training.overlay_bank import OverlayBank, find_overlay_source
from simgrl_jax.training.randomness import get_training_seeds
from simgrl_jax.training.run_spec import resolve_run_spec
from simgrl_jax.training.trainer import Trainer, count_due_updates


def test_command_trains_from_any_directory_and_prints_only_json_to_stdout(finished_run_directory, tmp_path):
    status, output, errors = runs.run_command(
        "experiments.run", "--task", "Cartpole-Swingup", "--preset", "debug", "--device", "cpu", "--json", cwd=tmp_path
    )
    assert status == 0, errors
    result = json.loads(output)
    assert result["run_dir"] == "runs/cartpole_swingup-simgrl-debug-procedural-seed0"
    assert [row["mode"] for row in result["evaluations"]] == ["train", "video_procedural"]
    assert all(
        text in errors for text in ("preset debug", "not the paper's", "batch_size=8", "Compiling", "steps/s", " left")
    )
    assert "\x1b" not in errors

    # Both runs have the default seed, so only the elapsed times differ.
    run_dir = tmp_path / result["run_dir"]
    assert runs.read_learned_state(run_dir) == runs.read_learned_state(finished_run_directory)
    assert all(
        runs.read_log(run_dir, name) == runs.read_log(finished_run_directory, name)
        for name in ("metrics", "evaluations")
    )


def test_run_directory_records_settings_data_and_both_step_counts(finished_run_directory):
    record = json.loads((finished_run_directory / "config.json").read_text())
    assert set(FIELDS) <= set(record)
    assert [record[key] for key in ("format_version", "device_count", "overlay_image_count")] == [FORMAT_VERSION, 1, 16]
    assert record["overrides"] == {"task": runs.TASK, "preset": "debug", "device": "cpu"}
    assert record["versions"]["jax"] == jax.__version__
    rows = read_rows(finished_run_directory / "metrics.jsonl")
    assert [(row["step"], row["simulator_steps"], row["updates"]) for row in rows] == [
        (n, 25 * n, n - 18) for n in (50, 100, 150, 200)
    ]
    assert all(row["elapsed_seconds"] > 0 and np.isfinite(row["critic_loss"]) for row in rows)
    assert sorted(path.name for path in (finished_run_directory / "recordings").iterdir()) == [
        "train.mp4",
        "video_procedural.mp4",
    ]


@pytest.mark.parametrize(
    "overrides", [{"eval_modes": ()}, {"eval_every": 70, "eval_at_start": True, "record": "gif", "workers": 1}], ids=str
)
def test_evaluation_leaves_training_bit_identical(overrides, finished_run_directory, tmp_path):
    runs.train_run(tmp_path, **overrides)
    assert runs.read_learned_state(tmp_path) == runs.read_learned_state(finished_run_directory)
    assert runs.read_log(tmp_path, "metrics") == runs.read_log(finished_run_directory, "metrics")


def test_seed_changes_the_run_and_environment_seeds_are_unique(finished_run_directory, tmp_path):
    runs.train_run(tmp_path, seed=1, eval_modes=())
    actual, baseline = runs.read_learned_state(tmp_path), runs.read_learned_state(finished_run_directory)
    assert all(actual[name] != baseline[name] for name in ("frames", "replay.action", "trunk.kernel0"))
    seeds = [seed for run_seed in range(3) for seed in get_training_seeds(run_seed, 50)]
    assert len({np.random.RandomState(seed).random() for seed in seeds}) == 150


def test_unaligned_intervals_trigger_and_final_step_is_saved_and_evaluated(tmp_path):
    result = runs.train_run(tmp_path, steps=101, eval_every=33, save_every=45, log_every=35, eval_modes=["train"])
    assert [row["step"] for row in runs.read_log(tmp_path, "evaluations")] == [34, 66, 100, 102]
    assert [row["step"] for row in runs.read_log(tmp_path, "metrics")] == [36, 70, 102]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["102", "90", "frames"]
    assert result.step == load_policy(tmp_path).record["step"] == 102


def test_video_write_failure_keeps_the_scores(tmp_path, capsys):
    (tmp_path / "recordings").touch()
    (tmp_path / ".partial-0123.npz").touch()
    result = runs.train_run(tmp_path, steps=2)
    assert [row["mode"] for row in result.evaluations] == ["train", "video_procedural"]
    assert capsys.readouterr().out.count("Warning: Cannot write") == 2
    assert not list(tmp_path.glob(".partial-*"))


def test_non_utf8_path_is_escaped_on_strict_stdout(finished_run_directory, tmp_path):
    run_dir = shutil.copytree(finished_run_directory, tmp_path / os.fsdecode(b"run-\xff"))
    with contextlib.redirect_stdout(io.TextIOWrapper(output := io.BytesIO(), "utf-8", write_through=True)):
        runs.train_run(run_dir)
        assert rb"run-\udcff has already finished" in output.getvalue()


def test_final_score_is_not_logged_when_saving_the_policy_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(Policy, "save", mock.Mock(side_effect=OSError("No space left on device")))
    with pytest.raises(Stop, match="No space left"):
        runs.train_run(tmp_path, steps=2)
    assert runs.read_log(tmp_path, "evaluations") == []


def test_default_schedule_runs_warmup_updates_then_one_update_per_step():
    assert [count_due_updates(Settings(), step) for step in (999, 1000, 1001, 5000)] == [0, 1000, 1001, 5000]
    assert count_due_updates(Settings(num_envs=16, updates_per_step=0.25), 1016) == 1004


def test_rad_trains_with_one_environment_on_a_non_benchmark_task(tmp_path, capsys):
    result = runs.train_run(
        tmp_path,
        task="pendulum_swingup",
        algorithm="rad",
        num_envs=1,
        steps=30,
        eval_modes=["color_hard"],
    )
    assert "untuned" in capsys.readouterr().out
    assert runs.read_log(tmp_path, "metrics")[-1]["updates"] == 13
    assert result.evaluations[0]["overlay_source"] == "no_overlay"
    assert load_policy(tmp_path)(np.zeros((3, 28, 28, 3), np.uint8)).shape == (1,)


@pytest.mark.skipif(len(jax.devices()) < 4, reason="needs four devices")
def test_run_sharded_over_four_devices_matches_single_device_run(finished_run_directory, tmp_path):
    runs.train_run(tmp_path, devices=4, steps=50, replay_capacity=1000, eval_modes=["train"])
    assert json.loads((tmp_path / "config.json").read_text())["device_count"] == 4
    assert runs.read_log(tmp_path, "metrics")[0] == pytest.approx(
        runs.read_log(finished_run_directory, "metrics")[0], rel=0.02
    )


@pytest.fixture
def photographs(tmp_path):
    directory = tmp_path / "my [photos]"
    directory.mkdir()
    for red in range(40):
        Image.new("RGB", (40, 30), (red, 0, 0)).save(directory / f"{red}.png")
    (directory / "broken.jpg").write_text("not an image")
    return directory


def test_overlay_directory_is_recorded_and_its_contents_are_verified_on_resume(photographs, tmp_path, capsys):
    result = runs.train_run(tmp_path / "run", overlay=photographs, steps=40, eval_modes=["train"])
    assert "Skipped 1 unusable images, first: broken.jpg" in capsys.readouterr().out
    assert result.evaluations[0]["overlay_source"] == "folder_my [photos]"
    assert json.loads((tmp_path / "run" / "config.json").read_text())["overlay_image_count"] == 40
    moved = shutil.move(photographs, tmp_path / "moved")
    assert runs.train_run(tmp_path / "run", overlay=moved, steps=50, eval_modes=()).step == 50
    (moved / "0.png").unlink()
    for overlay in (moved, "procedural"):
        with pytest.raises(Refusal, match=r"overlay: was .*, now "):
            runs.train_run(tmp_path / "run", overlay=overlay, steps=60, eval_modes=())


def test_resume_keeps_the_overlay_data_set_name_and_scan_mode(photographs, tmp_path, monkeypatch):
    monkeypatch.setenv("SIMGRL_DATA_DIR", str(tmp_path))
    shutil.move(photographs, tmp_path / "places365_val" / "val_256")
    config = runs.make_config(tmp_path, overlay="Places365-val")
    spec = resolve_run_spec(config, SINGLE_HOST)
    assert spec.record["overlay_source"] == "places365_val"
    assert "places365_val has 36,500 images, but" in spec.overlay_source.collect_warnings(16)[-1]
    (tmp_path / "config.json").write_text(json.dumps(spec.record))
    monkeypatch.setattr("simgrl_jax.data.scanning.MAX_THOROUGH_FILES", 0)
    assert resolve_run_spec(config, SINGLE_HOST).overlay_source == spec.overlay_source


@pytest.mark.parametrize("uses_photographs", [False, True])
def test_overlay_bank_depends_only_on_the_update_count(uses_photographs, photographs):
    settings = resolve_settings(
        runs.make_config(None, overlay=photographs if uses_photographs else "procedural"), "debug"
    )
    sharding = jax.NamedSharding(devices.make_mesh(jax.devices()), jax.P())
    source = find_overlay_source(settings, make_algorithm(settings))
    running, resumed = (OverlayBank(source, settings, sharding) for _ in range(2))
    banks = [np.array(running.get_images(updates)) for updates in (0, 99, 100)]
    assert banks[0].shape == (16, 30, 30, 3)
    assert np.array_equal(banks[0], banks[1]) and not np.array_equal(banks[1], banks[2])
    np.testing.assert_array_equal(resumed.get_images(150), banks[2])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"overlay": "places365"}, "To get Places365"),
        ({"eval_modes": ["video_easy"]}, r"Missing: video0\.mp4"),
        ({"task": "quadruped_escape", "eval_modes": ["video_procedural"]}, "cannot apply to quadruped_escape"),
        ({"device": "tpu"}, r"no device of kind tpu"),
        ({"devices": 8}, r"devices is 8, but JAX finds \d x cpu"),
        ({"replay_capacity": 10**9}, r"needs [\d,]+ bytes .* [\d,]+ bytes free\. Pass --replay-capacity \d+"),
    ],
)
def test_missing_requirement_is_rejected_before_any_file_is_written(overrides, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        runs.train_run(tmp_path / "run", **overrides)
    assert not list(tmp_path.iterdir())


def test_suggested_replay_capacity_fits_in_device_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(resource_estimates, "get_free_device_bytes", lambda device, count: 3_000_000)
    with pytest.raises(Refusal, match="3,000,000 bytes free") as error:
        runs.train_run(tmp_path, replay_capacity=5000, eval_modes=())
    suggested_capacity = int(str(error.value).split()[-3])
    assert suggested_capacity > 1000
    assert runs.train_run(tmp_path, replay_capacity=suggested_capacity, steps=2, eval_modes=()).step == 2


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine where JAX has only the CPU")
def test_nvidia_gpu_that_jax_cannot_use_is_an_error(monkeypatch):
    monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: True)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    with pytest.raises(Refusal, match=r"NVIDIA GPU.*\[cuda\]"):
        devices.find_devices()
    assert devices.find_devices("cpu")[0].platform == "cpu"


def test_divergence_stops_the_run_names_the_metric_and_is_not_saved(tmp_path):
    with pytest.raises(Stop, match=r"step 2\d: critic_loss is NaN or infinite"):
        runs.train_run(
            tmp_path,
            critic_learning_rate=1e9,
            initial_temperature=1e9,
            temperature_learning_rate=1e9,
            save_every=2,
            eval_modes=(),
        )
    assert all(
        np.isfinite(np.frombuffer(value, np.float32)).all()
        for name, value in runs.read_learned_state(tmp_path).items()
        if name.startswith(("learning.agent", "trunk"))
    )


@pytest.fixture
def trainer():
    """A trainer that has finished its warm-up."""
    settings = resolve_settings(runs.make_config(None), "debug")
    algorithm, mesh = make_algorithm(settings), devices.make_mesh(jax.devices("cpu"))
    with EnvPool(find_renderer(), 1) as pool:
        trainer = Trainer(settings, algorithm, mesh, pool, find_overlay_source(settings, algorithm))
        while trainer.counters.step < 30:
            trainer.run_vector_step()
        yield trainer


def test_nan_action_is_not_sent_to_the_simulator(trainer):
    agent, before = trainer.state.agent, trainer.pool.snapshot()
    trainer.state = trainer.state._replace(agent=agent._replace(actor=jax.tree.map(lambda x: x * np.nan, agent.actor)))
    with pytest.raises(Stop, match="NaN or infinite"):
        trainer.run_vector_step()
    assert trainer.pool.snapshot() == before


def test_no_compilation_after_warmup(trainer, caplog):
    trainer.pop_metrics()
    trainer.run_vector_step()
    with jax.log_compiles():
        for _ in range(60):  # past an episode's end and a change of overlay bank
            trainer.run_vector_step()
            trainer.pop_metrics()
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
    assert "Compiling" in caplog.text


def copy_aligned(array):
    """A copy on a 64-byte boundary, which JAX on a CPU would alias rather than copy."""
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def test_replay_insertion_copies_the_pool_arrays(trainer, monkeypatch):
    receive, results = trainer.pool.receive, []

    def receive_aligned():
        result = receive()
        results.append((result, result._make(map(copy_aligned, result))))
        return results[-1][1]

    monkeypatch.setattr(trainer.pool, "receive", receive_aligned)
    trainer.run_updates(trainer.counters.updates + 400)  # Delays the insertion, which is queued after these.
    trainer.counters.updates -= 400
    monkeypatch.setattr(trainer.compiled, "select_actions", lambda *_: np.zeros((2, 1), np.float32))
    trainer.run_vector_step()
    expected, reused = results[0]
    reused.frame[...] = 7
    np.testing.assert_array_equal(buffer.get_observations(trainer.replay)[:, -1], expected.frame)


def test_tensorboard_events_match_the_logs_after_resume(finished_run_directory, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run_dir = shutil.copytree(finished_run_directory, tmp_path / "run")
    runs.train_run(run_dir, steps=250, tensorboard=True)
    scalars = events.EventAccumulator(str(run_dir / "tensorboard")).Reload()
    logged = [(row["step"], pytest.approx(row["critic_loss"])) for row in runs.read_log(run_dir, "metrics")]
    assert [(event.step, event.value) for event in scalars.Scalars("training/critic_loss")] == logged
    assert [event.step for event in scalars.Scalars("evaluation/train")] == [200, 250]


def test_doctor_reports_missing_data_and_renders_each_mode(tmp_path):
    status, output, errors = runs.run_command("experiments.doctor", "--json", cwd=tmp_path)
    diagnosis = json.loads(output)
    missing = {"video_easy", "video_hard", "davis", "places365"}
    assert (status, diagnosis["problems"], set(diagnosis["missing"])) == (0, {}, missing), errors
    image = np.asarray(Image.open(tmp_path / diagnosis["picture"]))
    panels = [image[20:180, 172 * column + 4 : 172 * column + 168] for column in range(4)]
    assert all(panel.std() > 10 for panel in panels) and len({panel.tobytes() for panel in panels}) == 4


def test_doctor_exits_1_when_the_default_run_cannot_start(tmp_path, monkeypatch):
    (tmp_path / "video_hard").mkdir()
    for index in range(100):
        (tmp_path / "video_hard" / f"video{index}.mp4").write_text("not a clip")
    monkeypatch.setenv("SIMGRL_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("MUJOCO_GL", "nonsense")
    status, output, _ = runs.run_command("experiments.doctor", "--json", cwd=tmp_path)
    assert (status, set(json.loads(output)["problems"])) == (1, {"video_hard", "renderer"})


def test_free_memory_respects_the_cgroup_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert get_free_device_bytes(jax.devices("cpu")[0]) > 10**6
    (tmp_path / "memory.max").write_text("1000000\n")
    assert get_free_device_bytes(jax.devices("cpu")[0]) < 10**6
