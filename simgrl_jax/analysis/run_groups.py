"""Groups the runs that may be averaged, and those that may be compared.

Runs form a `SeedGroup` if they agree in everything that affects learning. Seed groups form a `ComparisonGroup`, which
is one table, if they agree in preset, budget, frame size and action repeat.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from simgrl_jax.analysis.labels import describe_comparison, format_protocol_name, format_variant_labels, get_sort_key
from simgrl_jax.analysis.run_loader import LoadedRun, Measure, collect_measures
from simgrl_jax.analysis.variants import Protocol, Variant, classify_run, find_code_versions, find_differing_settings
from simgrl_jax.envs.rendering.chroma_key import BENCHMARK_FRAME_SIZE
from simgrl_jax.errors import Refusal

# The order of the paper's rows.
_TASK_ORDER = (
    "walker_walk",
    "walker_stand",
    "ball_in_cup_catch",
    "finger_spin",
    "cartpole_swingup",
    "cheetah_run",
    "robot_reach",
)
_MODE_ORDER = ("train", "color_easy", "color_hard", "video_easy", "video_hard", "video_procedural")


@dataclasses.dataclass(frozen=True, eq=False)
class SeedGroup:
    """One method: a column of a table."""

    algorithm_name: str  # with any replaced components, so that it matches no published score or ablation entry
    label: str
    runs_by_task: dict[str, list[LoadedRun]]  # one run for each seed, finished or not

    def get_scores(self, task: str, measure: Measure) -> list[float]:
        """The final value of each seed that has one."""
        return [run.final[measure].value for run in self.runs_by_task.get(task, ()) if measure in run.final]


@dataclasses.dataclass(frozen=True, eq=False)
class ComparisonGroup:
    name: str  # unique in a report, and valid in a file name
    description: str  # the conditions that must be quoted with its scores
    methods: list[SeedGroup]

    @functools.cached_property
    def runs(self) -> list[LoadedRun]:
        return [run for method in self.methods for runs in method.runs_by_task.values() for run in runs]

    @functools.cached_property
    def tasks(self) -> list[str]:
        return sorted({run.record["task"] for run in self.runs}, key=lambda task: get_sort_key(task, _TASK_ORDER))

    def list_measures(self, metric: str, *, final: bool = True) -> list[Measure]:
        """The measures of `metric` for which any run has a final value or, if `final` is false, a curve."""
        measures = {measure for run in self.runs for measure in (run.final if final else run.curves)}
        return sorted(
            (measure for measure in measures if measure.metric == metric),
            key=lambda measure: (get_sort_key(measure.mode, _MODE_ORDER), measure),
        )

    def format_mode(self, measure: Measure) -> str:
        """The mode's name, with what distinguishes `measure` from the other measures of its metric and mode."""
        has_several_clip_sets = len({each.clips_hash for each in self._measures if each.mode == measure.mode}) > 1
        label = f"{measure.mode} {measure.clips_hash[:8]}" if has_several_clip_sets else measure.mode
        if measure.has_low_resolution_key and any(
            each.is_video and not each.has_low_resolution_key for each in self._measures
        ):
            label += f" (chroma key below {BENCHMARK_FRAME_SIZE} px)"
        return f"{label} (plain gradients)" if measure.uses_plain_gradients else label

    @functools.cached_property
    def _measures(self) -> set[Measure]:
        return collect_measures(self.runs)


class RunEntry(NamedTuple):
    """A run's row in the table of runs."""

    run: LoadedRun
    status: str  # finished, unfinished, unscored, duplicate or damaged
    note: str
    comparison_name: str = ""
    method_label: str = ""


def group_runs(runs: Sequence[LoadedRun]) -> tuple[list[ComparisonGroup], list[RunEntry]]:
    """The comparison groups, and an entry for every run, including those that no mean includes."""
    classified: list[tuple[LoadedRun, Protocol, Variant]] = []
    entries = []
    for run in runs:
        try:
            classified += [(each, *classify_run(each.record)) for each in (run, *run.earlier_budgets)]
        except (Refusal, KeyError, TypeError, ValueError) as error:
            entries.append(RunEntry(run, "damaged", run.error or f"Its config.json is invalid: {error}"))

    groups: dict[Protocol, dict[Variant, list[LoadedRun]]] = defaultdict(lambda: defaultdict(list))
    all_code_versions = find_code_versions([run.record for run, *_ in classified])
    for (run, protocol, variant), code_versions in zip(classified, all_code_versions, strict=True):
        groups[protocol][variant._replace(code_versions=code_versions)].append(run)

    differing_settings = find_differing_settings([run for run, *_ in classified if not run.is_earlier_budget])
    comparisons = []
    earlier_budget_notes = defaultdict(list)  # by run name
    for protocol, runs_by_variant in sorted(groups.items()):
        name, methods = format_protocol_name(protocol, groups), []
        for variant, label in format_variant_labels(list(runs_by_variant)).items():
            variant_runs = runs_by_variant[variant]
            selected_runs = _deduplicate_seeds(variant_runs)
            runs_by_task = defaultdict(list)
            for (task, _), run in sorted(selected_runs.items()):
                runs_by_task[task].append(run)
            methods.append(SeedGroup(variant_runs[0].record["algorithm_name"], label, dict(runs_by_task)))
            for run in variant_runs:
                status, notes = _get_status(run, selected_runs[run.record["task"], run.record["seed"]])
                if run.is_earlier_budget:
                    if status == "finished":
                        earlier_budget_notes[run.name].append(f"Its scores at step {run.step:,} are included in {name}")
                    continue
                notes += earlier_budget_notes[run.name]
                if run.foreign_files:
                    notes.append(f"Ignored as results of another policy or environment: {', '.join(run.foreign_files)}")
                if settings := ", ".join(differing_settings[run.record["task"], variant.algorithm]):
                    notes.append(f"Not averaged with runs of this task and algorithm that differ in {settings}")
                entries.append(RunEntry(run, status, ". ".join(notes), name, label))
        comparisons.append(ComparisonGroup(name, describe_comparison(protocol, runs_by_variant), methods))
    return comparisons, sorted(entries, key=lambda entry: (entry.status == "finished", not entry.note, entry.run.name))


def _deduplicate_seeds(runs: Sequence[LoadedRun]) -> dict[tuple[str, int], LoadedRun]:
    """One run for each task and seed. It prefers a finished run, then the highest step, and never depends on scores."""
    selected: dict[tuple[str, int], LoadedRun] = {}
    for run in sorted(
        runs, key=lambda run: (not run.is_finished, -run.step, -len(run.final), run.is_earlier_budget, run.name)
    ):
        selected.setdefault((run.record["task"], run.record["seed"]), run)
    return selected


def _get_status(run: LoadedRun, selected_run: LoadedRun) -> tuple[str, list[str]]:
    """The status and the notes of `run`. `selected_run` represents its task and seed."""
    if run.error:
        return "damaged", [run.error]
    if run is not selected_run:
        return "duplicate", [f"The same settings and seed as {selected_run.name}, which is used instead"]
    if not run.is_finished:
        return "unfinished", [run.unfinished_reason]
    if not any(measure.metric == "return" for measure in run.final):
        return "unscored", ["Its final policy has no score; experiments.evaluate computes one"]
    return "finished", []
