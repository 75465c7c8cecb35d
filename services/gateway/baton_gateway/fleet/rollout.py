"""Chooses the one fingerprint that new requests get. Decode workers with another one stand by.

The choice moves to a fingerprint that has more ready workers, so a rolling update switches once, halfway
through. It returns to the previous fingerprint only when the current one has no ready worker left.

Gateways agree through the workers: each sends its numbered choice in its pings, and adopts the latest one
that the heartbeats bring back.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from baton_gateway.fleet.worker import RemoteWorker
from baton_wire.messages import Served

_MAX_NUMBER = 2**63  # so that a heartbeat cannot make the next choice's number too large to encode


class Rollout:
    def __init__(self, restart_seconds: float, is_required: Callable[[str], bool] | None):
        """Crashed workers get `restart_seconds` to come back before the previous fingerprint is served."""
        self.served = Served()
        self._restart_seconds = restart_seconds
        self._is_required = is_required
        self._last_ready = -math.inf  # when the served fingerprint last had a ready worker

    def allow_return(self) -> None:
        """Let the previous fingerprint be chosen again at once, as when an update brings its weights back."""
        self.served = replace(self.served, previous="")

    def update(self, decodes: Sequence[RemoteWorker], *, all_heard: bool) -> None:
        """Revise the choice. Until every worker has been heard from, only adopt another gateway's."""
        ready = Counter(worker.fingerprint or "" for worker in decodes if worker.is_ready)
        if self._is_required:  # its number stays 0, which no other gateway follows
            self.served = Served(0, next(filter(self._is_required, ready), self.served.fingerprint))
            return
        reported = [worker.heartbeat.served for worker in decodes if worker.heartbeat]
        adoptable = [each for each in reported if each.number and each.fingerprint in ready]
        self.served = max([self.served, *adoptable])
        if all_heard and (successor := self._successor(ready, decodes)):
            latest = max([self.served, *reported])
            number = min(latest.number + 1, _MAX_NUMBER)
            self.served = Served(number, successor, self.served.fingerprint or latest.fingerprint)
        if self.served.fingerprint in ready:
            self._last_ready = time.monotonic()

    def _successor(self, ready: Counter[str], decodes: Sequence[RemoteWorker]) -> str | None:
        current, previous = self.served.fingerprint, self.served.previous
        larger = [each for each in ready if ready[each] > ready[current] and each != previous]
        if larger:
            return max(larger, key=lambda each: (ready[each], each))
        if current in ready or previous not in ready:
            return None
        draining = any(worker.fingerprint == current for worker in decodes)  # a deliberate rollback
        return previous if draining or time.monotonic() - self._last_ready >= self._restart_seconds else None
