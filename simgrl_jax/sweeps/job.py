"""The body of a Slurm job: one run, which saves a checkpoint before the job is requeued."""

import dataclasses
import os
import signal
import subprocess
import time
from pathlib import Path

import submitit

from simgrl_jax.config.user_config import Config
from simgrl_jax.errors import Stop
from simgrl_jax.file_io import write_json
from simgrl_jax.sweeps.run_process import POLL_SECONDS, STOP_SIGNALS, ParentState, RunProcess, record_signals


def get_result_path(job_directory: Path, job_id: str) -> Path:
    """The file to which a job writes its run's status and error."""
    return job_directory / f"{job_id}_ending.json"


@dataclasses.dataclass
class Job(submitit.helpers.Checkpointable):
    """submitit requeues it with unchanged arguments, because the run resumes from its own checkpoint."""

    config: Config
    parent_state: ParentState
    log_path: Path

    def __call__(self) -> None:
        job_environment = submitit.JobEnvironment()
        result_path = get_result_path(job_environment.paths.folder, job_environment.job_id)
        result_path.unlink(missing_ok=True)
        # submitit's own handlers would ignore SIGTERM, and requeue on SIGUSR2 before the run has saved.
        with record_signals(*STOP_SIGNALS) as signals:
            process = RunProcess(self.config, self.parent_state, self.log_path, os.environ)
            while not (signals or process.has_exited()):
                time.sleep(POLL_SECONDS)
            process.stop()
            status, error = process.wait()
        write_json(result_path, [status, error])
        if status == "interrupted" and (signal.SIGUSR2 in signals or _is_in_grace_time(job_environment)):
            signal.raise_signal(signal.SIGUSR2)
        if status != "finished":
            raise Stop(error or "The run was interrupted.")  # so that Slurm does not record the job as COMPLETED


def _is_in_grace_time(job_environment: submitit.JobEnvironment) -> bool:
    """Whether SIGTERM announced a preemption. A job that is canceled, or requeued by Slurm, is no longer RUNNING."""
    if job_environment.cluster != "slurm":
        return False
    command = ["squeue", "--noheader", "--format=%T", f"--jobs={job_environment.job_id}"]
    return subprocess.run(command, capture_output=True).stdout.strip() == b"RUNNING"
