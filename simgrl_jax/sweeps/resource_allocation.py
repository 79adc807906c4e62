"""Divides a machine's memory, cores and GPUs among concurrent runs."""

import dataclasses
import math
from collections.abc import Collection, Mapping

from simgrl_jax.evaluation.rollout import EPISODE_BATCH_SIZE
from simgrl_jax.sweeps.device_discovery import DEPRECATED_MEMORY_FRACTION_VARIABLE, MEMORY_FRACTION_VARIABLE, Machine
from simgrl_jax.sweeps.plan import SweepRun

# Overheads that `ResourceEstimate` excludes.
_PROCESS_BYTES = 3 * 10**9  # on the host: Python, JAX and the compiler
_DRIVER_BYTES = 5 * 10**9  # on the host: an accelerator's libraries and transfer buffers
_WORKER_BYTES = 4 * 10**8
_CONTEXT_BYTES = 10**9  # on a GPU, outside JAX's allocator
_SCRATCH_BYTES = 2 * 10**9  # within the allocator, for autotuning and fragmentation
_RENDERING_FRACTION = 0.08  # of a GPU's memory, which is allocated to no run


@dataclasses.dataclass(frozen=True)
class ResourceAllocation:
    """The resources that are reserved for an active run."""

    host_bytes: int
    gpu_indices: tuple[int, ...] = ()  # among the GPUs that are visible to the sweep
    runs_per_gpu: int = 1  # The run gets 1 / runs_per_gpu of each of its GPUs.


def estimate_host_bytes(run: SweepRun, worker_count: int, on_cpu: bool) -> int:
    """The host memory of a run with at most `worker_count` workers in each of its two environment pools."""
    settings = run.settings
    evaluation_env_count = (
        min(EPISODE_BATCH_SIZE, max(settings.eval_episodes, settings.final_episodes)) if settings.eval_modes else 0
    )
    total_worker_count = min(worker_count, settings.num_envs) + min(worker_count, evaluation_env_count)
    training_bytes = settings.devices * run.resources.device_bytes if on_cpu else _DRIVER_BYTES
    return _PROCESS_BYTES + total_worker_count * _WORKER_BYTES + training_bytes


def allocate_resources(
    run: SweepRun, machine: Machine, allocations: Collection[ResourceAllocation], parallel_count: int
) -> ResourceAllocation | None:
    """The allocation for `run` in addition to the existing `allocations`, or None if it does not fit.

    An idle machine accepts any run, because a run that is too large fails with its own hint.
    """
    host_bytes = estimate_host_bytes(run, count_workers(run, machine, parallel_count), machine.platform == "cpu")
    total_host_bytes = host_bytes + sum(allocation.host_bytes for allocation in allocations)
    is_full = len(allocations) >= parallel_count or total_host_bytes > machine.free_host_bytes
    if allocations and (is_full or machine.platform == "tpu"):  # One process holds all of a host's TPU chips.
        return None
    if not (gpu_indices := range(len(machine.gpu_bytes))):
        return ResourceAllocation(host_bytes)
    gpu_count = min(run.settings.devices, len(gpu_indices))
    run_bytes = run.resources.device_bytes + _SCRATCH_BYTES + _CONTEXT_BYTES
    max_runs_per_gpu = _get_usable_bytes(min(machine.gpu_bytes)) // run_bytes
    runs_per_gpu = max(1, min(max_runs_per_gpu, math.ceil(parallel_count * gpu_count / len(gpu_indices))))
    loads = [sum(1 / each.runs_per_gpu for each in allocations if index in each.gpu_indices) for index in gpu_indices]
    least_loaded = sorted(gpu_indices, key=loads.__getitem__)[:gpu_count]
    if loads[least_loaded[-1]] + 1 / runs_per_gpu >= 1 + 1e-9:
        return None
    return ResourceAllocation(host_bytes, tuple(sorted(least_loaded)), runs_per_gpu)


def count_parallel_runs(runs: list[SweepRun], machine: Machine, max_parallel: int | None) -> int:
    """How many of `runs` fit on `machine` concurrently, smallest first. The cores are divided by this count."""
    parallel_count = min(max_parallel or machine.default_parallel_count, len(runs))
    allocations: list[ResourceAllocation] = []
    for run in sorted(runs, key=lambda run: run.resources.device_bytes):
        if allocation := allocate_resources(run, machine, allocations, parallel_count):
            allocations.append(allocation)
    return len(allocations)


def count_workers(run: SweepRun, machine: Machine, parallel_count: int) -> int:
    return run.settings.workers or max(1, machine.core_count // parallel_count)


def make_run_environment(
    allocation: ResourceAllocation, machine: Machine, inherited: Mapping[str, str]
) -> dict[str, str]:
    """The `inherited` environment variables, with those that limit a process to `allocation`."""
    environment = dict(inherited)
    if allocation.gpu_indices:
        visible = inherited.get("CUDA_VISIBLE_DEVICES")
        names = [name.strip() for name in visible.split(",")] if visible else range(len(machine.gpu_bytes))
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(str(names[index]) for index in allocation.gpu_indices)
    if allocation.runs_per_gpu > 1:
        # JAX's allocator grows by doubling, so without a limit the first run would take the other runs' memory.
        total_bytes = min(machine.gpu_bytes[index] for index in allocation.gpu_indices)
        allocated_bytes = _get_usable_bytes(total_bytes) / allocation.runs_per_gpu - _CONTEXT_BYTES
        environment.pop(DEPRECATED_MEMORY_FRACTION_VARIABLE, None)
        environment[MEMORY_FRACTION_VARIABLE] = f"{allocated_bytes / total_bytes:.4f}"
    return environment


def _get_usable_bytes(gpu_bytes: int) -> int:
    return int((1 - _RENDERING_FRACTION) * gpu_bytes)
