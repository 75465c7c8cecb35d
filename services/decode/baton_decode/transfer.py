"""One transfer, from the side that judges it."""

import time
import uuid

from baton_engine.intake import Cache, Intake
from baton_engine.sequence import Sequence
from baton_wire.verdict import MismatchPolicy


class Transfer(Intake):
    def __init__(self, sequence: Sequence, end: int, cache: Cache, policy: MismatchPolicy) -> None:
        super().__init__(uuid.uuid4().hex, sequence, end, cache, policy)
        self.asked = time.monotonic()
        self.held_up = self.asked  # when blocks last came that its offer may be queued behind
        self.sender: bytes | None = None
