"""Tells a hung thread from a slow one, by its CPU time. It watches a worker's steps, and its vision tower.

No timeout could, since some step on some host takes longer. But a slow step uses CPU time, and one that is
deadlocked, or stuck reading a lost disk, uses none. A step that spins for ever passes for slow.
"""

import threading
import time


class Watchdog:
    """Watches one thread. It counts checks, not seconds, so a paused process is not hung."""

    def __init__(self, thread: threading.Thread) -> None:
        find_clock = getattr(time, "pthread_getcpuclockid", None)  # macOS has none
        self._clock: int | None = find_clock(thread.ident) if find_clock else None
        self._cpu_ns = 0
        self._num_idle_checks = 0

    def is_making_progress(self, max_idle_checks: int) -> bool:
        """Check whether the thread has used any CPU time over the last so many checks."""
        if self._clock is None:
            return True
        previous, self._cpu_ns = self._cpu_ns, time.clock_gettime_ns(self._clock)
        self._num_idle_checks = self._num_idle_checks + 1 if self._cpu_ns == previous else 0
        return self._num_idle_checks < max_idle_checks
