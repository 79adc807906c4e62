"""A comparison's tables, as `Table` values for documents and as rows of numbers for CSV."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from simgrl_jax.analysis.document import Cell, Table, format_count
from simgrl_jax.analysis.labels import format_algorithm_name, sort_algorithms
from simgrl_jax.analysis.published import PublishedScore, read_published_scores
from simgrl_jax.analysis.run_groups import ComparisonGroup, RunEntry, SeedGroup
from simgrl_jax.analysis.run_loader import TID_METRICS, Measure
from simgrl_jax.analysis.statistics import (
    BOOTSTRAP_SAMPLE_COUNT,
    Estimate,
    compute_sample_std,
    estimate_interquartile_mean,
)
from simgrl_jax.config.settings import Settings
from simgrl_jax.config.tasks import BENCHMARK_TASKS, TASKS
from simgrl_jax.file_io import Row

PublishedColumns = Literal["matching", "all", "none"]
METRIC_LABELS = {
    "return": "Return",
    "success_rate": "Success rate",
    "tid_score": "TID score",
    "tid_variance": "TID variance",
}
_MISSING_VALUE = "\N{EN DASH}"


class _ScoreSummary(NamedTuple):
    """One method's final scores in one task and mode."""

    scores: list[float]
    started_seed_count: int
    episode_counts: list[int]

    @property
    def mean(self) -> float | None:
        return float(np.mean(self.scores)) if self.scores else None


class _ScoreRow(NamedTuple):
    measure: Measure
    task: str
    summaries: list[_ScoreSummary]  # one for each method


def _summarize_scores(method: SeedGroup, task: str, measure: Measure) -> _ScoreSummary:
    runs = method.runs_by_task.get(task, [])
    episode_counts = [run.final[measure].episode_count for run in runs if measure in run.final]
    return _ScoreSummary(method.get_scores(task, measure), len(runs), episode_counts)


def _collect_score_rows(comparison: ComparisonGroup, metric: str) -> Iterator[_ScoreRow]:
    """A row for each mode and task that has a score."""
    for measure in comparison.list_measures(metric):
        for task in comparison.tasks:
            summaries = [_summarize_scores(method, task, measure) for method in comparison.methods]
            if any(summary.scores for summary in summaries):
                yield _ScoreRow(measure, task, summaries)


def _find_published_scores(
    comparison: ComparisonGroup, row: _ScoreRow, columns: PublishedColumns
) -> dict[str, PublishedScore]:
    """By algorithm."""
    algorithm_names = {method.algorithm_name for method in comparison.methods}
    return {
        algorithm: score
        for (mode, task, algorithm), score in read_published_scores().items()
        if (row.measure.metric, row.measure.mode, row.task) == ("return", mode, task)
        and columns != "none"
        and (columns != "matching" or algorithm in algorithm_names)
    }


def _is_comparable_to_published(comparison: ComparisonGroup, task: str) -> bool:
    """Whether `task` ran in the paper's scene. The robot scene is a reconstruction, so its tasks never do."""
    record = next(run.record for run in comparison.runs if run.record["task"] == task)
    scene = record["frame_size"], record["action_repeat"]
    return task in BENCHMARK_TASKS and scene == (Settings.frame_size, TASKS[task].action_repeat)


def _is_suite_task(task: str) -> bool:
    """Whether `task` is in the DeepMind Control Suite, whose returns are between 0 and 1000."""
    return task in TASKS and TASKS[task].family == "suite"


def _format_seed_count(scored_count: int, started_count: int) -> str:
    return f"({scored_count})" if scored_count == started_count else f"({scored_count} of {started_count})"


def _make_score_cells(row: _ScoreRow) -> list[Cell]:
    metric, return_decimals = row.measure.metric, 0 if _is_suite_task(row.task) else 1
    decimals = {"return": return_decimals, "success_rate": 2, "tid_score": 3, "tid_variance": 1}[metric]
    means = [summary.mean for summary in row.summaries if summary.mean is not None]
    best_mean = (min if metric == "tid_variance" else max)(means) if len(means) > 1 else None
    cells = []
    for summary in row.summaries:
        started_count, std = summary.started_seed_count, compute_sample_std(summary.scores)
        text = _MISSING_VALUE if summary.mean is None else f"{summary.mean:z.{decimals}f}"
        text += "" if std is None else f" ± {std:.{decimals}f}"
        annotation = _format_seed_count(len(summary.scores), started_count) if started_count else ""
        cells.append(Cell(text, annotation, best_mean is not None and summary.mean == best_mean))
    return cells


