"""Finds the sequence that makes a step raise an exception, so that it fails alone.

The sequences of such a step become suspects, in two halves. Steps then take turns among the halves and the
other sequences, and a half that raises again is halved again. Rows are independent, so no bit changes.
"""

from itertools import count
from typing import NamedTuple

from baton_engine.batch import Status
from baton_engine.sequence import Sequence


class _Suspicion(NamedTuple):
    half: int
    cleared_at: int  # the number of computed tokens at which it has passed the chunk that raised


class FaultIsolation:
    def __init__(self) -> None:
        self._suspects: dict[Sequence, _Suspicion] = {}
        self._halves = count(1)

    @property
    def is_active(self) -> bool:
        """While it is, steps do not overlap and carry no drafts, so that an exception has only one cause."""
        return bool(self._suspects)

    def is_suspect(self, sequence: Sequence) -> bool:
        return sequence in self._suspects

    def suspect(self, chunk_ends: dict[Sequence, int]) -> None:
        """Divide the sequences of a step that raised into two new halves."""
        sequences = list(chunk_ends)
        for half in sequences[::2], sequences[1::2]:
            number = next(self._halves)
            self._suspects |= {sequence: _Suspicion(number, chunk_ends[sequence]) for sequence in half}

    def select(self, ready: list[Sequence]) -> list[Sequence]:
        """Return the ready sequences that may share a step with the one that has waited longest."""
        self._suspects = {
            sequence: suspicion
            for sequence, suspicion in self._suspects.items()
            if sequence.status != Status.ENDED and sequence.num_computed_tokens < suspicion.cleared_at
        }
        halves = {
            sequence: self._suspects[sequence].half if sequence in self._suspects else 0 for sequence in ready
        }
        longest_waiting = min(ready, key=lambda sequence: sequence.last_step)
        return [sequence for sequence in ready if halves[sequence] == halves[longest_waiting]]
