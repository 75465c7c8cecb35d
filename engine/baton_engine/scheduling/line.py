"""A worker's sequences by request: which of them wait, and which hold blocks."""

from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from baton_engine.sequence import Prompt, Sequence, State


@dataclass(eq=False, slots=True)
class Request:
    """What a worker is shared among. All background sequences together count as one request."""

    arrival: int
    background: bool
    waiting: dict[Prompt, list[Sequence]] = field(default_factory=dict)  # each list oldest first
    resident: dict[Sequence, None] = field(default_factory=dict)
    last_step: int = 0


def _key(sequence: Sequence) -> str | None:
    return None if sequence.background else sequence.prompt.request


class Line:
    def __init__(self) -> None:
        self.resident: dict[Sequence, Request] = {}  # those that hold blocks
        self.waiting = 0
        self._requests: dict[str | None, Request] = {}
        self._arrivals = count()

    def __iter__(self) -> Iterator[Request]:
        """Oldest first."""
        return iter(self._requests.values())

    @property
    def has_background(self) -> bool:
        return None in self._requests

    def join(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        if _key(sequence) not in self._requests:
            self._requests[_key(sequence)] = Request(sequence.arrival, sequence.background)
        self._queue(sequence)

    def seat(self, sequence: Sequence) -> None:
        request = self._unqueue(sequence)
        request.resident[sequence] = None
        self.resident[sequence] = request
        sequence.state = State.RUNNING

    def unseat(self, sequence: Sequence) -> None:
        del self.resident.pop(sequence).resident[sequence]
        self._queue(sequence)

    def leave(self, sequence: Sequence) -> None:
        request = self._unqueue(sequence)
        sequence.state = State.ENDED
        if not (request.waiting or request.resident):
            del self._requests[_key(sequence)]

    def _queue(self, sequence: Sequence) -> None:
        choices = self._requests[_key(sequence)].waiting.setdefault(sequence.prompt, [])
        insort(choices, sequence, key=lambda choice: choice.arrival)
        sequence.state = State.WAITING
        self.waiting += 1

    def _unqueue(self, sequence: Sequence) -> Request:
        request = self._requests[_key(sequence)]
        request.waiting[sequence.prompt].remove(sequence)
        if not request.waiting[sequence.prompt]:
            del request.waiting[sequence.prompt]
        self.waiting -= 1
        return request
