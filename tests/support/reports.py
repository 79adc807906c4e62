"""Synthetic run directories with known scores, and readers of a report's output."""

import dataclasses
import html.parser

from simgrl_jax.config.resolution import resolve_settings
from simgrl_jax.config.user_config import Config
from simgrl_jax.file_io import append_rows, write_json

SPECIAL_NAMES = ["<b>bold", "a_b 100% {x} $y$ #&^~\\", "=1+1", "[x] *y* | `z` -- é 漢"]


def make_run(
    path,
    score,
    *,
    last_step=None,
    overlay_source="procedural",
    clips_hash="c" * 64,
    modes=("video_hard",),
    attribution=None,
    **overrides,
):
    """Its return rises linearly to `score`, and its TID score to `score / 1000`. `overlay_source` is name[@hash]."""
    settings = resolve_settings(Config(**{"task": "finger_spin", "steps": 1000, "eval_modes": ()} | overrides), "full")
    source, _, digest = overlay_source.partition("@")
    metadata = {"format_version": 1, "overlay_source": source, "data_hashes": {"overlay": digest or source}}
    metadata |= {"algorithm_name": settings.algorithm_name}
    write_json(path / "config.json", dataclasses.asdict(settings) | metadata)
    steps = range(500, (last_step or settings.steps) + 1, 500)
    metrics = [{"step": step, "elapsed_seconds": step / 10} for step in steps]
    append_rows(path / "metrics.jsonl", metrics)
    for mode in modes:
        for row in metrics:
            mean = score * row["step"] / settings.steps
            tid = {"rho": "auto", "tid_score": mean / 1000, "tid_variance": 5.0, "episodes": 16}
            tid |= {"attribution": attribution} if attribution else {}
            row = row | {"mode": mode, "episodes": 30, "mean": mean, "clips_hash": None}
            row |= {"clips_hash": clips_hash, "composite_size": 84} if "video" in mode else {}
            append_rows(path / "evaluations.jsonl", [row | {"tid": [tid]} if row["step"] == 1000 else row])
    return path


def make_runs_with_special_names(directory):
    """Each has one of `SPECIAL_NAMES` as its directory, in its overlay source and as the value of an option."""
    for seed, name in enumerate(SPECIAL_NAMES):
        overrides = {"extension": "ideas:cutout", "options": {"label": name}}
        make_run(directory / name, -20, overlay_source=f"folder_{name}", seed=seed, **overrides)


def select_returns(result, *columns):
    """`columns` of the rows of `results.csv` whose metric is the return."""
    return [tuple(row[column] for column in columns) for row in result["results"] if row["metric"] == "return"]


class HtmlPage(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)
