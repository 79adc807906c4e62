"""Starts child processes, describes their exit, and lets them detect the exit of their parent."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from simgrl_jax.errors import Refusal

# A child has at most one core, so thread pools would only contend. LP is Mesa's software rasterizer.
_SINGLE_THREAD_ENVIRONMENT = {
    "LP_NUM_THREADS": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
}
_CHILD_VARIABLE = "SIMGRL_CHILD_PROCESS"
# A user's environment may import JAX, which must not allocate the parent's accelerator.
_CHILD_ENVIRONMENT = {_CHILD_VARIABLE: "1", "JAX_PLATFORMS": "cpu"}
# `python -m` with a given `sys.path`. PYTHONPATH cannot hold a directory whose name contains a colon.
_BOOTSTRAP_CODE = (
    "import json, runpy, sys; sys.path[:] = json.loads(sys.argv.pop(1)); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)
_PARENT_POLL_SECONDS = 0.25


def start_process(
    module: str, *arguments: str, environment: Mapping[str, str | None], **options: Any
) -> subprocess.Popen[bytes]:
    """Runs `python -m module` with this process's import path, in a new session that does not receive Ctrl-C.

    `environment` overrides the inherited variables and the defaults. A value of None removes the variable.
    """
    variables = {**os.environ, **_SINGLE_THREAD_ENVIRONMENT, **_CHILD_ENVIRONMENT, **environment}
    return subprocess.Popen(
        make_command(module, arguments, get_import_path()),
        env={name: value for name, value in variables.items() if value is not None},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        **options,
    )


def make_command(module: str, arguments: Sequence[str], import_path: Sequence[str]) -> list[str]:
    """The command line that runs `module` as `__main__`, with `import_path` as its `sys.path`."""
    if _CHILD_VARIABLE in os.environ:
        raise Refusal(
            "A child process imported the file that defines the environment or extension, and that started another "
            'run. Put the calls to simgrl_jax in it under `if __name__ == "__main__":`.'
        )
    return [sys.executable, "-P", "-c", _BOOTSTRAP_CODE, json.dumps(list(import_path)), module, *arguments]


def get_import_path() -> list[str]:
    """`sys.path` as this process resolves it, which for a relative entry may predate an `os.chdir`."""
    entries = [entry for entry in sys.path if isinstance(entry, str)]  # Imports ignore other types.
    paths = [Path(getattr(sys.path_importer_cache.get(entry), "path", entry)) for entry in entries]
    paths.append(Path(__file__).parents[1])  # This package may have been imported from an earlier working directory.
    return [str(path.absolute()) for path in paths]


@contextlib.contextmanager
def forbid_children() -> Iterator[None]:
    """Makes `make_command` raise within the block, so that importing an unguarded script cannot recurse."""
    with contextlib.ExitStack() as stack:
        if _CHILD_VARIABLE not in os.environ:
            os.environ[_CHILD_VARIABLE] = "1"
            stack.callback(os.environ.pop, _CHILD_VARIABLE)
        yield


def call_on_parent_exit(parent_process_id: int, callback: Callable[[], object]) -> None:
    """Calls `callback` in a daemon thread once `parent_process_id` is no longer this process's parent.

    The parent passes its own id, because it may exit before the child can call `os.getppid`.
    """

    def poll_parent() -> None:
        while os.getppid() == parent_process_id:
            time.sleep(_PARENT_POLL_SECONDS)
        callback()

    threading.Thread(target=poll_parent, daemon=True).start()


def describe_exit(status: int, output: bytes) -> str:
    """Describes a child's exit `status`, followed by the last line of its `output`."""
    cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    lines = output.decode(errors="replace").strip().splitlines()
    return f"{cause}: {lines[-1]}" if lines else cause
