"""Reports a long job's progress: as a bar on a terminal, and otherwise as a line for every 10%."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterable, Iterator

from simgrl_jax.console import ProgressDisplay


@contextlib.contextmanager
def show_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the completed part of `total`."""
    printed_percent = 0
    first_update: tuple[float, int] | None = None  # (time, completed); a resumed download does not start at 0

    def update_bar(completed: int) -> None:
        nonlocal first_update
        now = time.monotonic()
        start_time, initial = first_update = first_update or (now, completed)
        remaining = _format_time_remaining(now - start_time, completed - initial, total - completed)
        display.set_bars([(completed / total, f"{100 * completed // total:3}% {remaining} {label}")])

    def print_line(completed: int) -> None:
        nonlocal printed_percent
        if (percent := 10 * (10 * completed // total)) > printed_percent:
            printed_percent = percent
            display.print_message(f"{label}: {percent}%")

    with ProgressDisplay() as display:
        yield update_bar if display.has_bars else print_line


def track_progress[Item](label: str, items: Iterable[Item], total: int) -> Iterator[Item]:
    """Yields `items`, and shows how many of `total` have been consumed."""
    with show_progress(label, total) as on_progress:
        for completed, item in enumerate(items, 1):
            yield item
            on_progress(completed)


def _format_time_remaining(elapsed_seconds: float, completed: int, remaining: int) -> str:
    """The time for `remaining` units at the mean rate so far, as H:MM:SS."""
    if completed <= 0:
        return "-:--:--"
    return str(datetime.timedelta(seconds=round(elapsed_seconds * max(remaining, 0) / completed)))
