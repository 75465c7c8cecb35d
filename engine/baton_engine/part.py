"""What one sequence puts into a step, and what it gets from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from baton_engine.sampling import Sampler
from baton_engine.scheduler import Work
from baton_kernels.step import Blocks, Chunk, Draw, Pick, StepResult

_UNKNOWN = (0,)


@dataclass(slots=True)
class Part:
    """It holds all that it needs, as the sequence may be removed meanwhile."""

    work: Work
    blocks: list[int]
    tail: tuple[list[Blocks], list[int], list[Blocks]] | None
    sampler: Sampler | None
    draws: Sequence[Draw] = ()
    picks: Sequence[Pick] = ()
    finite: bool = True
    spoilt: bool = False  # a step that raised may have moved its state on
    error: Exception | None = None

    @classmethod
    def of(cls, work: Work, sampler: Sampler | None) -> "Part":
        sequence, start, end, _, draft = work
        tail = sequence.tail.for_chunk(start, end, end + len(draft)) if sequence.tail else None
        return cls(work, sequence.blocks, tail, sampler)

    @property
    def is_current(self) -> bool:
        """Whether the sequence still has the blocks that the step writes to."""
        return self.work.sequence.blocks is self.blocks

    def chunk(self, rotation: int, outputs: int) -> Chunk:
        sequence, start, end, _, draft = self.work
        # A step in flight has yet to draw the token after the sequence's end.
        tokens = [*sequence.tokens(start, end), *draft] if start < sequence.length else _UNKNOWN
        if self.tail is None:
            return Chunk(tokens, start, self.blocks, rotation, outputs)
        windows, state, saves = self.tail
        if len(saves) > 1:  # the draft may have been cut since they were lent
            saves = [save for save in saves if save.at <= len(tokens)]
        return Chunk(tokens, start, self.blocks, rotation, outputs, windows, state, saves)

    def prepare(self) -> None:
        """Make up its draws, or note the error that this raises."""
        try:
            self._make_draws()
        except Exception as error:
            self.error = error

    def _make_draws(self) -> None:
        """The draft is cut where a stop token or a grammar rules it out."""
        sequence, _, end, outputs, draft = self.work
        if self.sampler is None or not outputs:
            return
        if (first := end - outputs + 1) < sequence.length:
            self.draws = [self.sampler.score(token) for token in sequence.tokens(first, end + 1)]
        if len(self.draws) < outputs:
            self.draws = [*self.draws, *self.sampler.draws(end, draft)]
        if draft:
            self.work = self.work._replace(draft=draft[: len(self.draws) - outputs])


def share_out(result: StepResult, parts: list[Part]) -> None:
    end = 0
    for part, broken in zip(parts, result.broken, strict=True):
        picks = result.picks[end : (end := end + len(part.draws))]
        part.finite = not broken and None not in picks
        part.picks = cast("list[Pick]", picks) if part.finite else ()