def _make_published_columns(rows: Sequence[dict[str, PublishedScore]]) -> tuple[list[Cell], list[list[Cell]], str]:
    """The header, the cells of each row, and the caption's sentence that cites their sources."""
    algorithms = sort_algorithms(algorithm for row in rows for algorithm in row)
    header = [Cell(format_algorithm_name(algorithm), "(published)") for algorithm in algorithms]
    cells = [
        [Cell(f"{row[name].mean} ± {row[name].std}" if name in row else _MISSING_VALUE) for name in algorithms]
        for row in rows
    ]
    sources = "; ".join(sorted({score.source for row in rows for score in row.values()}))
    citation = f" Published scores were not measured here. They are the authors', at their settings, from {sources}."
    return header, cells, citation if sources else ""


def _format_score_caption(rows: Sequence[_ScoreRow], metric: str, rho: float | str) -> str:
    counts = [count for row in rows for summary in row.summaries for count in summary.episode_counts]
    episodes = (f"{min(counts)} to " if min(counts) < max(counts) else "") + format_count(max(counts), "episode")
    caption = (
        f"At the last step{f', with rho {rho}' if metric in TID_METRICS else ''}: mean ± standard deviation over "
        "seeds, and in parentheses the seeds that have a score, of those started. Each seed's score is its mean over "
        f"{episodes}."
    )
    if any(row.measure.uses_plain_gradients for row in rows):
        caption += (
            " Rows marked (plain gradients) are from encoders without guided backpropagation, and are not comparable "
            "with the other rows or with the paper's TID."
        )
    return caption


def make_score_tables(
    comparison: ComparisonGroup, metric: str, published: PublishedColumns, rho: float | str
) -> list[Table]:
    """The table of `metric`, if any run has it, followed by a table of any published scores that are not comparable."""
    rows = list(_collect_score_rows(comparison, metric))
    if not rows:
        return []
    name_header = [Cell("Mode"), Cell("Task")]
    row_cells, comparable_scores, incomparable_names, incomparable_scores = [], [], [], []
    for row in rows:
        name_cells = [Cell(comparison.format_mode(row.measure)), Cell(row.task)]
        scores = _find_published_scores(comparison, row, published)
        is_comparable = _is_comparable_to_published(comparison, row.task)
        row_cells.append(name_cells + _make_score_cells(row))
        comparable_scores.append(scores if is_comparable else {})
        if scores and not is_comparable:
            incomparable_names.append(name_cells)
            incomparable_scores.append(scores)

    header, cells, citation = _make_published_columns(comparable_scores)
    tables = [
        Table(
            METRIC_LABELS[metric],
            [*name_header, *(Cell(method.label) for method in comparison.methods), *header],
            [left + right for left, right in zip(row_cells, cells, strict=True)],
            f"{_format_score_caption(rows, metric, rho)} {comparison.description}{citation}",
        )
    ]
    if incomparable_scores:
        header, cells, citation = _make_published_columns(incomparable_scores)
        cells = [left + right for left, right in zip(incomparable_names, cells, strict=True)]
        caption = "These are from another frame size, action repeat or scene, so the scores above are not comparable."
        tables.append(Table("Published return", name_header + header, cells, caption + citation))
    return tables


def make_score_rows(comparison: ComparisonGroup, published: PublishedColumns) -> list[Row]:
    """The unrounded cells of all score tables. A published score without a comparable cell has its own row."""
    csv_rows = []
    for row in (row for metric in METRIC_LABELS for row in _collect_score_rows(comparison, metric)):
        scores = _find_published_scores(comparison, row, published)
        comparable_scores = scores if _is_comparable_to_published(comparison, row.task) else {}
        cells = [
            (method.algorithm_name, method.label, summary, comparable_scores.get(method.algorithm_name))
            for method, summary in zip(comparison.methods, row.summaries, strict=True)
            if summary.started_seed_count
        ]
        cells += [
            (algorithm, f"{format_algorithm_name(algorithm)} (published)", _ScoreSummary([], 0, []), scores[algorithm])
            for algorithm in sort_algorithms(scores.keys() - {algorithm for algorithm, *_, score in cells if score})
        ]
        csv_rows += [
            _make_row_key(comparison, row)
            | {
                "algorithm": algorithm,
                "method": label,
                "mean": summary.mean,
                "std": compute_sample_std(summary.scores),
                "seeds": len(summary.scores) if summary.started_seed_count else None,
                "seeds_started": summary.started_seed_count or None,
                "least_episodes": min(summary.episode_counts, default=None),
                "published_mean": float(score.mean) if score else None,
                "published_std": float(score.std) if score else None,
                "protocol": comparison.description if summary.started_seed_count else None,
            }
            for algorithm, label, summary, score in cells
        ]
    return csv_rows


