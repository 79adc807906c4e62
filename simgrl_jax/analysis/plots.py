"""A comparison's plots. Each is made only if the runs have its data."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from simgrl_jax.analysis.document import RenderedFigure, escape_unprintable, format_count
from simgrl_jax.analysis.figures import (
    CHARACTER_WIDTH,
    STYLE,
    assign_colors,
    label_outer_axes,
    make_panel_grid,
    render_figure,
)
from simgrl_jax.analysis.run_groups import ComparisonGroup, SeedGroup
from simgrl_jax.analysis.run_loader import EXPLORATION_RETURN, TID_METRICS, LoadedRun, Measure
from simgrl_jax.analysis.statistics import align_curves, compute_sample_std
from simgrl_jax.analysis.tables import METRIC_LABELS, Aggregate

_ABLATION_ALGORITHMS = ("svea", "simgrl_s", "simgrl_f", "simgrl")
_TASK_MARKERS = "os^DvP<>Xph*"
_BAND_CAPTION = "Lines are means over seeds, and bands one standard deviation."


def plot_comparison(
    comparison: ComparisonGroup, aggregates: Sequence[Aggregate], rho: float | str
) -> list[RenderedFigure]:
    with matplotlib.style.context(["default", STYLE]):
        return [
            *_plot_interquartile_means(comparison, aggregates),
            *_plot_learning_curves(comparison),
            *_plot_ablations(comparison),
            *_plot_intensity_curves(comparison),
            *_plot_tid_scatters(comparison, rho),
        ]


def _format_figure_name(comparison: ComparisonGroup, *words: str) -> str:
    return re.sub(r"[^\w.-]+", "_", "-".join([comparison.name, *words]), flags=re.ASCII)


def _format_axis_label(measure: Measure) -> str:
    mode = "exploring" if measure == EXPLORATION_RETURN else escape_unprintable(measure.mode)
    return f"{METRIC_LABELS[measure.metric]} ({mode})"


def _make_line_legend(colors: dict[SeedGroup, str], methods: Sequence[SeedGroup]) -> dict[str, Line2D]:
    return {method.label: Line2D([], [], color=colors[method]) for method in methods}


def _configure_score_axis(panel: Axes) -> None:
    """Starts the y axis at zero unless a score is negative, so that differences are shown in proportion."""
    minimum = min((np.asarray(line.get_ydata()).min(initial=0) for line in panel.lines), default=0)
    panel.update_datalim([(0, 0)], updatex=False)
    panel.autoscale_view(scalex=False)
    panel.set_ylim(bottom=0 if minimum >= 0 else None)
    panel.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))


def _find_scored_methods_and_tasks(
    comparison: ComparisonGroup, methods: Sequence[SeedGroup], measures: Sequence[Measure]
) -> tuple[list[SeedGroup], list[str]]:
    """Those of `methods`, and the tasks, that have a score in any of `measures`."""
    pairs = [
        (method, task)
        for method in methods
        for task in comparison.tasks
        if any(method.get_scores(task, measure) for measure in measures)
    ]
    tasks = {task for _, task in pairs}
    return list(dict.fromkeys(method for method, _ in pairs)), [task for task in comparison.tasks if task in tasks]


def _plot_interquartile_means(comparison: ComparisonGroup, aggregates: Sequence[Aggregate]) -> Iterator[RenderedFigure]:
    aggregates = [aggregate for aggregate in aggregates if len(aggregate.estimates) > 1]
    if not aggregates:
        return
    methods = [method for method in comparison.methods if any(method in each.estimates for each in aggregates)]
    labels = [escape_unprintable(method.label) for method in methods]
    titles = [f"{comparison.format_mode(each.measure)}, {format_count(len(each.tasks), 'task')}" for each in aggregates]
    figure, panels = make_panel_grid(
        titles, panel_height=0.2 * len(methods) + 0.1, left_margin=0.2 + CHARACTER_WIDTH * max(map(len, labels))
    )
    colors = assign_colors(comparison)
    for panel, aggregate in zip(panels, aggregates, strict=True):
        for method, (value, interval) in aggregate.estimates.items():
            position = methods.index(method)
            if interval:
                panel.barh(position, interval[1] - interval[0], 0.6, interval[0], color=colors[method], alpha=0.45)
            panel.plot(value, position, "|", color=colors[method], markersize=9, markeredgewidth=1.6)
        panel.use_sticky_edges = False
        is_first_column = panel.get_subplotspec().is_first_col()  # type: ignore[union-attr]
        panel.set_yticks(range(len(methods)), labels if is_first_column else [""] * len(labels))
        panel.set_ylim(len(methods) - 0.4, -0.6)
        panel.xaxis.set_major_locator(MaxNLocator(4))
    label_outer_axes(panels, "Return (IQM)", "")
    caption = "The interquartile mean of final returns, with its 95% interval."
    yield render_figure(figure, _format_figure_name(comparison, "iqm"), caption)


def _describe_devices(run: LoadedRun) -> str:
    return f"{run.record.get('device_count', 1)} x {run.record.get('device_kind', 'unknown device')}"


def _is_distracting(measure: Measure) -> bool:
    """The eight intensities share one plot of their final returns, and have no learning curves or bar charts."""
    return measure.mode.startswith("distracting_")


def _select_primary_measures(measures: Sequence[Measure]) -> list[Measure]:
    """Those of the test modes if there are any, else that of the mode `train`, else that of the training episodes."""
    test_measures = [measure for measure in measures if measure.mode not in ("train", EXPLORATION_RETURN.mode)]
    return test_measures or list(measures[:1])


def _plot_learning_curves(comparison: ComparisonGroup) -> Iterator[RenderedFigure]:
    runs_by_measure = {
        measure: runs
        for metric in ("return", *TID_METRICS)
        for measure in comparison.list_measures(metric, final=False)
        if not _is_distracting(measure)
        and (runs := {run for run in comparison.runs if len(run.curves.get(measure, ())) > 1})
    }
    timed_measures = _select_primary_measures([measure for measure in runs_by_measure if measure.metric == "return"])
    for measure, runs in runs_by_measure.items():
        mode = comparison.format_mode(measure)
        subject = f"{METRIC_LABELS[measure.metric]} on {mode}"
        subject += ", with exploration" if measure == EXPLORATION_RETURN else ""
        name = _format_figure_name(comparison, measure.metric, mode, "steps")
        yield _plot_curves(comparison, measure, runs, name, f"{subject}.", by_time=False)
        # Times from different devices are never averaged.
        devices = sorted(set(map(_describe_devices, runs))) if measure in timed_measures else []
        for number, device in enumerate(devices, 1):
            device_runs = {run for run in runs if _describe_devices(run) == device}
            name = _format_figure_name(comparison, measure.metric, mode, f"time{number if len(devices) > 1 else ''}")
            caption = f"{subject}, against wall-clock time on {device}, including evaluation and checkpoints."
            yield _plot_curves(comparison, measure, device_runs, name, caption, by_time=True)


def _plot_curves(
    comparison: ComparisonGroup, measure: Measure, runs: set[LoadedRun], name: str, caption: str, *, by_time: bool
) -> RenderedFigure:
    tasks = [task for task in comparison.tasks if any(run.record["task"] == task for run in runs)]
    methods = [method for method in comparison.methods if any(map(runs.intersection, method.runs_by_task.values()))]
    max_seconds = max(run.curves[measure][-1].seconds or 0 for run in runs)
    unit, unit_seconds = ("h", 3600) if max_seconds > 3 * 3600 else ("min", 60) if max_seconds > 180 else ("s", 1)
    colors = assign_colors(comparison)
    legend = _make_line_legend(colors, methods)
    if not all(run.is_finished for run in runs):
        legend["an unfinished run"] = Line2D([], [], color="#555555", linestyle=":")
    titles = [f"{task} (plain gradients)" if measure.uses_plain_gradients else task for task in tasks]
    figure, panels = make_panel_grid(titles, legend)
    for panel, task in zip(panels, tasks, strict=True):
        for method in methods:
            task_runs = [run for run in method.runs_by_task.get(task, ()) if run in runs]
            # An unfinished run has its own line, because it would cause a discontinuity in the mean.
            lines = [([run], ":") for run in task_runs if not run.is_finished]
            if finished_runs := [run for run in task_runs if run.is_finished]:
                lines.append((finished_runs, "-"))
            for line_runs, line_style in lines:
                steps, seconds, values = align_curves([run.curves[measure] for run in line_runs])
                x, mean = seconds.mean(axis=0) / unit_seconds if by_time else steps, values.mean(axis=0)
                panel.plot(x, mean, line_style, color=colors[method], marker="o" if len(x) <= 5 else "")
                if len(line_runs) > 1:
                    std = values.std(axis=0, ddof=1)
                    panel.fill_between(x, mean - std, mean + std, color=colors[method], alpha=0.15, linewidth=0)
        _configure_score_axis(panel)
        panel.set_xlim(left=0)
        panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        if not by_time:
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    label_outer_axes(panels, f"Wall-clock time ({unit})" if by_time else "Agent steps", _format_axis_label(measure))
    return render_figure(figure, name, f"{caption} {_BAND_CAPTION}")


def _plot_ablations(comparison: ComparisonGroup) -> Iterator[RenderedFigure]:
    measures = [measure for measure in comparison.list_measures("return") if not _is_distracting(measure)]
    ablation_methods = [method for method in comparison.methods if method.algorithm_name in _ABLATION_ALGORITHMS]
    colors = assign_colors(comparison)
    for measure in _select_primary_measures(measures):
        methods, tasks = _find_scored_methods_and_tasks(comparison, ablation_methods, [measure])
        algorithm_names = {method.algorithm_name for method in methods}
        if len(algorithm_names) < 2 or not algorithm_names & {"simgrl_f", "simgrl_s"}:
            continue
        legend = {method.label: Patch(color=colors[method]) for method in methods}
        figure, panels = make_panel_grid(tasks, legend, panel_height=1.3, bottom_margin=0.15)
        for panel, task in zip(panels, tasks, strict=True):
            for position, method in enumerate(methods):
                _plot_bar(panel, position, method.get_scores(task, measure), colors[method])
            panel.set(xticks=[], xlim=(-0.6, len(methods) - 0.4))
            _configure_score_axis(panel)
        label_outer_axes(panels, "", _format_axis_label(measure))
        mode = comparison.format_mode(measure)
        caption = (
            f"The ablation on {mode}. SimGRL-S adds the shifted overlay to SVEA, SimGRL-F the feature-level stack, "
            "and SimGRL both. Bars are means with one standard deviation, and dots are seeds."
        )
        yield render_figure(figure, _format_figure_name(comparison, "ablation", mode), caption)


def _plot_bar(panel: Axes, position: int, scores: Sequence[float], color: str) -> None:
    if not scores:
        panel.annotate(
            "no score", (position, 0), (0, 4), textcoords="offset points", rotation=90, ha="center", color="#777777"
        )
        return
    panel.bar(position, np.mean(scores), 0.7, color=color, yerr=compute_sample_std(scores), error_kw={"linewidth": 0.8})
    x = np.full(len(scores), position + 0.17)
    panel.plot(x, scores, "o", color="white", markeredgecolor="#333333", markeredgewidth=0.5, markersize=2.8)


def _plot_intensity_curves(comparison: ComparisonGroup) -> Iterator[RenderedFigure]:
    intensities_by_family: dict[str, dict[Measure, float]] = defaultdict(dict)
    for measure in comparison.list_measures("return"):
        if match := re.fullmatch(r"distracting_(\d+\.\d+)(.*)", comparison.format_mode(measure)):
            intensities_by_family[f"distracting{match[2]}"][measure] = float(match[1])
    colors = assign_colors(comparison)
    for family, intensities in intensities_by_family.items():
        methods, tasks = _find_scored_methods_and_tasks(comparison, comparison.methods, list(intensities))
        levels = [(Measure("return", "train"), 0.0), *sorted(intensities.items(), key=lambda item: item[1])]
        figure, panels = make_panel_grid(tasks, _make_line_legend(colors, methods))
        for panel, task in zip(panels, tasks, strict=True):
            for method in methods:
                points = [(x, scores) for measure, x in levels if (scores := method.get_scores(task, measure))]
                x, mean = [x for x, _ in points], np.array([np.mean(scores) for _, scores in points])
                std = np.array([compute_sample_std(scores) for _, scores in points], float)  # NaN omits the band
                panel.plot(x, mean, "o-", color=colors[method], markersize=2.5)
                panel.fill_between(x, mean - std, mean + std, color=colors[method], alpha=0.15, linewidth=0)
            _configure_score_axis(panel)
        label_outer_axes(panels, "Distraction intensity", "Return")
        caption = f"Final return in the {family} modes. Intensity 0 is the training scene. {_BAND_CAPTION}"
        yield render_figure(figure, _format_figure_name(comparison, "intensity", family), caption)


def _plot_tid_scatters(comparison: ComparisonGroup, rho: float | str) -> Iterator[RenderedFigure]:
    for score_measure in comparison.list_measures("tid_score"):
        if score_measure.mode == "train":
            continue
        mode = comparison.format_mode(score_measure)
        test_measures = [score_measure._replace(metric=metric) for metric in TID_METRICS]
        train_measures = [
            Measure(metric, "train", uses_plain_gradients=score_measure.uses_plain_gradients) for metric in TID_METRICS
        ]
        return_measure = score_measure._replace(metric="return", uses_plain_gradients=False)
        yield from _plot_scatter(
            comparison,
            list(zip(train_measures, test_measures, strict=True)),
            _format_figure_name(comparison, "tid-train-against", mode),
            f"TID in the training scene against TID on {mode}, with rho {rho}. On the dashed line they are equal.",
        )
        yield from _plot_scatter(
            comparison,
            [(measure, return_measure) for measure in test_measures],
            _format_figure_name(comparison, "tid-against-return", mode),
            f"TID against return, both on {mode}, with rho {rho}.",
        )


def _plot_scatter(
    comparison: ComparisonGroup, measure_pairs: list[tuple[Measure, Measure]], name: str, caption: str
) -> Iterator[RenderedFigure]:
    """A panel for each (x, y) pair of measures, with a marker for each run that has all of the measures."""
    required_measures = {measure for pair in measure_pairs for measure in pair}
    series = {
        (method, task): runs
        for method in comparison.methods
        for task in comparison.tasks
        if (runs := [run for run in method.runs_by_task.get(task, ()) if required_measures <= run.final.keys()])
    }
    if not series:
        return
    colors = assign_colors(comparison)
    markers = {task: _TASK_MARKERS[index % len(_TASK_MARKERS)] for index, task in enumerate(comparison.tasks)}
    method_legend = {method.label: Patch(color=colors[method]) for method, _ in series}
    task_legend = {task: Line2D([], [], color="#555555", marker=markers[task], linestyle="") for _, task in series}
    titles = ["TID from plain gradients" if measure.uses_plain_gradients else "" for measure, _ in measure_pairs]
    figure, panels = make_panel_grid(titles, method_legend, task_legend, panel_height=2.2)
    for panel, pair in zip(panels, measure_pairs, strict=True):
        for (method, task), runs in series.items():
            x, y = ([run.final[measure].value for run in runs] for measure in pair)
            panel.plot(
                x,
                y,
                markers[task],
                color=colors[method],
                markersize=5,
                markeredgecolor="white",
                markeredgewidth=0.4,
                clip_on=False,
            )
        x_label, y_label = map(_format_axis_label, pair)
        panel.set(xlabel=x_label, ylabel=y_label, xlim=(0, 1.08 * panel.dataLim.xmax or 1))
        _configure_score_axis(panel)
        if pair[0].metric == pair[1].metric:
            limit = max(panel.get_xlim()[1], panel.get_ylim()[1])
            panel.plot([0, limit], [0, limit], "--", color="#999999", linewidth=0.7, zorder=1)
            panel.set(xlim=(0, limit), ylim=(0, limit))
    yield render_figure(figure, name, f"{caption} Each marker is one run at its last step.")
