"""Defers SIGINT, SIGTERM and SIGHUP until the run can save a checkpoint."""

import contextlib
import os
import select
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    """Within its block, the first signal only sets `received`, and a second SIGINT or SIGTERM terminates the process.

    SIGHUP never counts as one of those two: a closed terminal sends it more than once, and a logout adds SIGTERM.
    """

    def __init__(self) -> None:
        self.received = 0
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Only it can set signal handlers.
            self._previous_handlers = {number: signal.signal(number, self._record_signal) for number in _SIGNALS}
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
                self._previous_handlers[signal.SIGHUP] = signal.signal(signal.SIGHUP, self._handle_hangup)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def suspend(self) -> Iterator[None]:
        """Restores the previous signal handlers within its block."""
        self.__exit__()
        yield
        self.__enter__()

    def _record_signal(self, number: int, frame: object) -> None:
        self.received = number
        for each in _SIGNALS:
            signal.signal(each, signal.SIG_DFL)

    def _handle_hangup(self, number: int, frame: object) -> None:
        self.received = self.received or number
        discard_disconnected_output()


def discard_disconnected_output() -> None:
    """Redirects stdout and stderr to the null device if their terminal or pipe is closed, where writes would raise."""
    poller = select.poll()
    for descriptor in (1, 2):
        poller.register(descriptor, select.POLLHUP | select.POLLERR)
    for descriptor, events in poller.poll(0):
        if events & (select.POLLHUP | select.POLLERR):
            null_descriptor = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null_descriptor, descriptor)
            os.close(null_descriptor)


def exit_with_signal(number: int) -> NoReturn:
    """Exits with the status of a process that the signal `number` terminated."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
