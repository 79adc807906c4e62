"""Runs disk writes on a background thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

MAX_PENDING_JOBS = 3  # Each job holds a copy of its data, so a slow disk must block the run.


class AsyncWriter:
    """Runs jobs in order on one thread. If one fails, later jobs are skipped and the next call raises its error."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()

    def submit(self, job: Callable[[], None]) -> None:
        self.check_jobs(MAX_PENDING_JOBS - 1)
        previous = self._pending[-1] if self._pending else None

        def run_job() -> None:
            if previous:
                previous.result()
            job()

        self._pending.append(self._executor.submit(run_job))

    def check_jobs(self, max_pending: int = MAX_PENDING_JOBS) -> None:
        """Waits until at most `max_pending` jobs are unfinished. Raises the error of a failed job."""
        while self._pending and (len(self._pending) > max_pending or self._pending[0].done()):
            self._pending[0].result()
            self._pending.popleft()

    def close(self) -> None:
        """Waits for the pending jobs, without raising their errors."""
        self._executor.shutdown()
