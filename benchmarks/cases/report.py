"""Times the report on synthetic runs whose logs have the length of the `full` preset's."""

import dataclasses
import functools
import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.cases import Cases
from benchmarks.timing import time_once
from simgrl_jax.config.resolution import resolve_settings
from simgrl_jax.config.tasks import BENCHMARK_TASKS
from simgrl_jax.config.user_config import Config
from simgrl_jax.file_io import write_json, write_rows
from simgrl_jax.runs.directory import RunDirectory
from simgrl_jax.runs.migrations import FORMAT_VERSION

ALGORITHMS = ("simgrl", "svea", "simgrl_f", "simgrl_s", "sgqn")


def _write_synthetic_run(directory: Path, config: Config, generator: np.random.Generator) -> None:
    settings, run = resolve_settings(config, "full"), RunDirectory(directory)
    metadata = {
        "format_version": FORMAT_VERSION,
        "overlay_source": "procedural",
        "data_hashes": {"overlay": "procedural"},
    }
    write_json(run.config, dataclasses.asdict(settings) | metadata)
    max_return = generator.uniform(400, 900)

    def make_curve(interval: int) -> list[tuple[dict[str, float], float]]:
        steps = range(interval, settings.steps + 1, interval)
        return [
            ({"step": step, "elapsed_seconds": step / 500}, max_return * step / (step + 1e5) + generator.normal(0, 9))
            for step in steps
        ]

    write_rows(run.metrics, [row | {"return": value} for row, value in make_curve(settings.log_every)])
    tid = {"rho": "auto", "episodes": 16}
    write_rows(
        run.evaluations,
        [
            row
            | {"mode": mode, "episodes": 30, "mean": value, "returns": [value] * 30}
            | {"tid": [tid | {"tid_score": value / 1000, "tid_variance": generator.uniform(0, 99)}]}
            for mode in settings.eval_modes
            for row, value in make_curve(settings.eval_every)
        ],
    )


def generate_cases(temporary_directory: Path) -> Cases:
    generator = np.random.default_rng(0)
    for task_count, algorithm_count, seed_count in ((1, 2, 3), (6, 5, 10)):
        directory = temporary_directory / f"report-{task_count}"
        for task, algorithm, seed in itertools.product(
            BENCHMARK_TASKS[:task_count], ALGORITHMS[:algorithm_count], range(seed_count)
        ):
            config = Config(task=task, algorithm=algorithm, seed=seed, eval_modes=("train", "video_hard"))
            _write_synthetic_run(directory / f"{task}-{algorithm}-{seed}", config, generator)
        command = [sys.executable, "-m", "experiments.report", directory, "--out", f"{directory}-out"]
        run_report = functools.partial(subprocess.run, command, check=True, capture_output=True)
        yield "experiments.report", f"{task_count * algorithm_count * seed_count} runs", time_once(run_report)
