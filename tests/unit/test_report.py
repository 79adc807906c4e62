"""A report's tables and plots, on synthetic runs whose expected results are known."""

import csv
import io
import json
import statistics

import numpy as np
import pytest
import runs
import scipy.stats
from reports import SPECIAL_NAMES, HtmlPage, make_run, make_runs_with_special_names, select_returns

from simgrl_jax.analysis import plots
from simgrl_jax.analysis import report as report_module
from simgrl_jax.analysis.run_groups import group_runs
from simgrl_jax.analysis.run_loader import find_runs
from simgrl_jax.analysis.statistics import estimate_interquartile_mean
from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import read_rows, write_json, write_rows


def update_record(run_dir, **values):
    write_json(run_dir / "config.json", json.loads((run_dir / "config.json").read_text()) | values)


def write_policy(run_dir, step):
    record = json.loads((run_dir / "config.json").read_text()) | {"step": step, "action_size": 2}
    np.savez(run_dir / "policy.npz", record=json.dumps(record))


@pytest.fixture
def run_report(tmp_path, monkeypatch):
    """Reports on `tmp_path`, without plots, which take most of the time."""
    monkeypatch.setattr(report_module, "plot_comparison", lambda *arguments: [])
    return lambda **options: report_module.report(tmp_path, tmp_path / "out", **options)


def test_excluded_runs_are_listed_and_a_low_score_is_included(tmp_path, run_report):
    for seed, score in enumerate([800, 700, 3]):
        make_run(tmp_path / "sweep" / "deep" / f"seed{seed}", score, seed=seed, workers=seed)
    make_run(tmp_path / "sweep" / "partial_duplicate", 900, seed=2, last_step=500)
    make_run(tmp_path / "with_same_seed", 999, seed=2)  # The name that sorts first is used.
    make_run(tmp_path / "stopped", 999, seed=3, last_step=500)
    make_run(tmp_path / "unscored", 999, seed=4, modes=())
    make_run(tmp_path / "diverged", float("nan"), seed=5)
    (make_run(tmp_path / "corrupt_log", 999, seed=6) / "metrics.jsonl").write_text("{\n")
    (make_run(tmp_path / "unreadable", 999, seed=7) / "config.json").write_text("{")
    (tmp_path / "config.json").write_text('{"of": "another program"}')
    (tmp_path / "sweep" / "loop").symlink_to(tmp_path)
    result = run_report()
    assert {row["run"]: row["status"] for row in result["runs"]} == {
        **{f"sweep/deep/seed{seed}": "finished" for seed in range(3)},
        **dict.fromkeys(["sweep/partial_duplicate", "with_same_seed"], "duplicate"),
        **dict.fromkeys(["diverged", "corrupt_log", "unreadable"], "damaged"),
        "stopped": "unfinished",
        "unscored": "unscored",
    }
    assert select_returns(result, "mean", "std", "seeds", "seeds_started") == [
        (501, pytest.approx(statistics.stdev([800, 700, 3])), 3, 7)
    ]
    assert "| 501 ± 434 (3 of 7) |" in result["summary"] and "Line 1 of corrupt_log/metrics.jsonl" in result["summary"]
    assert "| 0.501 ± 0.434 (3 of 7) |" in result["summary"]
    seeds = csv.DictReader(io.StringIO((tmp_path / "out" / "seeds.csv").read_text()))
    assert [(row["seed"], row["score"], row["run"]) for row in seeds if row["metric"] == "return"] == [
        (str(seed), score, f"sweep/deep/seed{seed}") for seed, score in enumerate(["800.0", "700.0", "3.0"])
    ]


@pytest.mark.parametrize(
    ("overrides", "expected_label"),
    [
        ({"steps": 2000}, "full-2k"),
        ({"action_repeat": 4}, "full-1k-repeat4"),
        ({"frame_size": 64}, "full-1k-64px"),
        ({"preset": "paper"}, "paper-1k"),
        ({"critic_learning_rate": 3e-4}, "SimGRL (critic_learning_rate=0.0003)"),
        ({"overlay_source": "procedural@beefbeef00"}, "SimGRL (procedural beefbeef)"),
        ({"clips_hash": "d" * 64}, "video_hard dddddddd"),
    ],
)
def test_runs_with_different_settings_are_not_averaged(overrides, expected_label, tmp_path, run_report):
    make_run(tmp_path / "a", 100)
    make_run(tmp_path / "b", 300, seed=1, **overrides)
    result = run_report(published="none")
    rows = {mean: rest for mean, *rest in select_returns(result, "mean", "seeds", "std", "study", "method", "mode")}
    assert rows.keys() == {100, 300} and rows[100][:2] == rows[300][:2] == [1, None]
    assert expected_label in rows[300] and expected_label not in rows[100]
    assert sorted(row["iqm"] for row in result["iqm"]) == [100, 300]
    assert all("Not averaged" in row["note"] for row in result["runs"]) or "clips_hash" in overrides


