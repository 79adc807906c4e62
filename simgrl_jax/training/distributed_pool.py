"""The training environments. Each host steps an equal shard of them, and receives the results of all."""

import json
from collections.abc import Sequence

import numpy as np

from simgrl_jax.distributed.hosts import Hosts
from simgrl_jax.envs.interface import EnvInfo, Scene, Snapshot
from simgrl_jax.envs.modes import Seed
from simgrl_jax.envs.pool import BatchedStepResult, EnvPool


class DistributedPool:
    """The methods of `EnvPool` that training uses, over all hosts' environments, ordered by host index."""

    def __init__(self, pool: EnvPool, hosts: Hosts, env_count: int) -> None:
        self._pool, self._hosts = pool, hosts
        shard_size = env_count // hosts.count
        self._local_shard = slice(hosts.index * shard_size, (hosts.index + 1) * shard_size)
        self._send_error: Exception | None = None

    def load(self, scene: Scene, seeds: Sequence[Seed]) -> EnvInfo:
        return self._hosts.run_on_all_hosts(lambda: self._pool.load(scene, seeds[self._local_shard]))

    def reset(self) -> np.ndarray:
        return np.concatenate(self._hosts.gather_results(self._pool.reset))

    def send(self, actions: np.ndarray) -> None:
        try:
            self._pool.send(actions[self._local_shard])
        except RuntimeError as error:  # Raised on all hosts in `receive`, which saves a collective per step.
            self._send_error = error

    def receive(self) -> BatchedStepResult:
        def receive_local_shard() -> list[np.ndarray]:
            if self._send_error:
                raise self._send_error
            return list(self._pool.receive())

        return BatchedStepResult(
            *map(np.concatenate, zip(*self._hosts.gather_results(receive_local_shard), strict=True))
        )

    def snapshot(self) -> list[Snapshot]:
        shards = self._hosts.gather_results(lambda: json.dumps(self._pool.snapshot()))
        return [snapshot for shard in shards for snapshot in json.loads(shard)]

    def restore(self, snapshot: Sequence[Snapshot]) -> None:
        self._hosts.run_on_all_hosts(lambda: self._pool.restore(snapshot[self._local_shard]))
