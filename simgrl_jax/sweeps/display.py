"""A sweep's console output: its plan, its progress and its summary."""

import contextlib
import textwrap
import time
from collections import Counter, defaultdict

from rich.filesize import decimal as format_bytes

from simgrl_jax.console import ProgressDisplay
from simgrl_jax.runs.formatting import format_duration
from simgrl_jax.sweeps.plan import SweepRun

_BAR_INTERVAL_SECONDS, _LINE_INTERVAL_SECONDS = 2, 300


def format_status_counts(runs: list[SweepRun]) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in Counter(run.status for run in runs).items())
    return f"{len(runs)} {'run' if len(runs) == 1 else 'runs'}: {counts}"


def format_resource_table(runs: list[SweepRun]) -> str:
    return _format_run_table(
        runs,
        {
            "memory per device": [format_bytes(run.resources.device_bytes) for run in runs],
            "disk": [format_bytes(run.resources.disk_bytes) for run in runs],
        },
    )


def format_result_table(runs: list[SweepRun]) -> str:
    scores = ["  ".join(f"{row['mode']} {row['mean']:.1f}" for row in run.evaluations) for run in runs]
    return _format_run_table(runs, {"final scores": scores})


def format_failures(runs: list[SweepRun]) -> list[str]:
    """A paragraph for each distinct error, with the runs that it failed."""
    lines_by_error = defaultdict(list)
    for run in runs:
        if run.error:
            log_hint = f" (log: {run.log_path})" if run.log_path.exists() else ""
            lines_by_error[run.error].append(f"Failed: {run.name}{log_hint}")
    return ["\n".join([*lines, textwrap.indent(error, "  ")]) for error, lines in lines_by_error.items()]


def _format_run_table(runs: list[SweepRun], extra_columns: dict[str, list[str]]) -> str:
    """Cells are never wrapped or truncated, so that a run's name can be copied and searched for."""
    rows = [("run", "status", "steps", *extra_columns)]
    for run, *cells in zip(runs, *extra_columns.values(), strict=True):
        rows.append((run.name, run.status, _format_steps(run), *cells))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _format_steps(run: SweepRun) -> str:
    return f"{run.step:,}/{run.settings.steps:,}"


class SweepProgress(ProgressDisplay):
    """One bar for the sweep and one for each active run. Without a terminal, it prints a line periodically.

    Write errors are ignored: the terminal may close, and the sweep must still wait until its runs have saved.
    """

    def __init__(self, runs: list[SweepRun]) -> None:
        super().__init__()
        self._runs = runs
        self._start_time = time.monotonic()
        self._next_refresh_time = self._start_time + (0 if self.has_bars else _LINE_INTERVAL_SECONDS)

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):
            super().__exit__(*exception)

    def print_message(self, text: str) -> None:
        with contextlib.suppress(OSError):
            super().print_message(text)

    def print_status(self, run: SweepRun, detail: str = "") -> None:
        """Reports a change of `run.status`."""
        suffix = f": {run.error.splitlines()[0]}" if run.error else f" {detail}".rstrip()
        self.print_message(f"{run.name} {run.status}{suffix}")
        if self.has_bars:
            self._next_refresh_time = 0

    def refresh(self) -> None:
        """Rate-limited, because it reads the metrics of every active run."""
        if (now := time.monotonic()) < self._next_refresh_time:
            return
        self._next_refresh_time = now + (_BAR_INTERVAL_SECONDS if self.has_bars else _LINE_INTERVAL_SECONDS)
        active_runs = [run for run in self._runs if run.status == "running"]
        for run in active_runs:
            run.read_progress()
        counted_runs = [run for run in self._runs if run.status != "failed"]
        completed_steps = sum(min(run.step, run.settings.steps) for run in counted_runs)
        fraction = completed_steps / max(1, sum(run.settings.steps for run in counted_runs))
        elapsed = format_duration(now - self._start_time)
        summary = f"{fraction:.0%} of all steps after {elapsed}; {format_status_counts(self._runs)}"
        if not self.has_bars:
            self.print_message(summary)
            return
        run_bars = [(run.step / run.settings.steps, f"{_format_steps(run)}  {run.name}") for run in active_runs]
        with contextlib.suppress(OSError):
            self.set_bars([(fraction, summary), *run_bars])
