"""Tells a request that kills its worker from those that were only beside it.

Answers repeat bit for bit, so such a request does it again at the same token, and the others get past
theirs. One that is there at two losses without getting anywhere becomes a *suspect*, and a worker runs one
suspect at a time. If that worker is lost too, the suspect is stopped and nobody else is charged.
"""

from dataclasses import dataclass, field

from baton_gateway.errors import ApiError
from baton_gateway.fleet.generation import Generation, SequenceState

MAX_FAILOVERS = 3
_PROOF_TOKENS = 32  # more than the last steps of a dying worker can have left unsent


@dataclass
class _Record:
    losses: int = 0
    in_a_row: int = 0
    owed: dict[SequenceState, int] = field(default_factory=dict)  # the index that each has to reach


class PoisonRequestDetector:
    def __init__(self) -> None:
        self._records: dict[Generation, _Record] = {}

    def suspects(self, generation: Generation) -> bool:
        return generation in self._records and self._records[generation].in_a_row >= 2

    def charge(self, present: list[Generation]) -> tuple[Generation, ApiError] | None:
        """These were on a worker that was lost. Returns the one to give up, if any."""
        if suspect := next(filter(self.suspects, present), None):
            message = (
                "Three decode workers in a row were lost while they ran this request, so it was stopped."
            )
            return suspect, ApiError(503, message, code="too_many_failovers")
        for generation in present:
            record = self._records.setdefault(generation, _Record())
            record.losses += 1
            record.in_a_row += 1
            record.owed = {
                one: one.next_index + _PROOF_TOKENS for one in generation.sequences if not one.is_done
            }
        # One that kills slowly, as by its use of memory, gets somewhere each time. The largest is likeliest.
        spent = [generation for generation in present if self._records[generation].losses > MAX_FAILOVERS]
        if largest := max(spent, key=lambda generation: generation.num_context_tokens, default=None):
            losses = self._records[largest].losses
            message = f"The request lost its decode worker {losses} times, and was given up."
            return largest, ApiError(503, message, code="too_many_failovers")
        return None

    def note_progress(self, sequence: SequenceState) -> bool:
        """Returns whether that has cleared a suspect."""
        record = self._records.get(sequence.generation)
        if record is None or sequence not in record.owed:
            return False
        if sequence.is_done or sequence.next_index >= record.owed[sequence]:
            del record.owed[sequence]
        if record.owed:
            return False
        cleared, record.in_a_row = self.suspects(sequence.generation), 0
        return cleared

    def forget(self, generation: Generation) -> None:
        self._records.pop(generation, None)
