"""Evaluating and calling a trained policy."""

import json
import os
import pickle
import shutil

import cv2
import jax
import numpy as np
import pytest
import runs
from PIL import Image

from simgrl_jax import evaluate, load_policy
from simgrl_jax.analysis.run_loader import Measure, find_runs
from simgrl_jax.envs.modes import resolve_mode
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.envs.rendering.renderer import find_renderer
from simgrl_jax.errors import Refusal
from simgrl_jax.evaluation import scores


def test_scores_are_independent_of_mode_order_and_worker_count(finished_run_directory):
    modes = ["train", "color_hard", "video_procedural"]
    rows = evaluate(finished_run_directory, modes, 3, workers=1)
    assert evaluate(finished_run_directory, modes[::-1], 3, workers=3) == rows[::-1]
    assert len({value for row in rows for value in row["returns"]}) == 9
    assert (rows[2]["clips"], rows[2]["clips_seen"], rows[2]["episode_clips"][0]) == (100, 3, "procedural1")
    assert (rows[0]["mean"], rows[0]["std"]) == (np.mean(rows[0]["returns"]), np.std(rows[0]["returns"]))


def test_batched_episodes_match_sequential_episodes_with_the_benchmark_seed(finished_run_directory, monkeypatch):
    policy, returns = load_policy(finished_run_directory), []
    with EnvPool(find_renderer(), 1) as pool:
        pool.load(policy.make_scene(resolve_mode("color_easy")), [42])
        frame = pool.reset()[0]
        for _ in range(3):
            stack, episode_return = [frame] * 3, 0.0
            for _ in range(40):
                pool.send(policy(np.stack(stack))[None])
                result = pool.receive()
                stack, frame = [*stack[1:], result.frame[0]], result.first_frame[0]
                episode_return += result.reward[0]
            returns.append(episode_return)
    monkeypatch.setattr(scores, "EPISODE_BATCH_SIZE", 2)
    assert evaluate(finished_run_directory, ["color_easy"], 3)[0]["returns"] == pytest.approx(returns, rel=1e-3)


