"""The Slurm scheduler: submits the runs as job arrays, and monitors them through the queue and their files."""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import filelock

from simgrl_jax.errors import Refusal, Stop
from simgrl_jax.file_io import write_json
from simgrl_jax.sweeps.config import SweepRequest
from simgrl_jax.sweeps.display import SweepProgress
from simgrl_jax.sweeps.plan import SweepRun
from simgrl_jax.sweeps.resource_allocation import estimate_host_bytes
from simgrl_jax.sweeps.run_process import POLL_SECONDS, capture_parent_state
from simgrl_jax.sweeps.sbatch_options import SbatchOptions

JOB_NAME = "simgrl_jax"
QUEUED_STATUSES = ("submitted", "running")
_MAX_ARRAY_SIZE = 1000  # within Slurm's default MaxArraySize
_SIGNAL_DELAY_SECONDS = 120  # before the time limit, to save a checkpoint
_MAX_REQUEUE_COUNT = 100  # by the job itself; requeues by Slurm are not counted
_DEFAULT_CPU_COUNT = 8
_MAX_QUEUE_POLL_SECONDS = 30


def resolve_sbatch_options(run: SweepRun, overrides: SbatchOptions) -> SbatchOptions:
    """The options of a run's job. A default is omitted if any of `overrides` specifies the same resource."""
    settings, worker_count = run.settings, _count_workers(run, overrides)
    defaults: SbatchOptions = {"time": "24:00:00", "requeue": True}
    if "cpus_per_gpu" not in overrides:
        defaults["cpus_per_task"] = str(worker_count)
    if not overrides.keys() & {"mem_per_cpu", "mem_per_gpu"}:
        defaults["mem"] = f"{math.ceil(estimate_host_bytes(run, worker_count, settings.device == 'cpu') / 2**30)}G"
    if settings.device != "cpu" and not any(name.startswith("gpus") for name in overrides):
        defaults["gres"] = f"gpu:{settings.devices}"
    return defaults | overrides


def query_job_states() -> dict[str, str]:
    """The state of each of this user's sweep jobs in the queue, by job id."""
    command = ["squeue", "--noheader", "--all", "--array", f"--user={os.getuid()}", f"--name={JOB_NAME}"]
    # Variables such as SQUEUE_PARTITION would hide jobs, which would then be submitted again.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    result = subprocess.run([*command, "--format=%i %T"], capture_output=True, text=True, env=environment)
    if result.returncode:
        raise Stop(f"squeue failed: {result.stderr.strip()}")
    return dict(line.split() for line in result.stdout.splitlines())


def check_slurm_requirements(output_directory: Path) -> None:
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise Refusal("submitit is not installed. Run pip install '.[slurm]' in the checkout.") from None
    if not shutil.which("sbatch"):
        raise Refusal("sbatch is not on the PATH. Run this on a Slurm login node, or remove --slurm.")
    if set(str(path := output_directory.absolute())) & set("%\\\n'\""):
        raise Refusal(f"Slurm would misinterpret the %, backslash or quote in {path}. Choose another --out.")


