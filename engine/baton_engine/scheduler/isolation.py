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

    def blame(self, chunk_ends: dict[Sequence, int]) -> Sequence | None:
        """Take note of a step that raised. Return the culprit if it was a suspect, and ran alone."""
        sequences = list(chunk_ends)
        if len(sequences) == 1 and sequences[0] in self._suspects:
            return sequences[0]
        for half in sequences[::2], sequences[1::2]:
            number = next(self._halves)
            self._suspects |= {sequence: _Suspicion(number, chunk_ends[sequence]) for sequence in half}
        return None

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