def test_command_evaluates_a_policy_file_on_custom_clips_and_writes_videos(finished_run_directory, tmp_path):
    shutil.copy(finished_run_directory / "policy.npz", tmp_path / "my policy.npz")
    (tmp_path / "clips").mkdir()
    for index in range(2):
        writer = cv2.VideoWriter(
            str(tmp_path / "clips" / f"{index}.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 25, (32, 32)
        )
        writer.write(np.full((32, 32, 3), (0, 0, 200), np.uint8))  # red, in OpenCV's order
        writer.release()
    flags = "--modes", "train", "video-hard", "--episodes", 1, "--videos", "clips", "--record", "--json"
    status, output, errors = runs.run_command("experiments.evaluate", "my policy.npz", *flags, cwd=tmp_path)
    assert status == 0, errors
    train_row, video_row = json.loads(output)
    assert train_row["returns"] == runs.read_log(finished_run_directory, "evaluations")[0]["returns"]
    assert [video_row[key] for key in ("mode", "episodes", "clips", "preset")] == ["video_hard_custom", 1, 2, "debug"]
    score_directory = tmp_path / "my policy-scores"
    assert [json.loads(path.read_text()) for path in sorted(score_directory.glob("*.json"))] == [train_row, video_row]
    assert (video_row["composite_size"], "composite_size" in train_row) == (84, False)
    (video_path,) = score_directory.glob(f"video_hard_custom-{video_row['clips_hash'][:8]}-step200-*.mp4")
    video = cv2.VideoCapture(str(video_path))
    assert video.get(cv2.CAP_PROP_FRAME_COUNT) == 41
    np.testing.assert_allclose(video.read()[1][2, 2], (0, 0, 200), atol=12)


def test_gif_contains_every_frame_of_the_episode(finished_run_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (row,) = evaluate(finished_run_directory, ["video_procedural"], 1, films="~/videos", film_format="gif")
    with Image.open(tmp_path / "videos" / f"video_procedural-step200-{row['policy_hash'][:12]}.gif") as video:
        assert (video.n_frames, video.width >= 256) == (41, True)


def test_concurrent_commands_keep_both_policies_results_in_one_directory(finished_run_directory, tmp_path):
    other = load_policy(finished_run_directory)
    other.params["actor"] = jax.tree.map(np.negative, other.params["actor"])
    other.save(tmp_path / "other.npz")
    run_dir = shutil.copytree(finished_run_directory, tmp_path / os.fsdecode(b"caf\xe9 06:00"))
    flags = "--modes", "train", "--record", "--out", run_dir / "scores", "--episodes"
    processes = [
        runs.start_process("-m experiments.evaluate", path, *flags, episodes)
        for path, episodes in [(run_dir, 2), (tmp_path / "other.npz", 3)]
    ]
    for process in processes:
        output, errors = process.communicate(timeout=300)
        assert process.returncode == 0 and r"caf\udce9 06:00" in output, errors
    assert sorted(path.suffix for path in (run_dir / "scores").iterdir()) == [".json", ".json", ".mp4", ".mp4"]
    own_row, foreign_row = (json.loads(path.read_text()) for path in sorted(run_dir.glob("scores/*.json")))
    assert (
        own_row["policy_hash"]
        == runs.read_log(finished_run_directory, "evaluations")[0]["policy_hash"]
        != foreign_row["policy_hash"]
    )
    (run,) = find_runs([run_dir])
    assert run.final[Measure("return", "train")].value == own_row["mean"] != foreign_row["mean"]
    assert len(run.foreign_files) == 1


def test_command_prints_every_score_when_the_output_directory_is_unwritable(finished_run_directory, tmp_path):
    (tmp_path / "file").touch()
    flags = "--episodes", 1, "--record", "--json", "--out", tmp_path / "file" / "scores"
    status, output, errors = runs.run_command("experiments.evaluate", finished_run_directory, *flags)
    assert [row["mean"] for row in json.loads(output)] == [
        row["mean"] for row in runs.read_log(finished_run_directory, "evaluations")
    ]
    assert status == 1 and errors.count(".mp4: Not a directory") == 2 and "return is in" not in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"modes": ["train", "video_hard"]}, "100 clips"),
        ({"episodes": 0}, "episodes"),
        ({"modes": ["train"], "videos": "."}, "no mode shows a video"),
    ],
)
def test_invalid_evaluation_arguments_are_rejected(arguments, message, finished_run_directory):
    with pytest.raises(Refusal, match=message):
        evaluate(finished_run_directory, **arguments)


def test_policy_accepts_single_and_batched_observations_and_rejects_other_arrays(finished_run_directory):
    policy = load_policy(finished_run_directory)
    frames = np.random.default_rng(0).integers(0, 256, (2, 5, 3, 24, 24, 3), np.uint8)
    actions = policy(frames)
    assert actions.shape == (2, 5, 1) and abs(actions).max() <= 1 and actions.std() > 0
    np.testing.assert_allclose(policy(frames[1, 2]), actions[1, 2], atol=1e-3)
    for invalid in (frames[0, 0] / 255, frames[0, 0].transpose(0, 3, 1, 2), frames[0, 0, 0]):
        with pytest.raises(ValueError, match=r"uint8 of shape \(3, 24, 24, 3\)"):
            policy(invalid)


class UnpickleMarker:
    """Creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_invalid_policy_files_are_rejected_without_unpickling(finished_run_directory, tmp_path):
    marker = UnpickleMarker(tmp_path / "unpickled")
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(marker))
    np.savez(tmp_path / "objects.npz", record=np.array([marker]))
    np.savez(tmp_path / "other.npz", weights=np.zeros(3))
    (tmp_path / "truncated.npz").write_bytes((finished_run_directory / "policy.npz").read_bytes()[:-50])
    (tmp_path / "empty.npz").touch()
    for path in list(tmp_path.iterdir()):
        with pytest.raises(Refusal, match="corrupt, or is not a policy"):
            load_policy(path)
    with pytest.raises(Refusal, match="does not exist"):
        load_policy(tmp_path)
    assert not marker.path.exists()
