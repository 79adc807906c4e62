"""Finds run directories, and reads the measurements of each run."""

import dataclasses
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from simgrl_jax.analysis.provenance import get_earlier_budget_records, is_foreign_result
from simgrl_jax.envs.rendering.chroma_key import get_composite_size
from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import Row, expand_path, read_rows
from simgrl_jax.runs.directory import RunDirectory
from simgrl_jax.runs.policy_file import compute_policy_hash, open_policy_file

TID_METRICS = ("tid_score", "tid_variance")
_ROBOT_TEST_MODES = ("test1", "test2", "test3")


class Measure(NamedTuple):
    """A metric and the conditions of its measurement. Only values of equal measures are averaged."""

    metric: str  # return, success_rate, or one of `TID_METRICS`
    mode: str
    clips_hash: str = ""
    has_low_resolution_key: bool = False  # whether the chroma key was applied below the benchmark's frame size
    uses_plain_gradients: bool = False  # for TID: whether the encoder has no guided backpropagation

    @property
    def is_video(self) -> bool:
        return self.mode.startswith("video_")


EXPLORATION_RETURN = Measure("return", "training episodes")


class Point(NamedTuple):
    step: int
    value: float
    episode_count: int
    seconds: float | None  # None if it was measured after the run


@dataclasses.dataclass(frozen=True, eq=False)
class LoadedRun:
    name: str
    record: Row  # `config.json`; empty if that cannot be read
    step: int = 0  # the highest step in any of its files
    curves: dict[Measure, list[Point]] = dataclasses.field(default_factory=dict)  # as logged during training
    final: dict[Measure, Point] = dataclasses.field(default_factory=dict)  # empty until it has finished
    error: str = ""  # why its files cannot be read
    unfinished_reason: str = ""
    foreign_files: tuple[str, ...] = ()  # results in its directory that belong to another policy or environment
    earlier_budgets: tuple["LoadedRun", ...] = ()  # this run as it had finished before each extension of `steps`
    is_earlier_budget: bool = False

    @property
    def is_finished(self) -> bool:
        return not (self.error or self.unfinished_reason)


def collect_measures(runs: Iterable[LoadedRun]) -> set[Measure]:
    return {measure for run in runs for measure in (*run.final, *run.curves)}


def find_runs(directories: Iterable[str | os.PathLike[str]], rho: float | str = "auto") -> list[LoadedRun]:
    """Every run in or below `directories`, once each, named by its path relative to their common parent."""
    paths: list[Path] = []
    visited: set[Path] = set()
    for directory in map(expand_path, directories):
        if not directory.is_dir():
            raise Refusal(f"{directory} is not a directory. Give run directories, or directories that contain them.")
        paths += _find_run_paths(Path(os.path.abspath(directory)), visited)  # noqa: PTH100 (a symlink keeps its name)
    if not paths:
        raise Refusal("There is no run directory in or below the given directories. A run has a config.json.")
    root = os.path.commonpath([path.parent for path in paths])
    return [_read_run(path, path.relative_to(root).as_posix(), rho) for path in sorted(paths)]


def _find_run_paths(directory: Path, visited: set[Path]) -> Iterator[Path]:
    if (resolved := directory.resolve()) in visited:
        return
    visited.add(resolved)
    run = RunDirectory(directory)
    try:
        # Other programs have a config.json too.
        is_run = run.evaluations.exists() or (run.config.is_file() and b"format_version" in run.config.read_bytes())
        children = sorted(child for child in directory.iterdir() if child.is_dir() and not child.name.startswith("."))
    except PermissionError:  # It may be a run, so it is listed as one that cannot be read.
        is_run, children = True, []
    if is_run:
        yield directory
    for child in children:
        if not (is_run and child == run.checkpoints):
            yield from _find_run_paths(child, visited)


def _read_run(path: Path, name: str, rho: float | str) -> LoadedRun:
    """Reads one run, with its TID at `rho`. A corrupt file only sets `error`, so other runs are still reported."""
    directory, record = RunDirectory(path), {}
    try:
        record = directory.read_record() or {}
        metrics, evaluations = read_rows(directory.metrics), read_rows(directory.evaluations)
        results = {
            file.relative_to(path).as_posix(): _read_result(file)
            for subdirectory in ("scores", "saliency")
            for file in sorted(path.glob(f"{subdirectory}/[!.]*.json"))
        }
        policy_hashes = {row["step"]: row["policy_hash"] for row in evaluations if "policy_hash" in row}
        policy_step = None
        if directory.policy.exists():
            with open_policy_file(directory.policy) as (policy_record, arrays):
                policy_step = policy_record["step"]
                if results:  # Hashing reads the entire file.
                    policy_hashes[policy_step] = compute_policy_hash(policy_record, arrays)
        foreign_files = tuple(file for file, row in results.items() if is_foreign_result(row, record, policy_hashes))
        logs = _Logs(metrics, evaluations, [row for file, row in results.items() if file not in foreign_files])
        # Imported weights have no log, and count as finished.
        step = record["steps"] if "imported" in record else max([policy_step or 0, *logs.get_steps()])
        if policy_step is None and not directory.checkpoints.exists():  # a copy of only the logs
            policy_step = step
        run = _summarize_run(LoadedRun(name, record, step, foreign_files=foreign_files), logs, policy_step, rho)
        return dataclasses.replace(run, earlier_budgets=tuple(_find_earlier_budgets(run, logs, rho)))
    except (Refusal, OSError) as error:
        return LoadedRun(name, record, error=str(error).replace(str(path), name).split(". ")[0].rstrip("."))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        return LoadedRun(name, record, error=f"A result has a missing or invalid value ({error!r})")