def test_single_seed_has_no_std_and_missing_score_is_not_zero(tmp_path, run_report):
    make_run(tmp_path / "a", 640)
    make_run(tmp_path / "b", 500, task="walker_walk")
    make_run(tmp_path / "c", 200, algorithm="drq", overlay_source="no_overlay")
    result = run_report(published="none")
    assert "| video_hard | walker_walk | \N{EN DASH} | 500 (1) |" in result["summary"]
    assert "| video_hard | finger_spin | 200 (1) | **640** (1) |" in result["summary"]
    assert [(row["method"], row["iqm"], row["low"]) for row in result["iqm"]] == [("SimGRL", 570, None)]


def test_final_policy_evaluation_with_most_episodes_is_used(tmp_path, run_report):
    run = make_run(tmp_path / "a", 640)
    row = {"mode": "video_hard", "clips_hash": "c" * 64}
    for step, episodes, mean in [(1000, 100, 555), (1000, 2, 999), (500, 200, 1)]:
        write_json(run / "scores" / f"{mean}.json", row | {"step": step, "episodes": episodes, "mean": mean})
    (run / "scores" / ".partial-1.json").write_text("{")
    assert select_returns(run_report(), "mean", "least_episodes") == [(555, 100)]


@pytest.mark.parametrize(
    "identity",
    [
        {"seed": 1},
        {"algorithm": "svea"},
        {"task": "walker_walk"},
        {"policy_hash": "f" * 64},
        {"changed_environment_hash": "f" * 64},
    ],
    ids=str,
)
def test_score_of_another_policy_is_ignored_and_listed(identity, tmp_path, run_report):
    write_policy(make_run(tmp_path / "a", 640), 1000)
    row = {"mode": "video_hard", "clips_hash": "c" * 64, "step": 1000, "episodes": 100, "mean": 1, "seed": 0}
    write_json(tmp_path / "a" / "scores" / "foreign.json", row | identity)
    result = run_report(published="none")
    assert select_returns(result, "mean") == [(640,)]
    assert "another policy or environment: scores/foreign.json" in result["runs"][0]["note"]


def test_run_is_finished_only_with_final_policy_and_every_mode(tmp_path, run_report):
    write_policy(make_run(tmp_path / "complete", 640, eval_modes=["video_hard"]), 1000)
    write_policy(make_run(tmp_path / "stale", 1, seed=1), 500)
    (make_run(tmp_path / "unsaved", 1, seed=2) / "checkpoints").mkdir()
    write_policy(make_run(tmp_path / "partial", 1, seed=3, eval_modes=["video_hard", "color_hard"]), 1000)
    result = run_report()
    notes = {row["run"]: row["note"] for row in result["runs"] if row["status"] == "unfinished"}
    assert "policy.npz is from step 500" in notes["stale"] and "policy.npz is missing" in notes["unsaved"]
    assert "no score in color_hard" in notes["partial"]
    assert select_returns(result, "mean", "seeds", "seeds_started") == [(640, 1, 4)]


@pytest.mark.parametrize(("last_step", "longer_scores"), [(2000, [("full-2k", "SimGRL", 600, 1)]), (1500, [])])
def test_extended_run_remains_in_the_table_of_its_earlier_budget(last_step, longer_scores, tmp_path, run_report):
    make_run(tmp_path / "a", 100)
    extended = make_run(tmp_path / "b", 600, seed=1, steps=2000, last_step=last_step)
    changed = {"steps": [1000, 2000], "replay_capacity": [1000, 2000]}
    update_record(extended, changes=[{"step": 1000, "changed": changed}])
    result = run_report(published="none")
    assert select_returns(result, "study", "method", "mean", "seeds") == [("full-1k", "SimGRL", 200, 2), *longer_scores]
    notes = {row["run"]: row["note"] for row in result["runs"]}
    assert len(result["runs"]) == 2 and "at step 1,000 are included in full-1k" in notes["b"]
    assert not any("Not averaged" in note for note in notes.values())


@pytest.mark.parametrize(("algorithm", "expected"), [("drq", [(200, 2)]), ("svea", [(300, 1), (100, 1)])])
def test_stored_setting_separates_seeds_only_if_the_algorithm_reads_it(algorithm, expected, tmp_path, run_report):
    update_record(make_run(tmp_path / "a", 100, algorithm=algorithm), clean_weight=0.9)
    make_run(tmp_path / "b", 300, algorithm=algorithm, seed=1)
    result = run_report(published="none")
    assert select_returns(result, "mean", "seeds") == expected
    assert ["clean_weight" in row["note"] for row in result["runs"]] == [len(expected) > 1] * 2


