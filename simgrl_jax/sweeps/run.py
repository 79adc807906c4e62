"""`sweep`: validates the request, trains every unfinished run, and prints a summary."""

import shlex
import signal
from pathlib import Path

from rich.filesize import decimal as format_bytes

from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import count_directory_bytes, get_free_disk_bytes
from simgrl_jax.sweeps import slurm
from simgrl_jax.sweeps.config import SweepConfig, SweepRequest, read_request
from simgrl_jax.sweeps.device_discovery import Machine, inspect_machine
from simgrl_jax.sweeps.display import (
    SweepProgress,
    format_failures,
    format_resource_table,
    format_result_table,
    format_status_counts,
)
from simgrl_jax.sweeps.local import run_locally
from simgrl_jax.sweeps.plan import SweepRun, find_missing_data, plan_runs
from simgrl_jax.sweeps.resource_allocation import count_parallel_runs
from simgrl_jax.sweeps.run_process import record_signals
from simgrl_jax.sweeps.sbatch_options import format_sbatch_flags


def sweep(config: SweepConfig) -> list[SweepRun]:
    """The equivalent of `python -m experiments.sweep`. A second call skips the finished runs and resumes the others.

    A failed run raises no exception. It has the status "failed" and an `error`.

    Raises:
        Refusal: Before any run starts, for an invalid setting or sweep file, or a missing device.
    """
    request = read_request(config)
    if config.slurm and not config.dry_run:
        slurm.check_slurm_requirements(request.output_directory)
    device = request.runs[0][1].device or "auto"
    machine = None if config.slurm else inspect_machine(device)
    runs = plan_runs(request, "small" if (machine.platform if machine else device) == "cpu" else "full")
    waiting_runs = [run for run in runs if run.status == "waiting"]
    parallel_count = count_parallel_runs(waiting_runs, machine, request.max_parallel) if machine else 0

    with SweepProgress(runs) as progress:
        if config.dry_run:
            progress.print_message("\n".join([format_resource_table(runs), *format_failures(runs)]))
        if waiting_runs or config.dry_run:
            progress.print_message(f"{format_status_counts(runs)}.")
        if waiting_runs:
            progress.print_message("\n".join(_describe_schedule(waiting_runs, request, machine, parallel_count)))
        if config.dry_run:
            return runs

        with record_signals(signal.SIGHUP, signal.SIGINT, signal.SIGTERM) as signals:
            if waiting_runs:
                _make_log_directory(request.output_directory)
                if machine:
                    run_locally(waiting_runs, machine, parallel_count, progress, signals)
                else:
                    slurm.submit_jobs(waiting_runs, request, progress)
                    slurm.wait_for_jobs(waiting_runs if config.wait else [], request, progress, signals)
        summary = ["", format_result_table(runs), *format_failures(runs), f"{format_status_counts(runs)}."]
        progress.print_message("\n".join([*summary, _format_next_step_hint(runs, request)]))
    if signals:
        raise KeyboardInterrupt if signals[0] == signal.SIGINT else SystemExit(128 + signals[0])
    return runs


def _make_log_directory(output_directory: Path) -> None:
    try:
        (output_directory / "logs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"Cannot write to {output_directory}: {error.strerror}. Choose another --out.") from None


def _describe_schedule(
    runs: list[SweepRun], request: SweepRequest, machine: Machine | None, parallel_count: int
) -> list[str]:
    """Where `runs` will execute, with warnings about disk space and missing data."""
    if machine:
        devices = f"{len(machine.gpu_bytes)} x gpu" if machine.gpu_bytes else f"the {machine.platform}"
        lines = [f"Up to {parallel_count} at a time on {devices}, with {machine.core_count} cores."]
    else:
        requested_options = (slurm.resolve_sbatch_options(run, request.sbatch_options) for run in runs)
        lines = list(dict.fromkeys(f"sbatch options: {format_sbatch_flags(each)}" for each in requested_options))
    required_bytes = sum(map(_estimate_remaining_disk_bytes, runs))
    free_bytes = get_free_disk_bytes(request.output_directory)
    lines.append(
        f"The runs need up to {format_bytes(required_bytes)} more under {request.output_directory}, where "
        f"{format_bytes(free_bytes)} is free."
    )
    if required_bytes > free_bytes:
        lines.append("Warning: the free disk space is insufficient. You can delete a finished run's checkpoints.")
    return lines + [f"Warning: {message}" for message in find_missing_data(runs)]


def _estimate_remaining_disk_bytes(run: SweepRun) -> int:
    try:
        return max(0, run.resources.disk_bytes - count_directory_bytes(run.run_dir))
    except OSError:  # An active Slurm job is deleting old checkpoints.
        return run.resources.disk_bytes


def _format_next_step_hint(runs: list[SweepRun], request: SweepRequest) -> str:
    queued_runs = [run for run in runs if run.status in slurm.QUEUED_STATUSES]
    if array_ids := sorted({run.job_id.partition("_")[0] for run in queued_runs if run.job_id}):
        return f"The jobs continue. The same command monitors them, and scancel {' '.join(array_ids)} cancels them."
    if any(run.status != "finished" for run in runs):
        return "The same command resumes the unfinished runs."
    return f"Next: python -m experiments.report {shlex.quote(str(request.output_directory))}"
