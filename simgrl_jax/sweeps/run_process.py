"""One run as a child process. It saves and exits on any number of stop signals, or when its parent exits."""

import contextlib
import dataclasses
import functools
import os
import pickle
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

import simgrl_jax
from simgrl_jax import commands
from simgrl_jax.config.options import format_options
from simgrl_jax.config.tasks import resolve_task
from simgrl_jax.config.user_config import Config, get_overrides
from simgrl_jax.processes import call_on_parent_exit, describe_exit, get_import_path, make_command
from simgrl_jax.user_code.script import ScriptState, call_with_script, capture_script

STOP_SIGNALS = (signal.SIGHUP, signal.SIGTERM, signal.SIGUSR2)  # submitit has Slurm send SIGUSR2 before the time limit
POLL_SECONDS = 0.2
_LOG_TAIL_BYTES = 8000

ExitStatus = Literal["finished", "interrupted", "failed"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFlags(Config):
    """`Config` as the child parses it from `format_run_flags`: `options` are name=value words."""

    options: tuple[str, ...] = ()


def format_run_flags(config: Config) -> list[str]:
    """The arguments of `experiments.run` that are equivalent to `config`."""
    words = []
    for name, value in (get_overrides(config) | {"run_dir": config.run_dir, "hosts": 1}).items():
        flag = name.replace("_", "-")
        value = tuple(format_options(value)) if isinstance(value, dict) else value
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", *map(str, value)] if isinstance(value, tuple) else [f"--{flag}={value}"]
    return words


class ParentState(NamedTuple):
    """What a run process inherits from the sweep's process, besides its environment variables."""

    import_path: list[str]
    script: ScriptState


def capture_parent_state(config: Config) -> ParentState:
    return ParentState(get_import_path(), capture_script(resolve_task(config.task), config.extension or ""))


class RunProcess:
    """Starts training `config`, and appends the process's output to `log_path`."""

    def __init__(
        self, config: Config, parent_state: ParentState, log_path: Path, environment: Mapping[str, str]
    ) -> None:
        log_path.parent.mkdir(parents=True, exist_ok=True)
        self._log_path, self._was_killed = log_path, False
        self._workers: set[psutil.Process] = set()
        flags = format_run_flags(config)
        with log_path.open("ab", buffering=0) as log, tempfile.TemporaryFile() as script_file, _block_stop_signals():
            pickle.dump(parent_state.script, script_file)
            script_file.seek(0)
            log.write(os.fsencode(f"\n{time.ctime()}\n$ python -m experiments.run {shlex.join(flags)}\n"))
            self._log_offset = log.tell()
            # A new session, so that the terminal's Ctrl-C reaches only the sweep.
            self._process = subprocess.Popen(
                make_command(__name__, [str(os.getpid()), str(script_file.fileno()), *flags], parent_state.import_path),
                env={**environment, "PYTHONUNBUFFERED": "1"},
                cwd=parent_state.script.directory,
                pass_fds=[script_file.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def stop(self, *, kill: bool = False) -> None:
        """Sends SIGTERM, on which the run saves and exits, or SIGKILL."""
        if not self.has_exited():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._workers.update(psutil.Process(self._process.pid).children(recursive=True))
            self._was_killed |= kill
            self._process.send_signal(signal.SIGKILL if kill else signal.SIGTERM)

    def wait(self) -> tuple[ExitStatus, str | None]:
        """The run's status, and its error message if it failed."""
        exit_code = self._process.wait()
        for worker in self._workers:  # A killed run cannot terminate its workers.
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
        if exit_code == 0:
            return "finished", None
        if exit_code in (128 + signal.SIGINT, -signal.SIGINT) or (exit_code < 0 and self._was_killed):
            return "interrupted", None
        log_tail = b""
        with contextlib.suppress(OSError), self._log_path.open("rb") as log:
            log.seek(max(self._log_offset, self._log_path.stat().st_size - _LOG_TAIL_BYTES))
            log_tail = b"\n" + log.read()
        _, separator, message = log_tail.rpartition(b"\nError: ")
        if separator and exit_code > 0:
            return "failed", message.decode(errors="replace").strip()
        return "failed", f"The run {describe_exit(exit_code, log_tail if exit_code > 0 else b'')}"


@contextlib.contextmanager
def _block_stop_signals() -> Iterator[None]:
    """A process that starts within the block inherits the mask, and receives `STOP_SIGNALS` only through `sigwait`.

    A second signal makes a run exit without saving, but a scheduler may signal both the run and its parent, which
    forwards the signal. So the child converts the first into one SIGINT, and leaves all later ones pending.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextlib.contextmanager
def record_signals(*numbers: signal.Signals) -> Iterator[list[int]]:
    """Within the block, these signals are only appended to the yielded list. Only the main thread can set handlers."""
    received: list[int] = []
    numbers = numbers if threading.current_thread() is threading.main_thread() else ()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
        numbers = tuple(number for number in numbers if number != signal.SIGHUP)
    previous = {number: signal.signal(number, lambda number, frame: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _convert_first_signal_to_sigint() -> None:
    signal.sigwait(STOP_SIGNALS)
    os.kill(os.getpid(), signal.SIGINT)


def _train_with_script(script_descriptor: int, flags: RunFlags) -> None:
    from simgrl_jax.distributed.devices import configure_jax  # A Slurm job's own process needs no JAX.

    configure_jax()  # Unpickling an array starts JAX's backend.
    with open(script_descriptor, "rb") as script_file:
        call_with_script(ScriptState.restore, pickle.load(script_file))
    simgrl_jax.train(Config(**vars(flags)))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until the run has state to save
    call_on_parent_exit(int(sys.argv.pop(1)), lambda: os.kill(os.getpid(), signal.SIGTERM))
    threading.Thread(target=_convert_first_signal_to_sigint, daemon=True).start()
    commands.run_command(RunFlags, functools.partial(_train_with_script, int(sys.argv.pop(1))), "experiments.run")
