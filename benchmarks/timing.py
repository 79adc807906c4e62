"""Measures and formats the benchmarks' timings."""

import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

_UNIT_SECONDS = {"h": 3600, "min": 60, "s": 1, "ms": 1e-3, "us": 1e-6}


def measure_seconds_per_call(
    function: Callable[[], object], synchronize: Callable[[], object], min_seconds: float
) -> float:
    """The mean time of `function` over at least `min_seconds`. `synchronize` blocks until the device is idle."""
    synchronize()
    start_time, call_count, batch_size = time.perf_counter(), 0, 1
    while True:
        for _ in range(batch_size):
            function()
        synchronize()
        call_count, elapsed = call_count + batch_size, time.perf_counter() - start_time
        if elapsed >= min_seconds:
            return elapsed / call_count
        # Synchronizing drains the device's queue, so the calls run in a few growing batches.
        batch_size = min(8 * call_count, int((min_seconds - elapsed) * call_count / elapsed) + 1)


def sample_seconds(function: Callable[[], object], min_seconds: float = 0.1) -> list[float]:
    """Three timings of `function`, after one warm-up call. It must block until its result is ready."""
    function()
    return [measure_seconds_per_call(function, lambda: None, min_seconds) for _ in range(3)]


def time_once(function: Callable[[], object]) -> list[float]:
    """One timing of `function`, without a warm-up call."""
    return [measure_seconds_per_call(function, lambda: None, 0)]


def get_processor_name() -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())


def format_seconds(seconds: float) -> str:
    unit = next((unit for unit, unit_seconds in _UNIT_SECONDS.items() if seconds >= unit_seconds), "us")
    return f"{seconds / _UNIT_SECONDS[unit]:.3g} {unit}"


def format_spread(timings: Sequence[float]) -> str:
    """The median, and half the range as a percentage of it."""
    median = statistics.median(timings)
    spread = f" +-{(max(timings) - min(timings)) / 2 / median:.0%}" if len(timings) > 1 else ""
    return format_seconds(median) + spread


def format_table(header: list[str], rows: list[list[str]]) -> str:
    """Aligned plain text, which is never truncated to the terminal's width."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in [header, *rows])
