"""The training loop: when a run steps, logs, saves and evaluates."""

import dataclasses
import functools
import time

from simgrl_jax.distributed.hosts import Hosts
from simgrl_jax.evaluation.policy import Policy, make_policy_params
from simgrl_jax.file_io import Row
from simgrl_jax.runs.async_writer import AsyncWriter
from simgrl_jax.runs.checkpoints import Checkpoints
from simgrl_jax.runs.directory import RunDirectory
from simgrl_jax.runs.frame_chunks import count_frames_per_chunk
from simgrl_jax.runs.run_logger import RunLogger
from simgrl_jax.training.checkpointing import save_checkpoint
from simgrl_jax.training.display import TrainingDisplay
from simgrl_jax.training.evaluator import Evaluator
from simgrl_jax.training.interrupts import Interrupts, discard_disconnected_output, exit_with_signal
from simgrl_jax.training.trainer import Trainer, count_due_updates


@dataclasses.dataclass(kw_only=True)
class TrainingLoop:
    trainer: Trainer
    hosts: Hosts
    record: Row
    directory: RunDirectory
    checkpoints: Checkpoints
    writer: AsyncWriter
    logger: RunLogger | None  # only on the primary host
    evaluator: Evaluator | None  # likewise, and only if the run has `eval_modes`
    display: TrainingDisplay
    interrupts: Interrupts
    start_time: float  # by `time.monotonic`, minus the seconds that the run took before a resume
    _is_compiled: bool = False

    def run(self) -> None:
        trainer, settings, counters = self.trainer, self.trainer.settings, self.trainer.counters
        # The process may have been killed between a checkpoint and the writes that follow it.
        if counters.step:
            self.hosts.run_on_primary_host(self._save_policy)
        if self._is_interval_reached(settings.eval_every) if counters.step else settings.eval_at_start:
            self._evaluate()
        if counters.step < settings.warmup_steps:
            self.display.print_message(f"Warming up with random actions until step {settings.warmup_steps:,}.")

        while counters.step < settings.steps:
            self._poll_writer_and_signals()
            self._run_vector_step()
            if not trainer.can_save and counters.step >= settings.warmup_steps:
                self._fit_preprocessor()
            if self._is_interval_reached(settings.log_every):
                row = trainer.pop_metrics() | {"elapsed_seconds": self._get_elapsed_seconds()}
                self.hosts.run_on_primary_host(functools.partial(self._log_metrics, row))
            self.display.show_progress(counters.step)
            if self._is_interval_reached(settings.save_every) or self._has_stale_frames():
                self._save()
            if self._is_interval_reached(settings.eval_every):
                self._evaluate()
        self._wait_for_writer()

    def _run_vector_step(self) -> None:
        trainer = self.trainer
        if self._is_compiled or not (
            count := count_due_updates(trainer.settings, trainer.counters.step) - trainer.counters.updates
        ):
            trainer.run_vector_step()
            return
        self.display.print_message(f"Compiling the update, then running the first {count:,} updates.")
        # Compilation can exceed a scheduler's kill timeout. No updates are unsaved, so signals may end the process.
        with self.interrupts.suspend():
            trainer.run_vector_step()
            trainer.check_finite()
        self._is_compiled = True

    def _fit_preprocessor(self) -> None:
        self._poll_writer_and_signals()
        self.display.print_message("Fitting the preprocessor.")
        with self.interrupts.suspend():  # Nothing can be saved until the fit has finished.
            self.trainer.fit_preprocessor()

    def _is_interval_reached(self, interval: int) -> bool:
        """Whether the last vector step passed a multiple of `interval`, or ended the run."""
        step, settings = self.trainer.counters.step, self.trainer.settings
        return step % interval < settings.num_envs or step >= settings.steps

    def _has_stale_frames(self) -> bool:
        """The disk keeps the frames that were overwritten since the older checkpoint. Saving limits their number."""
        capacity = self.trainer.settings.replay_capacity
        interval = max(capacity // 16, count_frames_per_chunk(self.trainer.replay.frames))
        return self.trainer.counters.step > capacity and self._is_interval_reached(interval)

    def _get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def _make_policy(self) -> Policy:
        trainer, state = self.trainer, self.trainer.state
        params = make_policy_params(state.agent.critic, state.agent.actor, state.preprocessor)
        record, device = self.record | {"step": trainer.counters.step}, trainer.compiled.mesh.local_devices[0]
        return Policy(record, trainer.settings, trainer.algorithm, params, device)

    def _log_metrics(self, row: Row) -> None:
        assert self.logger
        self.logger.add_metrics(row)
        if not self.interrupts.received:  # After SIGHUP a write to the terminal can fail, and would prevent the save.
            self.display.show_metrics(row)

    def _save(self) -> None:
        if self.trainer.can_save and self.trainer.counters.step != (self.checkpoints.newest_step or 0):
            save_checkpoint(self.trainer, self.checkpoints, self._get_elapsed_seconds())
            self.hosts.run_on_primary_host(self._save_policy)

    def _save_policy(self) -> None:
        self.writer.submit(functools.partial(self._make_policy().save, self.directory.policy))

    def _wait_for_writer(self) -> None:
        self.hosts.run_on_all_hosts(lambda: self.writer.check_jobs(max_pending=0))

    def _poll_writer_and_signals(self) -> None:
        """Queues new frames for writing, and ends the run if a write has failed or any host has received a signal."""
        trainer = self.trainer

        def poll_host() -> int:
            self.writer.check_jobs()
            if trainer.can_save:
                self.checkpoints.queue_frames(trainer.replay.frames, trainer.frame_count)
            return self.interrupts.received

        if signal_number := max(self.hosts.gather_results(poll_host)):
            self._save()
            self._wait_for_writer()
            discard_disconnected_output()
            action = "resumes from there" if trainer.can_save else "repeats the warm-up"
            self.display.print_message(f"Interrupted at step {trainer.counters.step:,}. The same command {action}.")
            exit_with_signal(signal_number)

    def _evaluate(self) -> None:
        trainer, settings = self.trainer, self.trainer.settings
        if not settings.eval_modes:
            return
        trainer.check_finite()
        if trainer.counters.step >= settings.steps:
            self._wait_for_writer()  # A final score is logged only for a policy that is on disk.

        def evaluate_policy() -> None:
            assert self.evaluator
            self.evaluator.evaluate(self._make_policy(), trainer.counters.simulator_steps, self._get_elapsed_seconds)

        self.hosts.run_on_primary_host(evaluate_policy)
        self._poll_writer_and_signals()
