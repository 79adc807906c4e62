"""A run's logs: JSONL always, and TensorBoard on request."""

import importlib.util
import shutil
import time
from typing import Any

from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import TEMPORARY_PREFIX, Row, append_rows, read_rows, write_rows
from simgrl_jax.runs.directory import RunDirectory


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise Refusal("TensorBoard is not installed. Run pip install '.[tensorboard]' in the checkout.")


class RunLogger:
    def __init__(self, directory: RunDirectory, resumed_step: int | None, tensorboard: bool) -> None:
        """Removes the rows after `resumed_step`, which the run writes again, and a killed run's temporary files."""
        self._directory, self._event_writer = directory, None
        for parent in (directory.path, directory.recordings):
            for temporary_path in parent.glob(f"{TEMPORARY_PREFIX}*"):
                temporary_path.unlink(missing_ok=True)
        metrics, self.evaluations = (
            [row for row in read_rows(path) if row["step"] <= (resumed_step or 0)]
            for path in (directory.metrics, directory.evaluations)
        )
        write_rows(directory.metrics, metrics)
        write_rows(directory.evaluations, self.evaluations)
        if tensorboard:
            from tensorboard.summary.writer.event_file_writer import EventFileWriter

            # The events mirror the JSONL logs, so they are rewritten from them.
            shutil.rmtree(directory.path / "tensorboard", ignore_errors=True)
            self._event_writer = EventFileWriter(str(directory.path / "tensorboard"))
            for row in metrics + self.evaluations:
                self._write_event(row)

    def add_metrics(self, row: Row) -> None:
        append_rows(self._directory.metrics, [row])
        self._write_event(row)

    def add_evaluation(self, row: Row) -> None:
        append_rows(self._directory.evaluations, [row])
        self.evaluations.append(row)
        self._write_event(row)

    def close(self) -> None:
        if self._event_writer:
            self._event_writer.close()

    def _write_event(self, row: Row) -> None:
        if not self._event_writer:
            return
        from tensorboard.compat.proto.event_pb2 import Event

        values: dict[str, Any] = {f"training/{name}": value for name, value in row.items() if name != "step"}
        if "mode" in row:
            values = {f"evaluation/{row['mode']}": row["mean"]}
            for tid in (tid for tid in row.get("tid", ()) if tid["observations"]):
                values |= {f"{name}/{row['mode']}/{tid['rho']}": tid[name] for name in ("tid_score", "tid_variance")}
        summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
        self._event_writer.add_event(Event(wall_time=time.time(), step=row["step"], summary=summary))
