"""Decides which sequences hold blocks, what a step computes, and when it is taken.

Only `admit` and `plan` hand out blocks, so everything else may be called while a step is running. They may
too, once the step's sequences have been told that it is in flight.
"""

from collections import Counter

from baton_engine.block_pool import BlockPool
from baton_engine.scheduling.admission import Admission, Admissions
from baton_engine.scheduling.block_tables import BlockTables
from baton_engine.scheduling.line import Line, Request
from baton_engine.scheduling.sharing import Limits, Work, divide
from baton_engine.scheduling.step_times import StepTimes
from baton_engine.scheduling.tail import Tail
from baton_engine.sequence import Sequence, State
from baton_engine.speculation import Load
from baton_kernels.cache import Table

__all__ = ["Limits", "Scheduler", "Work"]

_PAUSE_FACTOR = 7  # times what a step loses to contention
_DRAIN_COST = 1.2  # a GPU idles for about a fifth of a step that cannot overlap its neighbours
PACED_STEPS = 64  # for one transfer at most, so that a very long prompt does not slow every stream


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        limits: Limits,
        times: StepTimes,
        tables: tuple[Table, ...] = (),
        overlaps: bool = False,
    ) -> None:
        """With `overlaps`, a step that has no drafts is queued while the one before it is in flight."""
        self.overlaps = overlaps
        self.drain_cost = _DRAIN_COST if overlaps else 1.0
        self.pool = pool
        self.times = times
        self.steps = 0
        self._limits = limits
        self._cache_tables = tables
        self._line = Line()
        self._tables = BlockTables(pool)
        self._admission = Admission(self._line, pool, self._tables, limits.sequences)
        self._nearby: dict[Sequence, int] = {}  # the step up to which streams make way for its prefill

    @property
    def running(self) -> int:
        return len(self._line.resident)

    @property
    def waiting(self) -> int:
        return self._line.waiting

    def add(self, sequence: Sequence) -> None:
        self._give_tail(sequence)
        assert 0 < sequence.blocks_after(0) <= self.pool.size
        self._line.join(sequence)

    def _give_tail(self, sequence: Sequence) -> None:
        if self._cache_tables[1:]:
            sequence.tail = Tail(self.pool, self._cache_tables, self._limits.rows, sequence.block_hash)
            # Where the same prompt, or the next turn of its chat, can go on.
            known = len(sequence.prompt.tokens) - (sequence.final is not None)
            sequence.tail.marks.add(known - known % sequence.block_size)

    def remove(self, sequence: Sequence) -> None:
        self.drop_kv(sequence)
        self._line.leave(sequence)

    def drop_kv(self, sequence: Sequence) -> None:
        """Take its blocks away. It keeps its place in line, and its KV is made again from its tokens."""
        self._nearby.pop(sequence, None)
        self._admission.drop_kv(sequence)

    def admit(self) -> Admissions:
        """Give sequences the blocks for their goals. Call it before each `plan`."""
        return self._admission.run()

    def uncached(self, sequence: Sequence) -> int:
        """How many tokens a sequence that has not been added would have to compute."""
        self._give_tail(sequence)
        return sequence.goal - len(self._tables.cached(sequence)) * sequence.block_size

    def advance(self, sequence: Sequence, computed: int) -> None:
        self._tables.advance(sequence, computed)

    def trim(self, sequence: Sequence) -> None:
        """After a step, take back what was lent for it."""
        if sequence.tail:
            sequence.tail.trim(sequence.computed)
        if (len(sequence.blocks) - 1) * sequence.block_size >= sequence.goal:
            self._tables.resize(sequence, sequence.blocks_wanted)

    def begin_receiving(self, sequence: Sequence, end: int) -> bool:
        """Its blocks up to `end` come from elsewhere, so no step computes them. False if they do not fit."""
        if sequence.tail and not sequence.tail.reserve(sequence.computed, end):
            return False
        sequence.state = State.RECEIVING
        return True

    def end_receiving(self, sequence: Sequence) -> None:
        if sequence.tail:
            sequence.tail.reset(sequence.computed)
        sequence.state = State.RUNNING
        self._nearby.pop(sequence, None)

    def make_way_for(self, sequence: Sequence) -> None:
        """The KV that it is receiving is computed on this host."""
        self._nearby.setdefault(sequence, self.steps + PACED_STEPS)

    def pause(self, contended: bool) -> float:
        """Seconds to leave after the last step.

        While a prefill worker computes our prompts on our own cores, streams make way for it. The prompts are
        done sooner, and the steps that follow read the weights once for more sequences.
        """
        if not contended or self.steps >= max(self._nearby.values(), default=0):
            return 0
        only_streams = all(one.output and one.behind == 1 for one in self._ready())
        return _PAUSE_FACTOR * self.times.lost_seconds if only_streams else 0

    def plan(self) -> list[Work]:
        """The next step. It is empty, too, if the step in flight should end first, to allow drafts."""
        ready = self._ready()
        plan = self._with_drafts(divide(ready, self._limits))
        for work in plan:
            work.sequence.last_step = ready[work.sequence].last_step = self.steps + 1
        for one, start, end, _, draft in plan if self._cache_tables[1:] else ():
            assert one.tail
            one.tail.lend_saves(start, end, len(draft), answering=end >= one.silent and one.final is not None)
        return plan

    def stepped(self, plan: list[Work], seconds: float, contended: bool) -> None:
        self.steps += 1
        if plan and all(work.end - work.start == work.outputs == 1 for work in plan):
            self.times.record(len(plan) + sum(len(work.draft) for work in plan), seconds, contended)

    def _ready(self) -> dict[Sequence, Request]:
        ready = {
            sequence: request
            for sequence, request in self._line.resident.items()
            if sequence.state is State.RUNNING
            and sequence.behind > 0
            and not (sequence.tail and sequence.may_lack_blocks and sequence.blocks_lacking)  # until `admit`
        }
        if not self._line.has_background:
            return ready
        return {sequence: request for sequence, request in ready.items() if not request.background} or ready

    def _with_drafts(self, plan: list[Work]) -> list[Work]:
        """Spend the rows that cost least, those of a step that waits for memory, on the likeliest guesses."""
        rows, balanced = sum(work.end - work.start for work in plan), self.times.balanced_rows
        # Draining the pipeline for drafts would hold up a request that waits for its first token.
        if rows >= balanced or (self.overlaps and not all(work.sequence.output for work in plan)):
            return plan
        load = Load(rows, balanced, self.drain_cost)
        guesses = [
            drafter.guess(one.tokens(drafter.known, end), load, end - one.length)
            if outputs == 1 and end >= one.length and (drafter := one.drafter)
            else []
            for one, _, end, outputs, _ in plan
        ]
        room = min(self._limits.rows - rows, self._limits.outputs - sum(work.outputs for work in plan))
        best = sorted((-guess.chance, index) for index, own in enumerate(guesses) for guess in own)[:room]
        if self.overlaps:
            if not (best and load.repays_draining([-chance for chance, _ in best])):
                return plan
            if any(one.in_flight for one in self._line.resident):
                return []
        for index, wanted in Counter(index for _, index in best).items():
            length = self.lend(plan[index].sequence, plan[index].end + wanted) - plan[index].end
            plan[index] = plan[index]._replace(draft=tuple(guess.token for guess in guesses[index][:length]))
        return plan

    def lend(self, sequence: Sequence, end: int) -> int:
        """Blocks for a draft, if nobody waits for any. Returns how far they reach, up to `end`."""
        end, held = sequence.within_reach(end), len(sequence.blocks)
        lacking = -(-end // sequence.block_size) - held
        if lacking > 0 and not self.waiting:
            self._tables.resize(sequence, held + min(lacking, self.pool.available))
        return min(end, len(sequence.blocks) * sequence.block_size)
