"""Splits the time to first token into phases, by the gateway's clock, since other hosts' may be off."""

import time
from typing import get_args

from baton_wire.messages import Phase


class Stopwatch:
    def __init__(self, started: float) -> None:
        self._phase: Phase = "queue"
        self._since = started
        self._spent: dict[Phase, float] = dict.fromkeys(get_args(Phase), 0.0)

    def enter(self, phase: Phase) -> None:
        now = time.monotonic()
        self._spent[self._phase] += now - self._since
        self._phase, self._since = phase, now

    def read(self) -> dict[Phase, float]:
        self.enter(self._phase)
        return dict(self._spent)
