"""The blocks that one sequence holds for each kind of layer: full attention, sliding windows and state.

A model's layers are sorted into cache groups, and a sequence has a block table for each. An entry of a table
stands for `block_size` tokens, and is one block or several. All positions count tokens.
"""

import sys
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from baton_engine.kv.block_pool import BlockPool
from baton_engine.tokens import TokenHistory
from baton_kernels.cache import Table
from baton_kernels.step import BlocksAt, ChunkBlocks

_CHECKPOINT_INTERVAL = 64  # entries, or more where the checkpoints would outweigh the KV


class Span(NamedTuple):
    """The tokens from `start` to `end`, followed by a draft of `num_drafted` tokens."""

    start: int
    end: int
    num_drafted: int = 0

    @property
    def draft_end(self) -> int:
        return self.end + self.num_drafted


def entry_hash(tokens: TokenHistory, table: Table, index: int) -> bytes:
    """Return the hash under which the prefix cache knows one entry of a table."""
    block_hash = tokens.block_hash(index)
    return block_hash if table.lookback is None else block_hash + table.name.encode()


class CacheGroup(ABC):
    """One sequence's blocks in one table."""

    is_updated_in_place = False  # if so, a chunk cannot be computed twice or taken back

    def __init__(self, table: Table, pool: BlockPool, tokens: TokenHistory) -> None:
        self.publishes = True  # whether its full entries go to the prefix cache
        self._table = table
        self._pool = pool
        self._tokens = tokens
        self._block_size = table.block_size

    @property
    @abstractmethod
    def num_blocks(self) -> int: ...

    @property
    @abstractmethod
    def capacity(self) -> int:
        """The position up to which the group has the blocks to compute."""

    @abstractmethod
    def entry(self, index: int) -> list[int]:
        """Return the blocks of an entry that the sequence needs at its present position."""

    def cached_entry(self, index: int) -> list[int]:
        """Return the blocks that the prefix cache has for an entry, or none."""
        return self._pool.find([entry_hash(self._tokens, self._table, index)])

    @abstractmethod
    def resume(self, position: int, cached: list[int]) -> None:
        """Hold the cached blocks from which the sequence goes on at this position."""

    @abstractmethod
    def num_blocks_lacking(self, span: Span) -> int:
        """Count the blocks that `allocate` would take."""

    @abstractmethod
    def allocate(self, span: Span) -> None:
        """Take the blocks that the next step over this span needs."""

    @abstractmethod
    def prepare_chunk(self, blocks: ChunkBlocks, span: Span, is_decoding: bool) -> bool:
        """Fill in this group's part of `blocks`. Return whether it also serves the block's later tokens."""

    @abstractmethod
    def commit(self, before: int, computed: int, scheduled: int) -> None:
        """Publish the entries that have filled since `before`, and release those that no step needs."""

    @abstractmethod
    def num_blocks_to_receive(self, end: int) -> int:
        """Count the blocks that `allocate_to_receive` would take."""

    @abstractmethod
    def allocate_to_receive(self, end: int) -> None:
        """Take the blocks for KV up to `end` that is computed elsewhere."""

    @abstractmethod
    def release_all_but(self, position: int) -> None:
        """Release what the sequence does not need in order to go on from this position."""

    @abstractmethod
    def release_all(self) -> None: ...


