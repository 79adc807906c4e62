"""The progress output of fetching and verifying data sets."""

import types

from simgrl_jax.console import ProgressDisplay
from simgrl_jax.data import progress


def test_prints_a_line_for_every_ten_percent_without_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    assert list(progress.track_progress("Checking [red]", range(25), 25)) == list(range(25))
    assert capsys.readouterr().out.splitlines() == [f"Checking [red]: {percent}%" for percent in range(10, 101, 10)]


def test_bar_shows_percentage_and_time_remaining_excluding_resumed_part(monkeypatch):
    bars = []
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setattr(ProgressDisplay, "set_bars", lambda self, new_bars: bars.extend(new_bars))
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=iter([100, 130]).__next__))
    with progress.show_progress("Downloading", 200) as on_progress:
        on_progress(100)
        on_progress(120)
    assert bars == [(0.5, " 50% -:--:-- Downloading"), (0.6, " 60% 0:02:00 Downloading")]
