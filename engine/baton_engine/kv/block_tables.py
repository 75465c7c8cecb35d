"""All the blocks of one sequence, across the model's cache groups."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from baton_engine.kv.block_pool import BlockPool
from baton_engine.kv.groups import CacheGroup, FullGroup, Span, StateGroup, WindowGroup
from baton_engine.tokens import TokenHistory
from baton_kernels.cache import CacheShape, Table
from baton_kernels.step import ChunkBlocks


class CacheHit(NamedTuple):
    """Blocks that already hold a sequence's first `num_tokens` tokens."""

    num_tokens: int
    blocks: list[list[int]]  # for each cache group
    num_lent_blocks: int  # of these, how many another choice of the same prompt holds


def resume_point(tables: Sequence[Table], num_entries: int, has_entry: Callable[[int, int], object]) -> int:
    """Find the longest prefix, of at most `num_entries` entries, from which windows and state can go on too.

    `has_entry` takes the number of a table and the index of an entry.
    """
    while True:
        missing = (
            index
            for number, table in enumerate(tables[1:], 1)
            for index in reversed(table.needed(num_entries * table.block_size))
            if not has_entry(number, index)
        )
        if (index := next(missing, None)) is None:
            return num_entries
        num_entries = index


class BlockTables:
    def __init__(
        self, pool: BlockPool, shape: CacheShape, max_step_tokens: int, tokens: TokenHistory
    ) -> None:
        self.checkpoint_positions: set[int] = set()  # where a later prompt is likely to branch off
        self._pool = pool
        self._shape = shape
        self._max_step_tokens = max_step_tokens
        self._tokens = tokens
        self._num_committed_tokens = 0
        self._num_lent_blocks = 0
        self._full = FullGroup(shape.tables[0], pool, tokens)
        self._groups: list[CacheGroup] = [self._full]
        for table in shape.tables[1:]:
            if table.is_state:
                self._groups.append(StateGroup(table, pool, tokens, self.checkpoint_positions))
            else:
                self._groups.append(WindowGroup(table, pool, tokens, max_step_tokens))

    @property
    def num_blocks(self) -> int:
        return sum([group.num_blocks for group in self._groups])

    @property
    def num_own_blocks(self) -> int:
        """The blocks held, less those that came from another choice of the same prompt."""
        return self.num_blocks - self._num_lent_blocks

    @property
    def capacity(self) -> int:
        """The position up to which every group has the blocks to compute."""
        return min([group.capacity for group in self._groups])

    @property
    def publishes(self) -> bool:
        """Whether the blocks that it fills go to the prefix cache."""
        return self._pool.caching and self._full.publishes

    def max_blocks(self, num_tokens: int) -> int:
        """Count the most blocks that a sequence of this length holds at one time."""
        return self._shape.max_blocks(num_tokens, self._max_step_tokens)

    def entry_blocks(self, table: int, entries: range) -> list[int]:
        return [block for index in entries for block in self._groups[table].entry(index)]

    def find_cached(self, max_tokens: int, lent: Sequence[int] = ()) -> CacheHit:
        """Find the longest prefix that need not be computed. `lent` are known to be its first full blocks."""
        size, groups, tables = self._shape.block_size, self._groups, self._shape.tables
        full = [*lent, *self._pool.find(map(self._tokens.block_hash, range(len(lent), max_tokens // size)))]
        self.checkpoint_positions.add(len(full) * size)  # here it branches off an earlier sequence
        del full[resume_point(tables, len(full), lambda number, index: groups[number].cached_entry(index)) :]
        others = [
            [block for index in table.needed(len(full) * size) for block in group.cached_entry(index)]
            for table, group in zip(tables[1:], groups[1:], strict=True)
        ]
        return CacheHit(len(full) * size, [full, *others], min(len(lent), len(full)))

    def resume(self, hit: CacheHit) -> None:
        self._num_committed_tokens, self._num_lent_blocks = hit.num_tokens, hit.num_lent_blocks
        for group, cached in zip(self._groups, hit.blocks, strict=True):
            group.publishes = True
            group.resume(hit.num_tokens, cached)

    def stop_publishing(self) -> None:
        """Keep the blocks that it holds, and those that follow from them, out of the prefix cache."""
        for group in self._groups:
            group.publishes = False

    def num_blocks_lacking(self, span: Span) -> int:
        return sum([group.num_blocks_lacking(span) for group in self._groups])

    def allocate(self, span: Span) -> None:
        for group in self._groups:
            group.allocate(span)

    def prepare_chunk(self, span: Span, is_decoding: bool) -> tuple[ChunkBlocks, bool]:
        """Return the blocks that a chunk uses, and whether they also serve the block's later tokens."""
        blocks = ChunkBlocks()
        return blocks, all([group.prepare_chunk(blocks, span, is_decoding) for group in self._groups])  # noqa: C419

    def commit(self, computed: int, scheduled: int) -> None:
        """Publish the blocks that have filled to the prefix cache, and release those that no step needs."""
        for group in self._groups:
            group.commit(self._num_committed_tokens, computed, scheduled)
        self._num_committed_tokens = computed

    def can_recompute_from(self, position: int) -> bool:
        """Whether the KV after this position can be overwritten. A published block never can."""
        if not self._pool.caching and len(self._groups) == 1:  # no block was published or released
            return True
        size = self._shape.block_size
        is_unpublished = position // size >= self._num_committed_tokens // size
        return is_unpublished and not any(group.is_updated_in_place for group in self._groups)

    def allocate_to_receive(self, computed: int, end: int) -> bool:
        """Swap the blocks that a step would use for those that are needed at `end`, if the pool has room."""
        self.release_all_but(computed)
        if sum(group.num_blocks_to_receive(end) for group in self._groups) > self._pool.num_available:
            return False
        self.checkpoint_positions.add(end)
        for group in self._groups:
            group.allocate_to_receive(end)
        return True

    def release_all_but(self, position: int) -> None:
        for group in self._groups:
            group.release_all_but(position)

    def release_all(self) -> None:
        # In reverse, so that the full blocks, which every hit needs, are evicted last.
        for group in reversed(self._groups):
            group.release_all()
        self._num_committed_tokens = self._num_lent_blocks = 0
