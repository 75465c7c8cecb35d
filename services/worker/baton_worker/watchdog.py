"""Tells a hung step from a slow one.

No deadline could: some step on some host takes longer. But a slow step uses processor time, and one that is
deadlocked, or stuck in a read from a lost disk, uses none. A step that spins for ever passes for slow.
"""

import threading
import time


class Watchdog:
    """Of the thread that creates it. Patience is counted in checks, so a paused process uses up none."""

    def __init__(self, patience: int) -> None:
        find_clock = getattr(time, "pthread_getcpuclockid", None)  # macOS has none
        self._clock: int | None = find_clock(threading.get_ident()) if find_clock else None
        self._patience = patience
        self._used = 0
        self._still = 0

    def is_making_progress(self) -> bool:
        if self._clock is None:
            return True
        used = time.clock_gettime_ns(self._clock)
        self._still = self._still + 1 if used == self._used else 0
        self._used = used
        return self._still < self._patience
