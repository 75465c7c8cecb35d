"""Decides which sequences hold blocks, and which tokens a step computes.

There are no phases: each sequence's computed length catches up with its goal. Only `admit` and `extend` hand
out blocks, so everything else may be called while a step is running.
"""

from dataclasses import dataclass
from typing import NamedTuple

from baton_engine.block_pool import BlockPool
from baton_engine.sequence import Sequence


@dataclass(frozen=True)
class Limits:
    sequences: int
    rows: int  # tokens in a step
    outputs: int  # of which get logits


class Work(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    outputs: int
    draft: tuple[int, ...] = ()  # guessed to follow `end`; each adds a row and an output


class Admissions(NamedTuple):
    admitted: list[Sequence]
    preempted: list[Sequence]


class Scheduler:
    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self.pool = pool
        self._limits = limits
        self._line: list[Sequence] = []  # oldest first, and background ones after all others
        self._resident: set[Sequence] = set()

    @property
    def running(self) -> int:
        return len(self._resident)

    @property
    def waiting(self) -> int:
        return len(self._line) - self.running

    def holds_blocks(self, sequence: Sequence) -> bool:
        return sequence in self._resident

    def add(self, sequence: Sequence) -> None:
        assert 0 < sequence.blocks_wanted <= self.pool.size
        place = len(self._line)
        while place and self._line[place - 1].background and not sequence.background:
            place -= 1
        self._line.insert(place, sequence)

    def remove(self, sequence: Sequence) -> None:
        self.drop_kv(sequence)
        self._line.remove(sequence)

    def drop_kv(self, sequence: Sequence) -> None:
        """Take its blocks away. It keeps its place in line, and its KV is made again from its tokens."""
        self.pool.release(sequence.blocks)
        self._resident.discard(sequence)
        sequence.blocks, sequence.computed, sequence.receiving = [], 0, False

    def admit(self) -> Admissions:
        """Give sequences the blocks for their goals, oldest first and at the expense of the youngest."""
        changes = Admissions([], [])
        for sequence in self._line[: self._limits.sequences]:
            lacking = sequence.blocks_wanted - len(sequence.blocks)
            if lacking <= 0:
                continue
            new = sequence not in self._resident
            reusable = sequence.hashes(sequence.silent // sequence.block_size) if new else []
            found = self.pool.find(reusable)
            if len(found) < len(reusable) and self._on_its_way(reusable[len(found)], len(found), sequence):
                continue
            while not self.pool.can_take(found, lacking - len(found)):
                victim = self._youngest_resident(down_to=sequence)
                if victim is not None:
                    self.drop_kv(victim)
                    changes.preempted.append(victim)
                if victim is None or victim is sequence:
                    return changes
            sequence.blocks += self.pool.take(found, lacking - len(found))
            if new:
                sequence.computed = len(found) * sequence.block_size
                self._resident.add(sequence)
                changes.admitted.append(sequence)
        return changes

    def _youngest_resident(self, down_to: Sequence) -> Sequence | None:
        younger = self._line[self._line.index(down_to) :]
        return next((sequence for sequence in reversed(younger) if sequence in self._resident), None)

    def _on_its_way(self, block_hash: bytes, index: int, waiter: Sequence) -> bool:
        """Whether an older sequence is about to publish this block, so that a prompt is computed once."""
        if not self.pool.caching:
            return False
        end = (index + 1) * waiter.block_size
        return any(
            other.blocks
            and other.computed < end <= other.goal
            and other.hashes(index + 1)[index] == block_hash
            for other in self._line[: self._line.index(waiter)]
        )

    def plan(self) -> list[Work]:
        """Running streams get their next token first, and prompts share what is left of the step."""
        ready = [
            (sequence, behind)
            for sequence in self._line[: self._limits.sequences]
            if not sequence.receiving
            and (behind := min(sequence.goal, len(sequence.blocks) * sequence.block_size) - sequence.computed)
            > 0
        ]
        rows, outputs = self._limits.rows, self._limits.outputs
        plan: list[Work] = []
        for sequence, behind in sorted(ready, key=lambda item: (item[0].background, item[1] > 1)):
            if sequence.background and plan:
                break
            start, silent = sequence.computed, sequence.silent
            end = min(start + behind, start + rows, silent + outputs)
            if end > start:
                plan.append(Work(sequence, start, end, max(0, end - silent)))
                rows, outputs = rows - (end - start), outputs - plan[-1].outputs
        return plan

    def room_after(self, plan: list[Work]) -> int:
        """How many drafted rows a step could still take."""
        rows = self._limits.rows - sum(work.end - work.start for work in plan)
        return min(rows, self._limits.outputs - sum(work.outputs for work in plan))

    def extend(self, sequence: Sequence, end: int) -> int:
        """Lend it blocks for a draft, if nobody waits for any. Returns how far they reach, up to `end`."""
        lacking = -(-end // sequence.block_size) - len(sequence.blocks)
        if lacking > 0 and not self.waiting:
            sequence.blocks += self.pool.take([], min(lacking, self.pool.available))
        return min(end, len(sequence.blocks) * sequence.block_size)

    def trim(self, sequence: Sequence) -> None:
        """Take back what was lent for a draft that missed."""
        self.pool.release(sequence.blocks[sequence.blocks_wanted :])
        del sequence.blocks[sequence.blocks_wanted :]

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Record that its KV now reaches this far, and publish the blocks that this fills."""
        first, last = sequence.computed // sequence.block_size, computed // sequence.block_size
        if last > first:
            for block, block_hash in zip(
                sequence.blocks[first:last], sequence.hashes(last)[first:], strict=True
            ):
                self.pool.publish(block, block_hash)
        sequence.computed = computed
