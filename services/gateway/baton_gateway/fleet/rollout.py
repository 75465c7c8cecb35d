"""Chooses the one fingerprint that new requests get. Decode workers with another one stand by.

The choice moves to a fingerprint that has more ready workers, so a rolling update moves once, when it is
half done. It goes back to the one that it has just left only when its own workers are gone.

Gateways agree through the workers: each sends its choice in its pings, and follows the latest one that the
heartbeats bring back.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence

from baton_gateway.fleet.worker import RemoteWorker
from baton_wire.messages import Served

_MAX_CHOICES = 2**63  # so that no number in a heartbeat makes the next one too large to send


class Rollout:
    def __init__(self, restart_seconds: float, is_required: Callable[[str], bool] | None):
        """Crashed workers get `restart_seconds` to return before the choice goes back."""
        self.served = Served()
        self._restart_seconds = restart_seconds
        self._is_required = is_required
        self._last_ready = -math.inf  # when the served fingerprint last had a ready worker

    def update(self, decodes: Sequence[RemoteWorker], *, all_heard: bool) -> None:
        """Until all workers have been heard, only another gateway's choice is taken."""
        ready = Counter(worker.fingerprint or "" for worker in decodes if worker.is_ready)
        if self._is_required:  # its number stays 0, which no other gateway follows
            self.served = Served(0, next(filter(self._is_required, ready), self.served.fingerprint))
            return
        heard = [worker.heartbeat.served for worker in decodes if worker.heartbeat]
        self.served = max([self.served, *(one for one in heard if one.number and one.fingerprint in ready)])
        if all_heard and (successor := self._successor(ready, decodes)):
            latest = max([self.served, *heard])
            number = min(latest.number + 1, _MAX_CHOICES)
            self.served = Served(number, successor, self.served.fingerprint or latest.fingerprint)
        if self.served.fingerprint in ready:
            self._last_ready = time.monotonic()

    def _successor(self, ready: Counter[str], decodes: Sequence[RemoteWorker]) -> str | None:
        current, previous = self.served.fingerprint, self.served.previous
        larger = [one for one in ready if ready[one] > ready[current] and one != previous]
        if larger:
            return max(larger, key=lambda one: (ready[one], one))
        if current in ready or previous not in ready:
            return None
        draining = any(worker.fingerprint == current for worker in decodes)  # on purpose: a rollback
        return previous if draining or time.monotonic() - self._last_ready >= self._restart_seconds else None