class _Logs(NamedTuple):
    metrics: list[Row]
    evaluations: list[Row]
    results: list[Row]  # of `scores/` and `saliency/`

    def get_steps(self) -> list[int]:
        return [row["step"] for rows in self for row in rows]


def _summarize_run(run: LoadedRun, logs: _Logs, policy_step: int | None, rho: float | str) -> LoadedRun:
    """Adds `curves`, and either `final` or `unfinished_reason`. `policy_step` is None if no policy was saved."""
    budget, frame_size = run.record["steps"], run.record["frame_size"]
    curves: dict[Measure, list[Point]] = defaultdict(list)
    for measure, point in _extract_points(logs.evaluations, rho, frame_size):
        curves[measure].append(point)
    for row in logs.metrics:
        if "return" in row:
            curves[EXPLORATION_RETURN].append(Point(row["step"], float(row["return"]), 0, row["elapsed_seconds"]))
    last_points = [
        pair
        for pair in _extract_points(logs.evaluations + logs.results, rho, frame_size)
        if pair[1].step == policy_step
    ]
    # Of several evaluations of one policy, the longest includes the episodes of all others.
    final = dict(sorted(last_points, key=lambda pair: pair[1].episode_count))
    scored_modes = {measure.mode for measure in final if measure.metric == "return"}
    missing_modes = [mode for mode in run.record["eval_modes"] if mode not in scored_modes]

    if run.step < budget:
        reason = f"Failed, stopped or still running, at step {run.step:,} of {budget:,}"
    elif policy_step is None or policy_step < budget:
        policy_state = "is missing" if policy_step is None else f"is from step {policy_step:,}"
        reason = f"It reached step {run.step:,}, but policy.npz {policy_state}; its training command completes it"
    elif scored_modes and missing_modes:
        reason = f"Its final policy has no score in {', '.join(missing_modes)}; its training command completes it"
    else:
        return dataclasses.replace(run, curves=dict(curves), final=final | _average_robot_tests(final))
    return dataclasses.replace(run, curves=dict(curves), unfinished_reason=reason)


def _find_earlier_budgets(run: LoadedRun, logs: _Logs, rho: float | str) -> Iterator[LoadedRun]:
    """The run as it was at each budget from which it was extended, if it has all its scores at that step."""
    for record in get_earlier_budget_records(run.record):
        # A run ends at the first multiple of `num_envs` that reaches its budget.
        step_limit = record["steps"] + record["num_envs"]
        truncated = _Logs(*([row for row in rows if row["step"] < step_limit] for rows in logs))
        step = max(truncated.get_steps(), default=0)
        earlier = _summarize_run(LoadedRun(run.name, record, step, is_earlier_budget=True), truncated, step, rho)
        if earlier.final:
            yield earlier


def _read_result(file: Path) -> Row:
    try:
        return json.loads(file.read_bytes())
    except ValueError:
        raise Refusal(f"{file} is not JSON") from None


def _extract_points(rows: list[Row], rho: float | str, frame_size: int) -> Iterator[tuple[Measure, Point]]:
    for row in rows:
        values = [("return", row["mean"], row)] if "mean" in row else []
        values += [("success_rate", row["success_rate"], row)] if row.get("success_rate") is not None else []
        # TID is nested in an evaluation's row, or is a row by itself.
        for tid in row.get("tid", [row]):
            if tid.get("rho") == rho:
                values += [(metric, tid[metric], tid) for metric in TID_METRICS if tid[metric] is not None]
        for metric, value, source in values:
            if not math.isfinite(value):
                raise Refusal(f"Its {metric} on {row['mode']} at step {row['step']:,} is {value}")
            point = Point(row["step"], value, source["episodes"], row.get("elapsed_seconds"))
            measure = Measure(metric, row["mode"], row.get("clips_hash") or "")
            # A row without `composite_size` was composited at its run's frame size.
            is_low_resolution = "composite_size" not in row and frame_size < get_composite_size(frame_size)
            # A TID row without `attribution` used guided backpropagation.
            measure = measure._replace(uses_plain_gradients=source.get("attribution", "guided") != "guided")
            yield measure._replace(has_low_resolution_key=measure.is_video and is_low_resolution), point


def _average_robot_tests(final: dict[Measure, Point]) -> dict[Measure, Point]:
    """The mean over a robot's three test modes, as the paper's table reports it."""
    points = [final[measure] for mode in _ROBOT_TEST_MODES if (measure := Measure("return", mode)) in final]
    if len(points) < len(_ROBOT_TEST_MODES):
        return {}
    mean = sum(point.value for point in points) / len(points)
    return {Measure("return", "test_average"): points[0]._replace(value=mean)}
