"""Tells a poison request, which kills its worker, from the requests that merely shared that worker.

Answers repeat bit for bit, so a poison request kills again at the same token, while the others get past
theirs. A request that is present at two losses without progress in between becomes a *suspect*, and a worker
runs one suspect at a time. If that worker is lost too, only the suspect is blamed, and it is stopped.
"""

from dataclasses import dataclass, field

from baton_gateway.errors import ApiError
from baton_gateway.fleet.generation import Generation, SequenceState

MAX_FAILOVERS = 3
_PROGRESS_TOKENS = 32  # more tokens than a dying worker can have computed but not sent


@dataclass
class _LossRecord:
    num_losses: int = 0
    num_consecutive: int = 0
    targets: dict[SequenceState, int] = field(default_factory=dict)  # the position that counts as progress


class PoisonRequestDetector:
    def __init__(self) -> None:
        self._records: dict[Generation, _LossRecord] = {}

    def is_suspect(self, generation: Generation) -> bool:
        return generation in self._records and self._records[generation].num_consecutive >= 2

    def record_loss(self, present: list[Generation]) -> tuple[Generation, ApiError] | None:
        """Count a lost worker against the generations that ran on it. Returns the one to fail, if any."""
        if suspect := next(filter(self.is_suspect, present), None):
            message = (
                "Three decode workers in a row were lost while they ran this request, so it was stopped."
            )
            return suspect, ApiError(503, message, code="too_many_failovers")
        for generation in present:
            record = self._records.setdefault(generation, _LossRecord())
            record.num_losses += 1
            record.num_consecutive += 1
            record.targets = {
                each: each.next_index + _PROGRESS_TOKENS for each in generation.sequences if not each.is_done
            }
        # A request that kills slowly, such as by using memory, progresses each time. Blame the largest.
        exhausted = [each for each in present if self._records[each].num_losses > MAX_FAILOVERS]
        if largest := max(exhausted, key=lambda generation: generation.num_context_tokens, default=None):
            num_losses = self._records[largest].num_losses
            message = f"The request lost its decode worker {num_losses} times, and was given up."
            return largest, ApiError(503, message, code="too_many_failovers")
        return None

    def record_progress(self, sequence: SequenceState) -> bool:
        """Note how far a sequence has come, and return whether that clears its generation of suspicion."""
        record = self._records.get(sequence.generation)
        if record is None or sequence not in record.targets:
            return False
        if sequence.is_done or sequence.next_index >= record.targets[sequence]:
            del record.targets[sequence]
        if record.targets:
            return False
        cleared, record.num_consecutive = self.is_suspect(sequence.generation), 0
        return cleared

    def forget(self, generation: Generation) -> None:
        self._records.pop(generation, None)
