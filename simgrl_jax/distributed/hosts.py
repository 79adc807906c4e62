"""Communication between the processes of a run. With one process, no network connection is opened."""

import dataclasses
import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from simgrl_jax.errors import Refusal, Stop

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Hosts:
    """Every host must make the same calls in the same order. Values are arrays, strings, numbers, lists and dicts."""

    count: int = 1
    index: int = 0

    @property
    def is_primary(self) -> bool:
        """Whether this host writes the run directory, evaluates and prints."""
        return self.index == 0

    def all_gather(self, value: T) -> list[T]:
        """Every host's `value`, ordered by host index."""
        if self.count == 1:
            return [value]
        message = np.frombuffer(serialization.msgpack_serialize([value]), np.uint8)
        try:
            lengths = multihost_utils.process_allgather(np.int32(len(message)))
            # Padded to a power of two, because each distinct length is compiled separately.
            padding = max(4096, 1 << int(lengths.max() - 1).bit_length()) - len(message)
            rows = multihost_utils.process_allgather(np.pad(message, (0, padding)))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise Stop(f"Lost the connection to another host: {error}") from None
        return [
            serialization.msgpack_restore(row[:length].tobytes())[0] for row, length in zip(rows, lengths, strict=True)
        ]

    def gather_results(self, function: Callable[[], T]) -> list[T]:
        """Every host's `function()`. An exception on one host is raised on all hosts, so that none blocks."""
        if self.count == 1:
            return [function()]
        outcome: dict[str, Any]
        try:
            outcome = {"result": function()}
        except Exception as error:
            if not isinstance(error, Refusal | Stop | OSError):
                traceback.print_exc()
            outcome = {"is_refusal": isinstance(error, Refusal), "error_message": f"On host {self.index}: {error}"}
        outcomes = self.all_gather(outcome)
        for failure in (outcome for outcome in outcomes if "error_message" in outcome):
            raise (Refusal if failure["is_refusal"] else Stop)(failure["error_message"])
        return [outcome["result"] for outcome in outcomes]

    def run_on_all_hosts(self, function: Callable[[], T]) -> T:
        """This host's `function()`, which may have any type. Returns after it has succeeded on all hosts."""
        results: list[T] = []
        self.gather_results(lambda: results.append(function()))
        return results[0]

    def run_on_primary_host(self, function: Callable[[], object]) -> None:
        """Calls `function` on the primary host. The other hosts block until it returns."""
        self.run_on_all_hosts(function if self.is_primary else lambda: None)

    def require_same(self, values: dict[str, Any], hint: str) -> None:
        """Raises `Refusal`, ending in `hint`, if an entry of `values` differs between hosts."""
        first, *others = self.all_gather({name: repr(value) for name, value in values.items()})
        for index, other in enumerate(others, 1):
            for name in (name for name in first if first[name] != other.get(name)):
                raise Refusal(f"{name} is {first[name]} on host 0 but {other.get(name)} on host {index}. {hint}")


SINGLE_HOST = Hosts()


def join_hosts(count: int | None, index: int | None, coordinator: str | None, timeout: float) -> Hosts:
    """Connects to the run's other processes, if the arguments, Slurm or a TPU pod specify any."""
    if count == 1 or not (count or jax.distributed.is_initialized() or _is_cluster_job()):
        return SINGLE_HOST

    def connect_hosts() -> Hosts:
        if not jax.distributed.is_initialized():
            jax.config.update("jax_enable_preemption_service", False)  # it would replace the SIGTERM handler
            jax.distributed.initialize(
                coordinator,
                count,
                index,
                local_device_ids=_get_local_gpu_ids(),
                cluster_detection_method="deactivate" if coordinator else None,
                # JAX binds to all interfaces by default, which a loopback coordinator does not need.
                coordinator_bind_address=coordinator if (coordinator or "").startswith("127.") else None,
                initialization_timeout=int(timeout) + 60,  # JAX's own timeout aborts the process
            )
        hosts = Hosts(jax.process_count(), jax.process_index())
        hosts.all_gather(None)
        return hosts

    hint = "Start every host with the same --hosts and --coordinator and its own --host-index, or pass --hosts 1."
    try:
        return call_with_timeout(timeout, connect_hosts, f"The hosts did not all join within {timeout:g} s.")
    except (ValueError, RuntimeError) as error:
        raise Refusal(f"{error} {hint}") from None


def call_with_timeout(timeout_seconds: float, function: Callable[[], T], error_message: str) -> T:
    """Returns `function()`. Raises `Refusal(error_message)` after `timeout_seconds`.

    A collective cannot be canceled, so after a timeout its daemon thread keeps running.
    """
    future: Future[T] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    try:
        return future.result(timeout_seconds)
    except TimeoutError:
        raise Refusal(error_message) from None


def _is_cluster_job() -> bool:
    # JAX sets the first variable where it finds a TPU. A single TPU host may list only itself in the second.
    in_pod = "TPU_ML_PLATFORM" in os.environ and "," in os.environ.get("TPU_WORKER_HOSTNAMES", ",")
    return in_pod or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def _get_local_gpu_ids() -> list[int] | None:
    """All visible GPUs if Slurm allocated them to only this task. Otherwise None: JAX assigns one per task."""
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    has_one_task_per_node = os.environ.get("SLURM_STEP_NUM_TASKS") == os.environ.get("SLURM_STEP_NUM_NODES")
    return (
        list(range(len(visible_ids))) if visible_ids[0] and (has_one_task_per_node or len(visible_ids) == 1) else None
    )
