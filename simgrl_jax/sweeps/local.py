"""The local scheduler: starts each run once the machine has free resources for it."""

import dataclasses
import os
import signal
import time

from simgrl_jax.sweeps.device_discovery import Machine
from simgrl_jax.sweeps.display import SweepProgress
from simgrl_jax.sweeps.plan import SweepRun
from simgrl_jax.sweeps.resource_allocation import (
    ResourceAllocation,
    allocate_resources,
    count_workers,
    make_run_environment,
)
from simgrl_jax.sweeps.run_process import POLL_SECONDS, RunProcess, capture_parent_state


def run_locally(
    runs: list[SweepRun], machine: Machine, parallel_count: int, progress: SweepProgress, signals: list[int]
) -> None:
    """Returns when no run is active. The first of `signals` makes the runs save and exit, and the second kills them."""
    active: dict[RunProcess, tuple[SweepRun, ResourceAllocation]] = {}

    def start_waiting_runs() -> None:
        for run in runs:
            if run.status != "waiting" or signals:
                continue
            allocations = [allocation for _, allocation in active.values()]
            if not (allocation := allocate_resources(run, machine, allocations, parallel_count)):
                continue
            worker_count = count_workers(run, machine, parallel_count) if parallel_count > 1 else run.config.workers
            config = dataclasses.replace(run.config, workers=worker_count)
            try:
                environment = make_run_environment(allocation, machine, os.environ)
                active[RunProcess(config, capture_parent_state(config), run.log_path, environment)] = run, allocation
                run.status = "running"
            except (OSError, UnicodeEncodeError) as error:  # The locale may be unable to encode a flag.
                run.set_status("failed", f"The run could not be started: {error}")
            gpus = ", ".join(map(str, allocation.gpu_indices))
            progress.print_status(run, f"on GPU {gpus}" if gpus else "")

    handled_signal_count = 0
    try:
        start_waiting_runs()
        while active:
            time.sleep(POLL_SECONDS)
            # A closing terminal can send SIGHUP twice, so a repeated SIGHUP does not count.
            signal_count = len(signals) - signals[1:].count(signal.SIGHUP)
            if signal_count > handled_signal_count:
                handled_signal_count, kill = signal_count, signal_count > 1
                for process in active:
                    process.stop(kill=kill)
                progress.print_message(
                    "Killing the runs." if kill else "The runs are saving checkpoints. A second signal kills them."
                )
            for process in [process for process in active if process.has_exited()]:
                run, _ = active.pop(process)
                run.set_status(*process.wait())
                progress.print_status(run)
                start_waiting_runs()
            progress.refresh()
    finally:  # `active` is not empty only after an exception in the scheduler.
        for process in active:
            process.stop()
        for process in active:
            process.wait()