@pytest.mark.parametrize("key", ["extension_hash", "environment_hash"])
def test_runs_with_different_code_hashes_are_not_averaged(key, tmp_path, run_report):
    for seed, digest in enumerate(["a" * 64, "a" * 64, "b" * 64, None]):
        run_dir = make_run(tmp_path / str(seed), 100 * seed, seed=seed, extension="ideas:cutout")
        update_record(run_dir, **{key: digest} if digest else {})
    result = run_report(published="none")
    assert select_returns(result, "method", "mean") == [
        (f"SimGRL (extension=ideas:cutout, {key}={version})", mean)
        for version, mean in [("aaaaaaaa", 50), ("bbbbbbbb", 200), ("unknown", 300)]
    ]
    assert all(key in row["note"] for row in result["runs"])


def test_option_values_have_separate_columns_that_pool_their_seeds(tmp_path, run_report):
    cases = [
        ({"weight": 0.5}, 0),
        ({"weight": 0.5}, 1),
        ({"weight": 2.0}, 0),
        ({"a": "1", "b": "2"}, 0),
        ({"a": "1 b=2"}, 0),
    ]
    for index, (options, seed) in enumerate([*cases, ({}, 0)]):
        make_run(tmp_path / str(index), 100 * index, seed=seed, extension="ideas:cutout", options=options)
    result = run_report()
    assert select_returns(result, "method", "mean", "seeds") == [
        ("SimGRL (extension=ideas:cutout)", 500, 1),
        ('SimGRL (extension=ideas:cutout, options.a="1 b=2")', 400, 1),
        ('SimGRL (extension=ideas:cutout, options.a="1", options.b="2")', 300, 1),
        ("SimGRL (extension=ideas:cutout, options.weight=0.5)", 50, 2),
        ("SimGRL (extension=ideas:cutout, options.weight=2.0)", 200, 1),
    ]
    assert all(row["note"].endswith("differ in options") for row in result["runs"])


def test_different_environments_share_a_column(tmp_path, run_report):
    for name in "ab":
        update_record(make_run(tmp_path / name, 100, task=f"factory/{name}:make"), environment_hash=name * 64)
    assert select_returns(run_report(), "method") == [("SimGRL",), ("SimGRL",)]


@pytest.mark.parametrize(
    ("frame_size", "expected"),
    [(48, [("video_hard", 300), ("video_hard (chroma key below 84 px)", 100)]), (84, [("video_hard", 200)])],
)
def test_video_scores_composited_below_84_pixels_have_separate_rows(frame_size, expected, tmp_path, run_report):
    log_path = make_run(tmp_path / "old", 100, frame_size=frame_size) / "evaluations.jsonl"
    write_rows(log_path, [{key: row[key] for key in row.keys() - {"composite_size"}} for row in read_rows(log_path)])
    make_run(tmp_path / "new", 300, seed=1, frame_size=frame_size)
    result = run_report(published="none")
    assert select_returns(result, "mode", "mean") == expected
    assert ("erases thin objects" in result["summary"]) == (frame_size < 84)


def test_published_scores_are_labeled_and_share_a_table_only_with_the_same_scene(tmp_path, run_report):
    make_run(tmp_path / "a", 640)
    result = run_report()
    assert "| SimGRL | SimGRL (published) |" in result["summary"] and "| 640 (1) | 864 ± 12 |" in result["summary"]
    assert select_returns(result, "mean", "published_mean", "published_std") == [(640, 864, 12)]
    assert len(select_returns(run_report(published="all"), "method")) == 10

    make_run(tmp_path / "b", 100, frame_size=48)
    result = run_report()
    assert select_returns(result, "method", "mean", "published_mean")[:2] == [
        ("SimGRL", 100, None),
        ("SimGRL (published)", None, 864),
    ]
    assert (
        "| 100 (1) |\n" in result["summary"] and "are not comparable" in (tmp_path / "out" / "results.md").read_text()
    )


def test_interquartile_mean_and_interval_match_scipy():
    generator = np.random.default_rng(1)
    scores = [generator.normal(center, 60, seeds) for center, seeds in [(200, 5), (500, 7), (550, 4), (900, 6)]]

    def compute_iqm(*tasks, axis=-1):
        return scipy.stats.trim_mean(np.concatenate(tasks, axis=axis), 0.25, axis=axis)

    expected = scipy.stats.bootstrap(
        scores, compute_iqm, method="percentile", random_state=generator
    ).confidence_interval
    value, interval = estimate_interquartile_mean(scores)
    assert value == pytest.approx(compute_iqm(*scores))
    np.testing.assert_allclose(interval, expected, atol=0.03 * (expected.high - expected.low))


