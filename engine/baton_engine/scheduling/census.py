"""What admission asks about the sequences in memory, counted once between two steps."""

from collections import defaultdict

from baton_engine.scheduling.block_tables import common_blocks
from baton_engine.scheduling.line import Line, Request
from baton_engine.sequence import Prompt, Sequence

# A sequence gets in only if everyone can then grow by this many blocks, or it would soon be preempted again.
HEADROOM_BLOCKS = 4


def blocks_soon(sequence: Sequence) -> int:
    return sequence.blocks_after(HEADROOM_BLOCKS * sequence.block_size)


class Census:
    def __init__(self, line: Line) -> None:
        self.headroom = 0
        self.requests: set[Request] = set()  # leaving out the background, like the next two
        self.computing: list[Sequence] = []  # have a whole block or more to come
        self._seated = 0
        self._choices: defaultdict[Prompt, list[Sequence]] = defaultdict(list)
        for sequence, request in line.resident.items():
            self.add(sequence, request)

    def add(self, sequence: Sequence, request: Request) -> None:
        self.headroom += max(0, blocks_soon(sequence) - sequence.blocks_held)
        self._choices[sequence.prompt].append(sequence)
        if not request.background:
            self.requests.add(request)
            self._seated += 1
            if sequence.goal - sequence.computed >= sequence.block_size:
                self.computing.append(sequence)

    def has_seat(self, request: Request, seats: int) -> bool:
        """A request may have its equal share of the seats even while others, who came first, have more."""
        if request.background:
            return self._seated + len(request.resident) < seats
        sharers = len(self.requests) + (request not in self.requests)
        return self._seated < seats or len(request.resident) < seats // sharers

    def lender(self, sequence: Sequence) -> Sequence | None:
        """Another choice that has the KV of their prompt."""
        common = common_blocks(sequence.prompt) * sequence.block_size
        able = (
            other
            for other in self._choices[sequence.prompt]
            if other.regime == sequence.regime and other.computed >= common
        )
        return next(able, None) if 0 < common <= sequence.silent else None

    def is_preceded(self, sequence: Sequence) -> bool:
        """Whether another choice is still computing their prompt."""
        others = self._choices[sequence.prompt]
        common = common_blocks(sequence.prompt) * sequence.block_size
        return self.lender(sequence) is None and any(
            other.regime == sequence.regime and other.computed < common for other in others
        )
