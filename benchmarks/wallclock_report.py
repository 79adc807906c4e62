"""The wall-clock benchmark's table and plot."""

from pathlib import Path

from benchmarks.runners import OVERLAY_BANK_SIZE, REPLAY_CAPACITY
from benchmarks.timing import format_seconds, format_spread, format_table
from simgrl_jax.config.algorithms import INTERPRETATIONS
from simgrl_jax.file_io import Row

# The multiplications and additions of one SimGRL update at the paper's sizes, averaged over even and odd updates.
SIMGRL_FLOP_PER_SAMPLE = 190e9 / 128
COLORS = {"jax": "#0072b2", "torch": "#999999", "torch_tuned": "#e69f00"}


def _format_label(row: Row) -> str:
    kernels = " xla" if row["kernels"] == "xla" else ""
    return f"{row['algorithm']} {row['implementation']}{kernels} {row['precision']}"


def _format_per_pass_ratio(row: Row, base: Row) -> str:
    if not (row["trunk_passes"] and base["trunk_passes"]):
        return "-"
    return f"{row['update_seconds'] / base['update_seconds'] * base['trunk_passes'] / row['trunk_passes']:.2f}"


def format_report(rows: list[Row]) -> str:
    base = min(
        rows, key=lambda row: (row["implementation"] != "jax", row["algorithm"] != "simgrl", row["step_seconds"])
    )
    header = ["", "compile**", "update", "ratio", "per pass", "agent step", "ratio"]
    header += ["env. only", "peak memory", "500k steps*"]
    cells = [
        [
            _format_label(row),
            format_seconds(row["compile_seconds"]),
            format_spread(row["samples"]["update_seconds"]),
            f"{row['update_seconds'] / base['update_seconds']:.2f}",
            _format_per_pass_ratio(row, base),
            format_spread(row["samples"]["step_seconds"]),
            f"{row['step_seconds'] / base['step_seconds']:.2f}",
            format_seconds(row["environment_seconds"]),
            f"{row['peak_bytes'] / 1e9:.2f} GB",
            format_seconds(row["projected_run_seconds"]),
        ]
        for row in rows
    ]
    lines = [
        f"{base['task']}, batch {base['batch_size']}, on {base['device']}, "
        f"with {base['workers']} cores of {base['processor']}",
        format_table(header, cells),
        f"Times are medians, with half their range. Ratios are to {_format_label(base)}.",
        "Per pass is the update's ratio divided by the ratio of trunk passes, where those have been counted.",
        "* A projection from the agent step, without compilation, evaluation or saving.",
        "** Includes creating the networks and environments, and filling the replay buffer.",
        f"Memory includes a replay buffer of {REPLAY_CAPACITY:,} transitions and {OVERLAY_BANK_SIZE:,} overlay images.",
    ]
    if interpretations := sorted({row["algorithm"] for row in rows} & set(INTERPRETATIONS)):
        lines.append(f"Interpretations, not checked against their papers: {', '.join(interpretations)}.")
    for name, row in {row["implementation"]: row for row in rows}.items():
        scene = "{num_envs} x environment, rendered at {render_quality} quality by {renderer}".format(**row)
        lines.append(f"{name}: {row['version']}; {scene}")
    for row in rows:
        if row["implementation"] == "jax" and row["algorithm"] == "simgrl":
            rate = row["matrix_flops_per_second"]
            arithmetic_seconds = SIMGRL_FLOP_PER_SAMPLE * row["batch_size"] / rate
            step_ratio = row["step_seconds"] / max(row["update_seconds"], row["environment_seconds"])
            lines.append(
                f"{_format_label(row)}: an update takes {row['update_seconds'] / arithmetic_seconds:.2f} times its "
                f"arithmetic at the matrix-product rate ({rate / 1e9:,.0f} GFLOP/s), and a step {step_ratio:.2f} times "
                "the slower of update and environment."
            )
    return "\n".join(lines)


def write_plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and `--help` should be fast

    figure = Figure(figsize=(10, 1.4 + 0.38 * len(rows)), layout="constrained")
    titles = {"update_seconds": "one update (ms)", "step_seconds": "one agent step, end to end (ms)"}
    for axes, (name, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        times = [1000 * row[name] for row in rows]
        lower, upper = ([1000 * abs(bound(row["samples"][name]) - row[name]) for row in rows] for bound in (min, max))
        colors = [COLORS[row["implementation"]] for row in rows]
        bars = axes.barh([_format_label(row) for row in rows], times, xerr=[lower, upper], color=colors)
        axes.bar_label(bars, [format_seconds(row[name]) for row in rows], padding=4)
        axes.set(xlabel=title, xlim=(0, 1.25 * max(times)), ylim=(len(rows) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{rows[0]['task']}, batch {rows[0]['batch_size']}, on {rows[0]['device']}")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
