"""Tells a hung step from a slow one, by the CPU time of its thread.

No timeout could, since some step on some host takes longer. But a slow step uses CPU time, and one that is
deadlocked, or stuck reading a lost disk, uses none. A step that spins for ever passes for slow.
"""

import threading
import time


class Watchdog:
    """Watches the thread that creates it. It counts checks, not seconds, so a paused process is not hung."""

    def __init__(self, max_idle_checks: int) -> None:
        find_clock = getattr(time, "pthread_getcpuclockid", None)  # macOS has none
        self._clock: int | None = find_clock(threading.get_ident()) if find_clock else None
        self._max_idle_checks = max_idle_checks
        self._cpu_ns = 0
        self._num_idle_checks = 0

    def is_making_progress(self) -> bool:
        if self._clock is None:
            return True
        previous, self._cpu_ns = self._cpu_ns, time.clock_gettime_ns(self._clock)
        self._num_idle_checks = self._num_idle_checks + 1 if self._cpu_ns == previous else 0
        return self._num_idle_checks < self._max_idle_checks
