"""Which blocks each sequence has. The choices of a prompt borrow its blocks, which are held once for all."""

from dataclasses import dataclass

from baton_engine.block_pool import BlockPool
from baton_engine.sequence import Prompt, Sequence
from baton_wire.metadata import Regime


@dataclass(slots=True)
class _Loan:
    blocks: list[int]
    borrowers: int = 0


def common_blocks(prompt: Prompt) -> int:
    """Those before the prompt's last token, which each choice computes for its own first draw."""
    return (len(prompt.tokens) - 1) // prompt.block_size


class BlockTables:
    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._loans: dict[tuple[Prompt, Regime], _Loan] = {}
        self._borrowers: set[Sequence] = set()

    def cached(self, sequence: Sequence, first: int = 0) -> list[int]:
        """The blocks from `first` on that the prefix cache has for it, as far as it can go on from them."""
        found = self._pool.find(
            map(sequence.block_hash, range(first, sequence.silent // sequence.block_size))
        )
        if sequence.tail:
            sequence.tail.marks.add(len(found) * sequence.block_size)  # here it forks from an earlier one
            del found[sequence.tail.resume_point(len(found)) :]
        return found

    def _borrowed(self, sequence: Sequence) -> int:
        return common_blocks(sequence.prompt) if sequence in self._borrowers else 0

    def owned(self, sequence: Sequence) -> int:
        return sequence.blocks_held - self._borrowed(sequence)

    def open(self, sequence: Sequence, lender: Sequence | None, found: list[int]) -> None:
        """It begins with the lender's prompt, if it has a lender, and goes on with the `found` blocks."""
        borrowed: list[int] = []
        if lender is not None:
            key = sequence.prompt, sequence.regime
            if key not in self._loans:
                self._loans[key] = _Loan(self._pool.take(lender.blocks[: common_blocks(lender.prompt)], 0))
            self._loans[key].borrowers += 1
            self._borrowers.add(sequence)
            borrowed = self._loans[key].blocks
        known = len(borrowed) + len(found)
        sequence.computed = known * sequence.block_size
        if sequence.tail:
            sequence.tail.resume(sequence.computed)
        sequence.blocks = borrowed + self._pool.take(found, sequence.blocks_wanted - known)
        self.grow(sequence)

    def grow(self, sequence: Sequence) -> None:
        self.resize(sequence, sequence.blocks_wanted)
        if sequence.tail and sequence.computed < sequence.goal:
            sequence.tail.grow(sequence.computed, sequence.in_flight, sequence.goal)

    def resize(self, sequence: Sequence, blocks: int) -> None:
        if blocks > len(sequence.blocks):
            sequence.blocks += self._pool.take([], blocks - len(sequence.blocks))
        else:
            self._pool.release(sequence.blocks[blocks:])
            del sequence.blocks[blocks:]

    def close(self, sequence: Sequence) -> None:
        if sequence.tail:
            sequence.tail.close()
        self._pool.release(sequence.blocks[self._borrowed(sequence) :])
        sequence.blocks, sequence.computed = [], 0
        sequence.land()
        if sequence in self._borrowers:
            self._borrowers.remove(sequence)
            key = sequence.prompt, sequence.regime
            self._loans[key].borrowers -= 1
            if not self._loans[key].borrowers:
                self._pool.release(self._loans.pop(key).blocks)

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Record that its KV now reaches this far, and publish the blocks that this fills."""
        size = sequence.block_size
        for index in range(sequence.computed // size, computed // size):
            self._pool.publish((sequence.blocks[index],), sequence.block_hash(index))
        if sequence.tail:
            sequence.tail.advance(sequence.computed, computed)
        sequence.computed = computed
