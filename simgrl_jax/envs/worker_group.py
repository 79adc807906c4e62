"""The parent's side of the worker processes: starts them, sends them requests, and detects their failure."""

import contextlib
import os
import pickle
import selectors
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from simgrl_jax import processes
from simgrl_jax.envs.interface import LoadRequest
from simgrl_jax.envs.rendering.renderer import Renderer
from simgrl_jax.errors import Refusal, Stop

_EXIT_TIMEOUT_SECONDS = 3.0


class WorkerGroup:
    """A client of each worker's `EnvironmentServer`. Environment i is in worker i mod `worker_count`."""

    def __init__(self, renderer: Renderer, worker_count: int, timeout: float) -> None:
        if worker_count < 1:
            raise Refusal(f"The number of environment workers must be at least 1, not {worker_count}.")
        self._timeout = timeout
        self._workers = [_Worker(renderer.get_worker_environment(index), timeout) for index in range(worker_count)]
        self._selector = selectors.DefaultSelector()
        for index, worker in enumerate(self._workers):
            self._selector.register(worker.socket, selectors.EVENT_READ, index)
        self._pending_indices: set[int] = set()

    @property
    def process_ids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers]

    def close(self) -> None:
        """Disconnects the workers, so that they free their GL contexts and exit. Kills any that do not exit in time."""
        self._selector.close()
        for worker in self._workers:
            worker.disconnect()
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        for worker in self._workers:
            worker.wait_or_kill(deadline)
            worker.log_file.close()

    def send_load(self, requests: Sequence[LoadRequest]) -> None:
        """Starts loading an environment for each of `requests`. A worker that gets none closes its previous ones."""
        self._send_requests("load_environments", (), requests, len(self._workers))

    def send_call(self, method_name: str, arguments: Sequence[tuple[Any, ...]]) -> None:
        """Starts calling a method of the first `len(arguments)` environments, each with its tuple of `arguments`."""
        self._send_requests("call_method", (method_name,), arguments, len(arguments))

    def call_method(self, method_name: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """`send_call`, followed by `receive_results`."""
        self.send_call(method_name, arguments)
        return self.receive_results()

    def receive_results(self) -> list[Any]:
        """Waits for every pending response, and returns the results in the order of the environments."""
        if not self._pending_indices:
            raise RuntimeError("No request is pending. Call load and reset, then send before each receive.")
        responses = {}
        while self._pending_indices:
            events = self._selector.select(self._timeout)
            if not events:
                raise self._workers[min(self._pending_indices)].kill_after_timeout()
            for key, _ in events:
                responses[key.data] = self._workers[key.data].receive()
                self._pending_indices.remove(key.data)
        for _, response in sorted(responses.items()):
            if isinstance(response, Exception):
                raise response
        stride, result_count = len(self._workers), sum(map(len, responses.values()))
        return [responses[index % stride][index // stride] for index in range(result_count)]

    def _send_requests(
        self, server_method: str, shared_arguments: tuple[Any, ...], items: Sequence[Any], worker_count: int
    ) -> None:
        """Sends each of the first `worker_count` workers `shared_arguments` and its shard of `items`."""
        if self._pending_indices:
            raise RuntimeError("Cannot send a request to the workers while a response is pending. Call receive first.")
        for index, worker in enumerate(self._workers[:worker_count]):
            worker.send((server_method, (*shared_arguments, items[index :: len(self._workers)])))
            self._pending_indices.add(index)


class _Worker:
    """One worker process, and the parent's socket to it."""

    def __init__(self, environment: Mapping[str, str], timeout: float) -> None:
        self.socket, child_socket = socket.socketpair()
        self.socket.settimeout(timeout)
        self._reader = self.socket.makefile("rb")
        self.log_file = tempfile.TemporaryFile()  # noqa: SIM115 (`WorkerGroup.close` closes it)
        with child_socket:
            self.process = processes.start_process(
                "simgrl_jax.envs.worker",
                str(child_socket.fileno()),
                str(os.getpid()),
                environment=environment,
                pass_fds=[child_socket.fileno()],
                stdout=self.log_file,
                stderr=self.log_file,
            )

    def send(self, request: object) -> None:
        with self._convert_connection_errors():
            self.socket.sendall(pickle.dumps(request, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        with self._convert_connection_errors():
            return pickle.load(self._reader)

    def kill_after_timeout(self) -> Stop:
        """Kills the process, and returns the error to raise."""
        self.process.kill()
        return Stop(f"Environment worker {self.process.pid} did not respond within {self.socket.gettimeout():g} s.")

    def disconnect(self) -> None:
        self._reader.close()
        self.socket.close()

    def wait_or_kill(self, deadline: float) -> int:
        """Waits for the process until `deadline`, then kills it. Returns its exit status."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(deadline - time.monotonic())
        self.process.kill()
        return self.process.wait()

    @contextlib.contextmanager
    def _convert_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise self.kill_after_timeout() from None
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            status = self.wait_or_kill(time.monotonic() + _EXIT_TIMEOUT_SECONDS)
            self.log_file.seek(0)
            cause = processes.describe_exit(status, self.log_file.read())
            raise Stop(f"Environment worker {self.process.pid} {cause}") from None