class FullGroup(CacheGroup):
    """Full attention: a block for every `block_size` tokens, held from the admission on."""

    def __init__(self, table: Table, pool: BlockPool, tokens: TokenHistory) -> None:
        super().__init__(table, pool, tokens)
        self.blocks: list[int] = []

    @property
    def num_blocks(self) -> int:
        return len(self.blocks)

    @property
    def capacity(self) -> int:
        return len(self.blocks) * self._block_size

    def entry(self, index: int) -> list[int]:
        return [self.blocks[index]]

    def resume(self, position: int, cached: list[int]) -> None:
        self.blocks = self._pool.take(cached, 0)

    def num_blocks_lacking(self, span: Span) -> int:
        return max(0, -(-span.draft_end // self._block_size) - len(self.blocks))

    def allocate(self, span: Span) -> None:
        if num_lacking := self.num_blocks_lacking(span):
            self.blocks += self._pool.take((), num_lacking)

    def prepare_chunk(self, blocks: ChunkBlocks, span: Span, is_decoding: bool) -> bool:
        blocks.full = array("i", self.blocks)
        return True

    def commit(self, before: int, computed: int, scheduled: int) -> None:
        if self.publishes:
            for index in range(before // self._block_size, computed // self._block_size):
                self._pool.publish((self.blocks[index],), self._tokens.block_hash(index))

    def num_blocks_to_receive(self, end: int) -> int:
        return 0

    def allocate_to_receive(self, end: int) -> None:
        """The admission took the blocks for the whole prompt."""

    def release_all_but(self, position: int) -> None:
        """The blocks before the position are needed, and those after it are kept for the prompt's rest."""

    def release_all(self) -> None:
        self._pool.release(self.blocks)
        self.blocks = []


class _SparseGroup(CacheGroup):
    """A group that holds only a few entries near the sequence's end, keyed by where each one ends."""

    def __init__(self, table: Table, pool: BlockPool, tokens: TokenHistory) -> None:
        super().__init__(table, pool, tokens)
        self._entries: dict[int, list[int]] = {}

    @property
    def num_blocks(self) -> int:
        return len(self._entries) * self._table.columns

    def entry(self, index: int) -> list[int]:
        return self._entries[(index + 1) * self._block_size]

    def _ends_needed_at(self, position: int) -> range:
        needed, size = self._table.needed(position), self._block_size
        return range((needed.start + 1) * size, needed.stop * size + 1, size)

    def _block_ends_between(self, start: int, end: int) -> range:
        """List the ends of blocks after `start`, up to and including `end`."""
        return range(start - start % self._block_size + self._block_size, end + 1, self._block_size)

    def _allocate_entries(self, ends: Sequence[int]) -> None:
        for end in ends:
            if end not in self._entries:
                self._entries[end] = self._pool.take((), self._table.columns)

    def _release_entries_outside(self, kept: range) -> None:
        for end in [end for end in self._entries if end not in kept]:
            self._pool.release(self._entries.pop(end))

    def _publish(self, end: int) -> bytes:
        key = entry_hash(self._tokens, self._table, end // self._block_size - 1)
        if self.publishes:
            self._pool.publish(self._entries[end], key)
        return key

    def resume(self, position: int, cached: list[int]) -> None:
        columns = self._table.columns
        for number, end in enumerate(self._ends_needed_at(position)):
            self._entries[end] = self._pool.take(cached[number * columns : (number + 1) * columns], 0)

    def num_blocks_to_receive(self, end: int) -> int:
        return self._table.columns * sum(each not in self._entries for each in self._ends_needed_at(end))

    def allocate_to_receive(self, end: int) -> None:
        self._allocate_entries(self._ends_needed_at(end))

    def release_all_but(self, position: int) -> None:
        self._release_entries_outside(self._ends_needed_at(position))

    def release_all(self) -> None:
        self.release_all_but(0)


class WindowGroup(_SparseGroup):
    """Sliding-window attention. An entry is released when it slides out, and stays in the prefix cache."""

    def __init__(self, table: Table, pool: BlockPool, tokens: TokenHistory, max_step_tokens: int) -> None:
        super().__init__(table, pool, tokens)
        self._max_step_tokens = max_step_tokens
        self._visible = range(0), BlocksAt(0, ())  # the ends of the last chunk's entries, and their blocks

    @property
    def capacity(self) -> int:
        return next(reversed(self._entries), 0)

    def _ends_lacking(self, span: Span) -> range:
        end = min(span.draft_end, span.start + self._max_step_tokens)
        return self._block_ends_between(self.capacity, end + self._block_size - 1)

    def num_blocks_lacking(self, span: Span) -> int:
        return self._table.columns * len(self._ends_lacking(span))

    def allocate(self, span: Span) -> None:
        self._allocate_entries(self._ends_lacking(span))

    def prepare_chunk(self, blocks: ChunkBlocks, span: Span, is_decoding: bool) -> bool:
        first = self._table.needed(span.start).start
        ends = self._block_ends_between(first * self._block_size, span.draft_end + self._block_size - 1)
        if ends != self._visible[0]:  # a block's first and last chunks mostly see the same entries
            ids = [*chain.from_iterable(map(self._entries.__getitem__, ends))]
            self._visible = ends, BlocksAt(first, array("i", ids))
        blocks.windows.append(self._visible[1])
        return True

    def commit(self, before: int, computed: int, scheduled: int) -> None:
        if filled := self._block_ends_between(before, computed):
            for end in filter(self._entries.__contains__, filled):
                self._publish(end)
            first_needed = self._ends_needed_at(filled[-1]).start
            while (end := next(iter(self._entries))) < first_needed:  # the entries are in ascending order
                self._pool.release(self._entries.pop(end))

    def release_all_but(self, position: int) -> None:
        super().release_all_but(position)
        self._visible = range(0), BlocksAt(0, ())


class StateGroup(_SparseGroup):
    """Recurrent layers, whose state is updated in place in a set of working blocks.

    An entry is a copy of the state at one position. A checkpoint is an entry at a block's end, from which
    a later sequence can resume. A draft gets an entry after each token, so that any prefix of it can be kept.
    """

    is_updated_in_place = True

    def __init__(
        self, table: Table, pool: BlockPool, tokens: TokenHistory, checkpoint_positions: set[int]
    ) -> None:
        super().__init__(table, pool, tokens)
        self._checkpoint_positions = checkpoint_positions
        self._working = array("i")
        self._last_chunk_end: int | None = None  # there the working blocks are as good as an entry
        self._published: list[tuple[int, list[int], bytes]] = []  # each checkpoint's end, blocks and hash

    @property
    def num_blocks(self) -> int:
        return super().num_blocks + len(self._working)

    @property
    def capacity(self) -> int:
        return sys.maxsize if self._working else 0

    def entry(self, index: int) -> list[int]:
        return self._entries.get((index + 1) * self._block_size) or self._working.tolist()

    def num_blocks_lacking(self, span: Span) -> int:
        return self._table.columns * (span.num_drafted + (span.start < span.end and not self._working))

    def allocate(self, span: Span) -> None:
        if span.start < span.end and not self._working:
            self._working = array("i", self._pool.take((), self._table.columns))
        self._allocate_entries(range(span.end + 1, span.draft_end + 1))

    def _is_lasting(self, end: int) -> bool:
        """Whether a checkpoint stays in the prefix cache after the sequence has made a later one."""
        interval = max(_CHECKPOINT_INTERVAL, self._table.columns) * self._block_size
        return end in self._checkpoint_positions or end % interval == 0

    def _allocate_checkpoints(self, span: Span, is_decoding: bool) -> None:
        """Checkpoints take only spare blocks. In decoding each block gets one, as any may be the last."""
        for end in self._block_ends_between(span.start, span.end) if self._pool.caching else ():
            is_wanted = self._is_lasting(end) or (is_decoding and end > span.end - self._block_size)
            if is_wanted and self._pool.num_available >= self._table.columns:
                self._allocate_entries([end])

    def prepare_chunk(self, blocks: ChunkBlocks, span: Span, is_decoding: bool) -> bool:
        self._allocate_checkpoints(span, is_decoding)
        start, end, _ = span
        resumes = start in self._entries and start != self._last_chunk_end
        self._last_chunk_end = end
        blocks.state = array("i", self._entries[start]) if resumes else self._working
        saves = [(at, array("i", ids)) for at, ids in self._entries.items() if start < at <= span.draft_end]
        blocks.saves = [BlocksAt(at - start, ids) for at, ids in sorted([*saves, (end, self._working)])]
        return not (resumes or saves)

    def commit(self, before: int, computed: int, scheduled: int) -> None:
        for end in filter(self._entries.__contains__, self._block_ends_between(before, computed)):
            for earlier, blocks, key in self._published:
                if not self._is_lasting(earlier):
                    self._pool.withdraw(blocks, key)
            self._published = [each for each in self._published if self._is_lasting(each[0])]
            self._published.append((end, self._entries[end], self._publish(end)))
        self._release_entries_outside(range(computed, scheduled + 1))

    def release_all_but(self, position: int) -> None:
        super().release_all_but(position)
        self._pool.release(self._working)
        self._working, self._last_chunk_end = array("i"), None
