"""The evaluations during a run."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np

from simgrl_jax.envs.modes import Mode
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.evaluation.policy import Policy
from simgrl_jax.evaluation.recording import write_video
from simgrl_jax.evaluation.scores import evaluate_mode
from simgrl_jax.file_io import Row, report_write_error
from simgrl_jax.runs.formatting import describe_score
from simgrl_jax.runs.run_logger import RunLogger
from simgrl_jax.training.display import TrainingDisplay
from simgrl_jax.training.interrupts import Interrupts

TidFunction = Callable[[Policy, EnvPool, Mode], list[Row]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluator:
    pool: EnvPool
    modes: list[Mode]
    measure_tid: TidFunction
    recording_directory: Path
    logger: RunLogger
    display: TrainingDisplay
    interrupts: Interrupts

    def evaluate(self, policy: Policy, simulator_steps: int, get_elapsed_seconds: Callable[[], float]) -> None:
        """Scores and logs the modes that have no row at the policy's step yet. Returns early after a signal."""
        settings, step = policy.settings, policy.record["step"]
        is_final = step >= settings.steps
        episodes = settings.final_episodes if is_final else settings.eval_episodes
        logged_modes = {row["mode"] for row in self.logger.evaluations if row["step"] == step}
        with contextlib.suppress(InterruptedError):
            for mode in (mode for mode in self.modes if mode.label not in logged_modes):
                self.display.show_progress(step, f"evaluating {mode.label}")
                frames: list[np.ndarray] = []
                row = evaluate_mode(policy, self.pool, mode, episodes, frames.extend, self._raise_if_interrupted)
                if settings.eval_tid:
                    row["tid"] = self.measure_tid(policy, self.pool, mode)
                self.logger.add_evaluation(
                    row | {"simulator_steps": simulator_steps, "elapsed_seconds": get_elapsed_seconds()}
                )
                self.display.print_message(f"step {step:,} {describe_score(row)}")
                if is_final and settings.record != "none":
                    video_path = self.recording_directory / f"{mode.label}.{settings.record}"
                    with report_write_error(video_path, self.display.print_warning):
                        write_video(video_path, frames)

    def _raise_if_interrupted(self) -> None:
        if self.interrupts.received:
            raise InterruptedError