def test_user_strings_are_escaped_in_every_format(tmp_path, run_report):
    make_runs_with_special_names(tmp_path)
    run_report()
    output_directory = tmp_path / "out"
    page = HtmlPage(output_directory / "index.html")
    assert set(SPECIAL_NAMES) <= set(page.texts) and "b" not in dict(page.tags)
    names, means = (
        {row[key] for row in csv.DictReader(io.StringIO((output_directory / f"{file}.csv").read_text()))}
        for file, key in [("runs", "run"), ("iqm", "iqm")]
    )
    assert names == {name.replace("=", "'=") for name in SPECIAL_NAMES} and means == {"-20.0"}
    assert any('options.label="<b>bold"' in text for text in page.texts)
    assert "<b>" not in (output_directory / "results.md").read_text()
    latex = (output_directory / "results.tex").read_text()
    assert latex.isascii() and r"\textless{}b\textgreater{}bold" in latex and r"a\_b 100\% \{x\} \$y\$ \#\&" in latex


def test_report_replaces_only_files_of_an_earlier_report(tmp_path, run_report):
    run, output_directory = make_run(tmp_path / "a", 640), tmp_path / "out"
    run_report()
    (output_directory / "mine.csv").write_text("kept")
    (run / "evaluations.jsonl").write_text("")
    run_report()
    assert sorted(path.name for path in output_directory.glob("*.csv")) == ["mine.csv", "runs.csv"]
    with pytest.raises(Refusal, match="no run directory"):
        report_module.report(output_directory, output_directory)
    (output_directory / report_module.MANIFEST_NAME).unlink()
    snapshot = runs.snapshot_directory(output_directory)
    with pytest.raises(Refusal, match="not from an earlier report"):
        run_report()
    assert runs.snapshot_directory(output_directory) == snapshot


def get_first_panels(directory, monkeypatch):
    """The first axes of each plot of the runs in `directory`, by the plot's name."""
    monkeypatch.setattr(plots, "render_figure", lambda figure, name, _: (name.removeprefix("full-1k-"), figure.axes[0]))
    (comparison,), _ = group_runs(find_runs([directory]))
    return dict(plots.plot_comparison(comparison, [], "auto"))


def test_tid_from_plain_gradients_is_labeled_and_not_averaged_with_guided_tid(tmp_path, run_report, monkeypatch):
    for seed, attribution in enumerate([None, "guided", "gradient"]):
        make_run(
            tmp_path / str(seed), 100 * (seed + 1), seed=seed, attribution=attribution, modes=("train", "color_easy")
        )
    result = run_report()
    rows = [row for row in result["results"] if row["metric"] == "tid_score" and "color_easy" in row["mode"]]
    assert [(row["mode"], row["mean"]) for row in rows] == [
        ("color_easy", pytest.approx(0.15)),
        ("color_easy (plain gradients)", 0.3),
    ]
    assert "without guided backpropagation" in result["summary"]
    assert select_returns(result, "mode", "mean") == [("train", 200), ("color_easy", 200)]
    panels = get_first_panels(tmp_path, monkeypatch)
    for name, expected in [("tid-against-return", [0.3, 300]), ("tid-train-against", [0.3, 0.3])]:
        panel = panels[f"{name}-color_easy_plain_gradients_"]
        assert "plain gradients" in panel.get_title() and panel.lines[0].get_xydata().tolist() == [expected]


def test_plotted_means_exclude_unfinished_runs(tmp_path, monkeypatch):
    modes = "train", "video_hard", "distracting_0.1", "distracting_0.025"
    for seed, score in enumerate([600, 800]):
        make_run(tmp_path / f"simgrl{seed}", score, seed=seed, modes=modes)
    make_run(tmp_path / "half", 100, algorithm="simgrl_f", modes=modes)
    make_run(tmp_path / "stopped", 5000, seed=2, modes=modes)
    log_path = tmp_path / "stopped" / "evaluations.jsonl"
    log_path.write_text(log_path.read_text().replace('"step": 1000', '"step": 750'))
    (tmp_path / "stopped" / "metrics.jsonl").unlink()
    panels = get_first_panels(tmp_path, monkeypatch)

    def get_lines(name):
        return [line.get_xydata().tolist() for line in panels[name].lines]

    assert get_lines("return-video_hard-steps")[1:] == [[[500, 2500], [750, 5000]], [[500, 350], [1000, 700]]]
    assert get_lines("return-video_hard-time")[2] == [[50, 350], [100, 700]]
    assert get_lines("intensity-distracting")[1] == [[0, 700], [0.025, 700], [0.1, 700]]
    assert [bar.get_height() for bar in panels["ablation-video_hard"].patches] == [100, 700]
    assert get_lines("tid-against-return-video_hard") == [[[0.1, 100]], [[0.6, 600], [0.8, 800]]]
    assert get_lines("tid-train-against-video_hard")[1] == [[0.6, 0.6], [0.8, 0.8]]
