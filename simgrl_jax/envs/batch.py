"""The parent process's side of a backend: a batch of loaded environments."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from simgrl_jax.envs.interface import EnvInfo, LoadRequest, Snapshot, StepResult
from simgrl_jax.envs.worker_group import WorkerGroup


class EnvironmentBatch(Protocol):
    """The methods of `Environment`, batched. A call with N items applies to the first N environments."""

    info: EnvInfo

    def __init__(self, workers: WorkerGroup, requests: Sequence[LoadRequest]) -> None:
        """Loads an environment for each of `requests`, replacing those in `workers`."""

    def reset(self, episodes: Sequence[int | None]) -> list[np.ndarray]: ...

    def send(self, actions: np.ndarray) -> None:
        """Starts a step with float32 (N, A) `actions`."""

    def receive(self) -> list[tuple[StepResult, np.ndarray | None]]:
        """Waits for the step. Returns what `Environment.step_with_autoreset` does, for each environment."""

    def snapshot(self, environment_count: int) -> list[Snapshot]: ...

    def restore(self, snapshots: Sequence[Snapshot]) -> list[bool]: ...


class WorkerBatch:
    """An `EnvironmentBatch` that forwards each call to an `Environment` in a worker."""

    def __init__(self, workers: WorkerGroup, requests: Sequence[LoadRequest]) -> None:
        self._workers = workers
        workers.send_load(requests)
        workers.receive_results()
        (self.info,) = workers.call_method("get_info", [()])

    def reset(self, episodes: Sequence[int | None]) -> list[np.ndarray]:
        return self._workers.call_method("reset", [(episode,) for episode in episodes])

    def send(self, actions: np.ndarray) -> None:
        # Lists pickle several times faster than small arrays.
        self._workers.send_call("step_with_autoreset", [(action,) for action in actions.tolist()])

    def receive(self) -> list[tuple[StepResult, np.ndarray | None]]:
        return self._workers.receive_results()

    def snapshot(self, environment_count: int) -> list[Snapshot]:
        return self._workers.call_method("snapshot", [()] * environment_count)

    def restore(self, snapshots: Sequence[Snapshot]) -> list[bool]:
        return self._workers.call_method("restore", [(snapshot,) for snapshot in snapshots])
