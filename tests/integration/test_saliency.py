"""TID of real runs, and the figures of their attribution."""

import json
import shutil

import cv2
import jax
import numpy as np
import pytest
import runs
from PIL import Image

from simgrl_jax import load_policy, report, saliency
from simgrl_jax.analysis import saliency_figures, tid_evaluation
from simgrl_jax.analysis.run_loader import TID_METRICS
from simgrl_jax.envs.modes import resolve_mode
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.envs.rendering.renderer import find_renderer
from simgrl_jax.errors import Refusal
from simgrl_jax.evaluation import observation_sampling


def test_sampled_states_are_equal_across_modes_and_masks_cover_the_object(finished_run_directory):
    policy = load_policy(finished_run_directory)
    with EnvPool(find_renderer(), 2) as pool:
        train, video = (
            observation_sampling.sample_common_observations(pool, policy.make_scene(resolve_mode(mode)), 3, episodes)
            for mode, episodes in [("train", 3), ("video_procedural", 1)]
        )
    assert train.frames.shape == (18, 3, 24, 24, 3)
    assert np.array_equal(video.objects, train.objects[:6]) and not np.array_equal(video.objects, train.objects[6:12])
    red_minus_blue = (
        np.int32(train.frames[..., 0]) - train.frames[..., 2]
    )  # The body is brown, and the background blue.
    assert red_minus_blue[train.objects].mean() > 0 > red_minus_blue[~train.objects].mean()


def test_tid_logged_in_training_equals_saliency_of_policy_file_and_checkpoint(
    finished_run_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(tid_evaluation, "DEFAULT_TID_EPISODES", 1)
    run = shutil.copytree(finished_run_directory, tmp_path / "run")
    runs.train_run(run, steps=202, eval_tid=True, eval_modes=["train"], record="none")
    logged = runs.read_log(run, "evaluations")[-1]["tid"]
    assert [row["rho"] for row in logged] == ["auto", 0.9, 0.95] and 0 < logged[0]["tid_score"] < 1

    policy_path = shutil.move(run / "policy.npz", tmp_path / "standalone.npz")
    with np.load(policy_path) as policy:
        np.savez(run / "policy.npz", **{name: policy[name] for name in policy if not name.startswith("critic.")})
    rows = saliency([policy_path, run], ["train"], episodes=1)
    assert [{key: row[key] for key in logged[0]} for row in rows] == 2 * logged

    for file in (run / "checkpoints" / "202" / "arrays").rglob("d/*"):
        file.write_bytes(b"")
    with pytest.raises(Refusal, match="corrupt"):
        saliency(run)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(Refusal, match="needs the critic"):
        saliency(run)


def test_command_plots_several_runs_and_report_reads_its_results(finished_run_directory, tmp_path):
    first, second = (shutil.copytree(finished_run_directory, tmp_path / name) for name in ("$a^$", "b"))
    flags = "--modes", "Video-Procedural", "--episodes", 1, "--record", "--picture-step", 1000, "--json"
    status, stdout, stderr = runs.run_command("experiments.saliency", first, second, *flags)
    assert status == 0, stderr
    rows = json.loads(stdout)
    assert {row["attribution"] for row in rows} == {"guided"} and "plain gradients" not in stderr
    assert [row["run"] for row in rows] == 3 * [str(first)] + 3 * [str(second)]
    assert [json.loads(path.read_text()) for path in sorted(second.glob("saliency/*"))] == [*rows[4:], rows[3]]
    video = cv2.VideoCapture(str(first / "saliency" / "video_procedural-compared.mp4"))
    assert video.get(cv2.CAP_PROP_FRAME_COUNT) == 40
    with Image.open(first / "saliency" / "video_procedural-compared.png") as figure:
        assert figure.height == pytest.approx(2 * video.get(cv2.CAP_PROP_FRAME_HEIGHT), abs=4)
    (second / "metrics.jsonl").unlink()  # so that the report has no slow plots
    reported = report(second, tmp_path / "report", rho="0.9")["results"]
    assert [row["mean"] for row in reported if row["metric"] in TID_METRICS] == [rows[4][name] for name in TID_METRICS]


def test_figures_of_another_policy_are_not_overwritten(finished_run_directory, tmp_path):
    other = load_policy(finished_run_directory)
    other.params["actor"] = jax.tree.map(np.negative, other.params["actor"])
    other.save(tmp_path / "other.npz")

    def get_written_names(path):
        paths = []
        saliency(path, ["train"], ["auto"], 1, pictures=tmp_path / "out", picture_step=1, on_write=paths.append)
        return [path.name for path in paths]

    assert get_written_names(finished_run_directory) == ["train.png", "train.pdf"]
    snapshot = runs.snapshot_directory(tmp_path / "out")
    assert len(get_written_names(tmp_path / "other.npz")) == 2
    new_snapshot = runs.snapshot_directory(tmp_path / "out")
    assert len(new_snapshot) == 4 and snapshot.items() <= new_snapshot.items()
    assert get_written_names(finished_run_directory) == ["train.png", "train.pdf"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"rhos": [95]}, "between 0 and 1"), ({"episodes": 0}, "episodes"), ({"modes": ["video_hard"]}, "100 clips")],
)
def test_invalid_arguments_are_rejected(arguments, message, finished_run_directory):
    with pytest.raises(Refusal, match=message):
        saliency(finished_run_directory, **arguments)


def train_without_updates(run_dir, function_name):
    overrides = {"steps": 4, "warmup_steps": 4, "eval_modes": [], "record": "none"}
    return runs.train_run(run_dir, extension=f"sweep_extensions:{function_name}", **overrides).run_dir


def test_plain_gradients_are_stated_in_rows_figure_and_report(finished_run_directory, tmp_path, monkeypatch):
    run, texts = train_without_updates(tmp_path / "run", "use_linear_encoder"), []
    render_figure = saliency_figures.render_figure

    def record_texts(figure, *arguments):
        texts.extend(text.get_text() for text in figure.texts)
        return render_figure(figure, *arguments)

    monkeypatch.setattr(saliency_figures, "render_figure", record_texts)
    paths = [run, shutil.copytree(finished_run_directory, tmp_path / "guided")]
    options = {"pictures": tmp_path / "figures", "picture_step": 1, "save_results": True, "trust_code": True}
    rows = saliency(paths, ["train"], ["auto"], 1, **options)
    assert [row["attribution"] for row in rows] == ["gradient", "guided"]
    assert [text for text in texts if "Attribution" in text] == ["Attribution (plain gradients)", "Attribution"]
    assert {row["mode"] for row in report(run, tmp_path / "report")["results"]} == {"train (plain gradients)"}


def test_policy_with_preprocessor_is_rejected_before_any_result_is_written(finished_run_directory, tmp_path):
    paths = [
        shutil.copytree(finished_run_directory, tmp_path / "first"),
        train_without_updates(tmp_path / "second", "invert_frames"),
    ]
    with pytest.raises(Refusal, match="second has a preprocessor, whose uint8 output is not differentiable"):
        saliency(paths, ["train"], episodes=1, save_results=True, trust_code=True)
    assert not list(tmp_path.glob("*/saliency"))
