"""Runs file-system calls in the background, on the assumption that any of them may never return.

`ThreadPoolExecutor` will not do: the interpreter joins its threads at exit, and it cannot replace one.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_STUCK_SECONDS = 1.0  # doubles with each thread that is still stuck
MAX_STUCK_THREADS = 16
_BRIEF_WAIT_SECONDS = 0.002
_IDLE_SECONDS = 5.0  # after which a thread ends, so that none outlives its engine


class DiskJob(Generic[T]):
    """A generator that yields after each disk operation, so that it can be timed and cancelled there."""

    def __init__(self, operations: Generator[T | None], allowed_seconds: float) -> None:
        self.operations = operations
        self.allowed_seconds = allowed_seconds  # for each operation
        self.results: list[T] = []  # what it has yielded so far, apart from None
        self.error: Exception | None = None
        self.started = False
        self.finished = threading.Event()

    @property
    def done(self) -> bool:
        return self.finished.is_set()


def one_operation(call: Callable[..., T], *arguments: object) -> Generator[T]:
    yield call(*arguments)


def wait_briefly(jobs: Iterable[DiskJob[Any]]) -> None:
    """Wait up to 2 ms in all, which is enough for a healthy disk to answer before the next step."""
    deadline = time.monotonic() + _BRIEF_WAIT_SECONDS
    for job in jobs:
        job.finished.wait(max(0.0, deadline - time.monotonic()))


class IOThread:
    """A queue of jobs, and the daemon thread that runs them. No method waits for the disk."""

    def __init__(self, name: str, job_finished: threading.Event, *, round_robin: bool = False) -> None:
        """With `round_robin`, jobs take turns after each operation. Otherwise they run in order."""
        self._name = name
        self._job_finished = job_finished
        self._round_robin = round_robin
        self._changed = threading.Condition()  # never held during an operation
        self._queue: deque[DiskJob[Any]] = deque()
        self._running: tuple[DiskJob[Any], float] | None = None  # the job, and when its operation began
        self._lag_seconds = 0.0
        self._num_stuck_threads = 0
        self._thread: threading.Thread | None = None

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
        self._thread.start()

    def submit(self, operations: Generator[T | None], allowed_seconds: float = 0.0) -> DiskJob[T]:
        job = DiskJob(operations, allowed_seconds)
        with self._changed:
            self._queue.append(job)
            self._changed.notify()
            if self._thread is None:
                self._start_thread()
        return job

    def cancel(self, job: DiskJob[Any]) -> None:
        """Start no further operation of the job. One that is under way cannot be stopped."""
        with self._changed:
            job.finished.set()
            # A job that has started may have a directory open, so it stays queued for the thread to close.
            if not job.started and job in self._queue:
                self._queue.remove(job)

    @property
    def busy_seconds(self) -> float:
        """How long the operation that is under way has taken so far."""
        running = self._running
        return time.monotonic() - running[1] if running else 0.0

    @property
    def lag_seconds(self) -> float:
        """How far the operations have fallen behind the time allowed for them. Quick ones make up for it."""
        with self._changed:
            allowed = self._running[0].allowed_seconds if self._running else 0.0
            return self._lag_seconds + max(0.0, self.busy_seconds - allowed)

    def reset_lag(self) -> None:
        with self._changed:
            self._lag_seconds = 0.0

    def replace_if_stuck(self) -> None:
        """Fail a job whose operation does not return, and leave the queue to a new thread."""
        with self._changed:
            if self._running is None or self._num_stuck_threads == MAX_STUCK_THREADS:
                return
            job, _ = self._running
            if self.busy_seconds > job.allowed_seconds + _STUCK_SECONDS * 2**self._num_stuck_threads:
                self._end_operation(job, TimeoutError("the disk does not answer"))
                self._num_stuck_threads += 1
                self._start_thread()

    def _run(self) -> None:
        while self._run_operation():  # a call, so that no local keeps a payload while the thread waits
            pass

    def _run_operation(self) -> bool:
        """Run the next job's next operation. Return False if this thread is idle or was replaced."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._queue, _IDLE_SECONDS):
                self._thread = None
                return False
            job = self._queue.popleft()
            job.started, self._running = True, (job, time.monotonic())
        result, end = None, None
        try:
            if job.done:
                job.operations.close()
            result = next(job.operations)
        except Exception as error:
            end = error.with_traceback(None)  # a traceback would keep the payload until a collection
        with self._changed:
            if self._thread is not threading.current_thread():
                self._num_stuck_threads -= 1
                return False
            if result is not None:
                job.results.append(result)
            self._end_operation(job, end)
        return True

    def _end_operation(self, job: DiskJob[Any], end: Exception | None) -> None:
        is_exhausted = isinstance(end, StopIteration)
        if not is_exhausted:
            self._lag_seconds = max(0.0, self._lag_seconds + self.busy_seconds - job.allowed_seconds)
        self._running = None
        if end is not None:
            job.error = None if is_exhausted else end
            job.finished.set()
            self._job_finished.set()
        else:
            self._queue.insert(len(self._queue) if self._round_robin else 0, job)
