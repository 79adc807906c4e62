"""A run's progress: a bar on a terminal, and a line for each log row elsewhere."""

from collections import deque

from simgrl_jax.console import ProgressDisplay
from simgrl_jax.file_io import Row
from simgrl_jax.runs.formatting import format_duration


class TrainingDisplay(ProgressDisplay):
    def __init__(self, total_steps: int, *, silent: bool = False) -> None:
        super().__init__(silent=silent)
        self._total_steps, self._return_text, self._speed_text = total_steps, "-", ""
        self._recent_rows: deque[Row] = deque(maxlen=6)
        self.set_bars([(0, "starting")])

    def show_progress(self, step: int, activity: str = "") -> None:
        label = f"{step:,}/{self._total_steps:,}  return {self._return_text}  {activity or self._speed_text}"
        self.set_bars([(step / self._total_steps, label)])

    def show_metrics(self, row: Row) -> None:
        """Takes a row of `metrics.jsonl`."""
        if "return" in row:
            self._return_text = f"{row['return']:.1f}"
        # Warm-up steps are much faster, so they would bias the estimate of the remaining time.
        if row["updates"] and self._recent_rows and not self._recent_rows[-1]["updates"]:
            self._recent_rows.clear()
        self._recent_rows.append(row)
        first, self._speed_text = self._recent_rows[0], "" if row["updates"] else "warming up"
        if row["updates"] and first is not row:
            speed = (row["step"] - first["step"]) / (row["elapsed_seconds"] - first["elapsed_seconds"])
            remaining_seconds = max(0, self._total_steps - row["step"]) / speed
            self._speed_text = f"{speed:.1f} steps/s  {format_duration(remaining_seconds)} left"
        if not self.has_bars:
            losses = "".join(f"  {name} {row[name]:.3g}" for name in ("critic_loss", "actor_loss") if name in row)
            steps = f"step {row['step']:,}/{self._total_steps:,} ({row['simulator_steps']:,} simulator)"
            self.print_message(f"{steps}  return {self._return_text}{losses}  {self._speed_text}".rstrip())
