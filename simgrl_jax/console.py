"""Console output: messages, and the progress bars of runs, sweeps and downloads."""

import sys
from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column


def escape_for_stdout(text: str) -> str:
    """Escapes what standard output cannot encode, such as the bytes of a path that is not UTF-8."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class ProgressDisplay:
    """Prints messages above progress bars. Where `has_bars` is false, the caller prints its progress as messages."""

    def __init__(self, *, silent: bool = False) -> None:
        # Users' paths may contain brackets and colons, which must not be read as markup.
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=silent)
        self.has_bars = self._console.is_terminal and not silent
        self._progress = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=self._console,
            refresh_per_second=2,
            transient=True,
        )

    def __enter__(self) -> Self:
        if self.has_bars:
            self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.has_bars:
            self._progress.stop()

    def print_message(self, text: str) -> None:
        self._console.print(escape_for_stdout(text))

    def print_warning(self, text: str) -> None:
        self._console.print(escape_for_stdout(f"Warning: {text}"), style="yellow")

    def set_bars(self, bars: Sequence[tuple[float, str]]) -> None:
        """Shows a bar for each (fraction done, label), up to the terminal's height."""
        if not self.has_bars:
            return
        progress = self._progress
        bars = bars if len(bars) < 2 else bars[: max(1, self._console.height - 2)]
        for task_id in progress.task_ids[len(bars) :]:
            progress.remove_task(task_id)
        while len(progress.task_ids) < len(bars):
            progress.add_task("", total=1, visible=False)
        for task_id, (fraction, label) in zip(progress.task_ids, bars, strict=True):
            progress.update(task_id, completed=fraction, description=escape_for_stdout(label), visible=True)
