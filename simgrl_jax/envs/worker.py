"""A worker process of `EnvPool`: holds some environments, and serves the parent's requests one at a time.

A request is a pickled (method name of `EnvironmentServer`, arguments). The response is a list with a result for each
environment addressed, or the `Refusal` or `Stop` for the parent to raise.
"""

import contextlib
import importlib
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Sequence
from typing import Any

from simgrl_jax.envs.backends.registry import get_backend
from simgrl_jax.envs.interface import LoadRequest
from simgrl_jax.errors import Refusal, Stop
from simgrl_jax.processes import call_on_parent_exit

_GRACE_PERIOD_SECONDS = 2


class EnvironmentServer:
    """The environments of one worker."""

    def __init__(self) -> None:
        self._environments: list[Any] = []
        self._exit_stack = contextlib.ExitStack()

    def load_environments(self, requests: Sequence[LoadRequest]) -> list[None]:
        """Replaces the environments by one for each of `requests`, which may be empty."""
        self.close()
        if requests:
            module = importlib.import_module(get_backend(requests[0].scene.task).worker_module)
            self._environments = module.load_environments(requests, self._exit_stack)
        return [None] * len(requests)

    def call_method(self, method_name: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Calls a method of each of the first `len(arguments)` environments, with its tuple of `arguments`."""
        return [getattr(env, method_name)(*each) for env, each in zip(self._environments, arguments, strict=False)]

    def close(self) -> None:
        self._environments = []
        self._exit_stack.close()


def serve_requests(connection: socket.socket) -> None:
    """Serves requests until the parent closes `connection`."""
    with contextlib.closing(EnvironmentServer()) as server, contextlib.suppress(EOFError, ConnectionError):
        reader = connection.makefile("rb")
        while True:
            method_name, arguments = pickle.load(reader)
            try:
                response = getattr(server, method_name)(*arguments)
            except (Refusal, Stop) as error:
                response = error
            except Exception as error:
                response = Stop(f"An environment worker raised {type(error).__name__}: {error}")
                response.add_note(traceback.format_exc())
            connection.sendall(pickle.dumps(response, pickle.HIGHEST_PROTOCOL))


def _exit_after_grace_period() -> None:
    """Terminates a worker whose main thread is blocked, and so does not detect the closed connection."""
    time.sleep(_GRACE_PERIOD_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    # Schedulers signal every process of a job, and the parent needs its workers to save a last checkpoint.
    for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    socket_descriptor, parent_process_id = map(int, sys.argv[1:])
    call_on_parent_exit(parent_process_id, _exit_after_grace_period)
    serve_requests(socket.socket(fileno=socket_descriptor))