def submit_jobs(runs: list[SweepRun], request: SweepRequest, progress: SweepProgress, cluster: str = "slurm") -> None:
    """Submits a job for each run, unless its previous job is still in the queue."""
    import submitit

    job_directory = _get_job_directory(request)
    job_directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(job_directory / ".lock"):  # so that concurrent commands submit each run once
        job_states = query_job_states()
        runs_by_options: dict[str, list[SweepRun]] = defaultdict(list)  # The jobs of an array share their options.
        for run in runs:
            id_path = _get_job_id_path(run)
            if id_path.exists() and (job_id := json.loads(id_path.read_bytes())) in job_states:
                run.status, run.job_id = "submitted", job_id
            else:
                runs_by_options[json.dumps(resolve_sbatch_options(run, request.sbatch_options))].append(run)
        if queued_count := sum(run.status == "submitted" for run in runs):
            progress.print_message(f"Already in Slurm's queue: {queued_count}.")

        for options, matching_runs in runs_by_options.items():
            executor = submitit.AutoExecutor(job_directory, cluster, slurm_max_num_timeout=_MAX_REQUEUE_COUNT)
            executor.update_parameters(
                name=JOB_NAME,
                stderr_to_stdout=True,
                slurm_signal_delay_s=_SIGNAL_DELAY_SECONDS,
                slurm_array_parallelism=request.max_parallel or _MAX_ARRAY_SIZE,
                # In Slurm 22.05, srun does not inherit the job's CPU count.
                slurm_setup=['export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}"'],
                slurm_additional_parameters=json.loads(options) | {"ntasks": 1},
            )
            for array_runs in itertools.batched(matching_runs, _MAX_ARRAY_SIZE):
                try:
                    jobs = executor.submit_array([_make_job(run, request.sbatch_options) for run in array_runs])
                except submitit.core.utils.FailedJobError as error:
                    for run in array_runs:
                        run.set_status("failed", f"Slurm rejected the job. {str(error).strip()}")
                    continue
                for run, job in zip(array_runs, jobs, strict=True):
                    run.status, run.job_id = "submitted", job.job_id
                    write_json(_get_job_id_path(run), run.job_id)
                progress.print_message(f"Submitted {len(jobs)} as Slurm job {jobs[0].job_id.partition('_')[0]}.")


def wait_for_jobs(runs: list[SweepRun], request: SweepRequest, progress: SweepProgress, signals: list[int]) -> None:
    """Returns when every job has left the queue, or at the first of `signals`. The jobs continue without it."""
    start_time, next_poll_time = time.monotonic(), 0.0
    missing_job_ids: set[str | None] = set()
    while (queued_runs := [run for run in runs if run.status in QUEUED_STATUSES]) and not signals:
        if (now := time.monotonic()) >= next_poll_time:
            next_poll_time = now + min(max(2, (now - start_time) / 20), _MAX_QUEUE_POLL_SECONDS)
            with contextlib.suppress(Stop):  # A failed squeue is retried at the next poll.
                job_states = query_job_states()
                for run in queued_runs:
                    previous_status, was_missing = run.status, run.job_id in missing_job_ids
                    _update_status(run, job_states, _get_job_directory(request), was_missing)
                    if run.status != previous_status:
                        progress.print_status(run, "again" if run.status == "submitted" else "")
                missing_job_ids = {run.job_id for run in queued_runs if run.job_id not in job_states}
        progress.refresh()
        time.sleep(POLL_SECONDS)


def _count_workers(run: SweepRun, overrides: SbatchOptions) -> int:
    """A job cannot detect its own core count on a cluster that does not set CPU affinity."""
    cpu_count = str(overrides.get("cpus_per_task"))
    return run.settings.workers or max(1, int(cpu_count) if cpu_count.isdecimal() else _DEFAULT_CPU_COUNT)


def _make_job(run: SweepRun, overrides: SbatchOptions) -> Callable[[], None]:
    from simgrl_jax.sweeps.job import Job  # imports submitit, which is optional

    config = dataclasses.replace(run.config, workers=_count_workers(run, overrides))
    return Job(config, capture_parent_state(config), run.log_path)


def _update_status(run: SweepRun, job_states: dict[str, str], job_directory: Path, was_missing: bool) -> None:
    """A shared file system may delay a job's result file, so the run fails only if the job `was_missing` before."""
    from simgrl_jax.sweeps.job import get_result_path

    assert run.job_id
    if run.job_id in job_states:
        if (state := job_states[run.job_id]) != "COMPLETING":
            run.status = "running" if state == "RUNNING" else "submitted"
    elif (result_path := get_result_path(job_directory, run.job_id)).exists():
        run.set_status(*json.loads(result_path.read_bytes()))
    elif was_missing:
        log_path = job_directory / f"{run.job_id}_0_log.out"
        hint = f"See {log_path}." if log_path.exists() else f"It was canceled, or cannot write to {job_directory}."
        run.set_status("failed", f"Slurm job {run.job_id} ended before its run did. {hint}")


def _get_job_directory(request: SweepRequest) -> Path:
    return request.output_directory / "logs" / "slurm"


def _get_job_id_path(run: SweepRun) -> Path:
    return run.log_path.with_suffix(".job")