def make_seed_rows(comparison: ComparisonGroup) -> list[Row]:
    """The score of each seed that a mean of the score tables includes."""
    return [
        _make_row_key(comparison, row)
        | {"method": method.label, "seed": run.record["seed"]}
        | {"score": point.value, "episodes": point.episode_count, "run": run.name}
        for metric in METRIC_LABELS
        for row in _collect_score_rows(comparison, metric)
        for method in comparison.methods
        for run in method.runs_by_task.get(row.task, ())
        if (point := run.final.get(row.measure))
    ]


def _make_row_key(comparison: ComparisonGroup, row: _ScoreRow) -> Row:
    mode = comparison.format_mode(row.measure)
    return {"study": comparison.name, "metric": row.measure.metric, "mode": mode, "task": row.task}


class Aggregate(NamedTuple):
    """The interquartile means of one mode."""

    measure: Measure
    tasks: list[str]
    estimates: dict[SeedGroup, Estimate]  # of the methods that have a score in every task


def compute_aggregates(comparison: ComparisonGroup) -> list[Aggregate]:
    """Includes only the suite's tasks, because only their returns share a scale."""
    suite_tasks, methods = list(filter(_is_suite_task, comparison.tasks)), comparison.methods
    aggregates = []
    for measure in comparison.list_measures("return"):
        if tasks := [task for task in suite_tasks if any(method.get_scores(task, measure) for method in methods)]:
            scores = {method: [method.get_scores(task, measure) for task in tasks] for method in methods}
            estimates = {method: estimate_interquartile_mean(each) for method, each in scores.items() if all(each)}
            aggregates.append(Aggregate(measure, tasks, estimates))
    return aggregates


def _count_runs(method: SeedGroup, aggregate: Aggregate) -> tuple[int, int]:
    """The numbers of scored and of started runs."""
    summaries = [_summarize_scores(method, task, aggregate.measure) for task in aggregate.tasks]
    return sum(len(summary.scores) for summary in summaries), sum(summary.started_seed_count for summary in summaries)


def make_aggregate_table(comparison: ComparisonGroup, aggregates: Sequence[Aggregate]) -> Table:
    def make_cell(method: SeedGroup, aggregate: Aggregate) -> Cell:
        if method not in aggregate.estimates:
            return Cell(_MISSING_VALUE)
        value, interval = aggregate.estimates[method]
        text = f"{value:.0f}" + (" [{:.0f}, {:.0f}]".format(*interval) if interval else "")
        return Cell(text, _format_seed_count(*_count_runs(method, aggregate)))

    return Table(
        "Interquartile mean across tasks",
        [Cell("Mode"), Cell("Tasks"), *(Cell(method.label) for method in comparison.methods)],
        [
            [Cell(comparison.format_mode(aggregate.measure)), Cell(str(len(aggregate.tasks)))]
            + [make_cell(method, aggregate) for method in comparison.methods]
            for aggregate in aggregates
        ],
        f"Of the final returns of all seeds and tasks, with the 95% interval of {BOOTSTRAP_SAMPLE_COUNT:,} bootstrap "
        "samples, stratified by task, and the number of runs. A method that lacks a task has no value, and one with a "
        f"single seed in a task has no interval. {comparison.description}",
        text_column_count=1,
    )


def make_aggregate_rows(comparison: ComparisonGroup, aggregates: Sequence[Aggregate]) -> list[Row]:
    return [
        {"study": comparison.name, "mode": comparison.format_mode(aggregate.measure)}
        | {"method": method.label, "iqm": value}
        | dict(zip(("low", "high"), interval or (None, None), strict=True))
        | dict(zip(("runs", "runs_started"), _count_runs(method, aggregate), strict=True))
        | {"tasks": " ".join(aggregate.tasks)}
        for aggregate in aggregates
        for method, (value, interval) in aggregate.estimates.items()
    ]


def make_run_rows(entries: Sequence[RunEntry]) -> list[Row]:
    return [
        {"run": entry.run.name, "status": entry.status, "study": entry.comparison_name, "method": entry.method_label}
        | {name: entry.run.record.get(name) for name in ("task", "seed")}
        | {"step": None if entry.run.error else entry.run.step, "note": entry.note}
        for entry in entries
    ]


def make_run_table(entries: Sequence[RunEntry]) -> Table:
    def make_cells(entry: RunEntry) -> list[Cell]:
        record, description = entry.run.record, ""
        if entry.comparison_name:
            description = f"{entry.method_label} on {record['task']}, seed {record['seed']}, in {entry.comparison_name}"
        status = Cell(entry.status, is_bold=entry.status != "finished")
        return [Cell(entry.run.name), Cell(description), status, Cell(entry.note)]

    header = list(map(Cell, ("Run", "Description", "Status", "Note")))
    return Table("Runs", header, list(map(make_cells, entries)), text_column_count=4, wraps_text=True)
