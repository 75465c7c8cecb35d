"""The blocks that a sequence holds besides its full KV: those of its windows, and its recurrent state.

Both are needed only near its end. A window's entries are let go as they slide out, and stay in the prefix
cache. The state is worked on in place, and saved at a few points, from which later sequences can go on.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import chain

from baton_engine.block_pool import BlockPool
from baton_kernels.cache import Table
from baton_kernels.step import Blocks

_SAVE_INTERVAL = 64  # entries, or more for a state that would then outweigh the KV


def entry_key(block_hash: bytes, number: int, table: Table) -> bytes:
    """The hash under which the prefix cache knows one entry of a table."""
    return block_hash + table.name.encode() if number else block_hash


def resume_point(tables: tuple[Table, ...], entries: int, has: Callable[[int, int], object]) -> int:
    """The most entries, up to those given, after which every table but the first `has` what it needs."""
    while True:
        missing = (
            index
            for number, table in enumerate(tables[1:], 1)
            for index in reversed(table.needed(entries * table.block_size))
            if not has(number, index)
        )
        if (index := next(missing, None)) is None:
            return entries
        entries = index


class Tail:
    def __init__(
        self, pool: BlockPool, tables: tuple[Table, ...], step_rows: int, block_hash: Callable[[int], bytes]
    ) -> None:
        self.held = 0
        self.room = 0  # a step towards a goal up to this one lacks no block
        self.marks: set[int] = set()  # positions at which to save the state for good
        self._pool = pool
        self._tables = tables
        self._step_rows = step_rows
        self._block_hash = block_hash
        self._size = tables[0].block_size
        self._entries: dict[int, dict[int, list[int]]] = {number: {} for number in range(1, len(tables))}
        self._windows = [number for number in self._entries if not tables[number].is_state]
        self._state = len(tables) - 1 if tables[-1].is_state else None
        self._working: list[int] = []
        self._passing: tuple[list[int], bytes] | None = None  # the latest state, cached only until the next
        self._seen: dict[int, tuple[range, Blocks]] = {}  # by each window in the last chunk
        self._planned = 0  # where the latest planned step ends, not counting its draft

    def most(self, entries: int) -> int:
        return sum(table.most_blocks(entries, self._step_rows) for table in self._tables[1:])

    def _key(self, number: int, index: int) -> bytes:
        return entry_key(self._block_hash(index), number, self._tables[number])

    def _cached(self, number: int, index: int) -> list[int]:
        return self._pool.find([self._key(number, index)])

    def _needed(self, position: int) -> Iterator[tuple[int, int]]:
        return (
            (number, index) for number in self._entries for index in self._tables[number].needed(position)
        )

    def resume_point(self, entries: int) -> int:
        return resume_point(self._tables, entries, self._cached)

    def cached(self, position: int) -> list[int]:
        """The blocks of a resume point."""
        return [block for entry in self._needed(position) for block in self._cached(*entry)]

    def resume(self, position: int) -> None:
        for number, index in self._needed(position):
            self._hold(number, index, self._cached(number, index))

    def _hold(self, number: int, index: int, found: list[int] | None = None) -> list[int]:
        blocks = self._pool.take(found, 0) if found else self._pool.take([], self._tables[number].columns)
        self._entries[number][index] = blocks
        self.held += len(blocks)
        return blocks

    def _keep_only(self, number: int, indices: range) -> None:
        entries = self._entries[number]
        for index in [index for index in entries if index not in indices]:
            self.held -= len(entries[index])
            self._pool.release(entries.pop(index))

    def _missing(self, computed: int, in_flight: int, goal: int) -> Iterator[tuple[int, int]]:
        """The windows' entries that the next step may touch and are not held. A draft is under a block."""
        end = min(computed + in_flight + self._step_rows, goal + self._size)
        for number in self._windows:
            wanted = range(self._tables[number].needed(computed).start, -(-end // self._size))
            yield from ((number, index) for index in wanted[len(self._entries[number]) :])

    def lacking(self, computed: int, in_flight: int, goal: int) -> int:
        state = self._tables[-1].columns if self._state and not self._working else 0
        missing = self._missing(computed, in_flight, goal)
        return state + sum(self._tables[number].columns for number, _ in missing)

    def grow(self, computed: int, in_flight: int, goal: int) -> None:
        for entry in list(self._missing(computed, in_flight, goal)):
            self._hold(*entry)
        if self._state and not self._working:
            self._working = self._pool.take([], self._tables[-1].columns)
            self.held += len(self._working)
        last_entries = (max(self._entries[number]) for number in self._windows)
        self.room = min((index * self._size for index in last_entries), default=sys.maxsize)

    def _stop_stepping(self) -> None:
        self._pool.release(self._working)
        self.held, self._working = self.held - len(self._working), []
        self.room, self._planned, self._seen = 0, 0, {}

    def close(self) -> None:
        self._stop_stepping()
        for number in self._entries:
            self._keep_only(number, range(0))

    def _is_lasting(self, position: int) -> bool:
        return (
            position in self.marks
            or position // self._size % max(_SAVE_INTERVAL, self._tables[-1].columns) == 0
        )

    def lend_saves(self, start: int, end: int, drafted: int, answering: bool) -> None:
        """Blocks for the states that a step over these tokens is to save, if the pool has any to spare.

        Any whole block of an answer may be its last.
        """
        self._planned = end
        if self._state and self._pool.caching:
            for position in range(start - start % self._size + self._size, end + drafted + 1, self._size):
                wanted = self._is_lasting(position) or (answering and position > end - self._size)
                is_lent = self._saved_at(position) is not None  # for a plan that was left undone
                if wanted and not is_lent and self._pool.available >= self._tables[-1].columns:
                    self._hold(self._state, position // self._size - 1)

    def _saved_at(self, position: int) -> list[int] | None:
        saved = self._entries[self._state] if self._state and position % self._size == 0 else {}
        return saved.get(position // self._size - 1)

    def keeps_draft(self, position: int) -> bool:
        """Whether a step has left all that is needed to go on from this position, inside its draft."""
        return not self._state or self._saved_at(position) is not None

    def for_chunk(self, start: int, end: int, stop: int) -> tuple[list[Blocks], list[int], list[Blocks]]:
        """A chunk's windows, state and saves. Its tokens from `end` to `stop` are a draft."""
        windows = [self._window(number, start, stop) for number in self._windows] if self._windows else []
        if not self._state:
            return windows, [], []
        saves = [Blocks(end - start, self._working)] if end > start else []
        if not (saved := self._entries[self._state]):
            return windows, self._working, saves
        lent = [Blocks((index + 1) * self._size - start, ids) for index, ids in saved.items()]
        saves = [*(save for save in lent if 0 < save.at <= stop - start), *saves]
        return windows, self._saved_at(start) or self._working, saves

    def _window(self, number: int, start: int, stop: int) -> Blocks:
        """Most steps see the entries that the last one saw, and get the same list again."""
        indices = range(self._tables[number].needed(start).start, -(-stop // self._size))
        seen = self._seen.get(number)
        if seen is None or seen[0] != indices:
            ids = [*chain.from_iterable(map(self._entries[number].__getitem__, indices))]
            seen = self._seen[number] = indices, Blocks(indices.start, ids)
        return seen[1]

    def entry(self, number: int, index: int) -> list[int]:
        """One that it needs where it stands."""
        return self._entries[number].get(index) or self._working

    def advance(self, before: int, computed: int) -> None:
        if filled := range(before // self._size, computed // self._size):
            for number, entries in self._entries.items():
                for index in filter(entries.__contains__, filled):
                    self._publish(number, index)
        for number in self._windows:
            held, first = self._entries[number], self._tables[number].needed(computed).start
            if next(iter(held), first) < first:  # they are in ascending order
                self._keep_only(number, range(first, max(held) + 1))

    def _publish(self, number: int, index: int) -> None:
        published = self._entries[number][index], self._key(number, index)
        if number == self._state:
            if self._passing:
                self._pool.withdraw(*self._passing)
            self._passing = None if self._is_lasting((index + 1) * self._size) else published
        self._pool.publish(*published)

    def trim(self, computed: int) -> None:
        """Lets go of the saved states, apart from those that a step in flight or the next one uses."""
        if self._state and self._entries[self._state]:
            last = max(computed, self._planned) // self._size
            self._keep_only(self._state, range(-(-computed // self._size) - 1, last))

    def reserve(self, computed: int, end: int) -> bool:
        """Trades what a step would use for what is needed at `end`, if the pool has room."""
        self.reset(computed)
        entries = [
            (number, index) for number, index in self._needed(end) if index not in self._entries[number]
        ]
        if fits := sum(self._tables[number].columns for number, _ in entries) <= self._pool.available:
            self.marks.add(end)
            for entry in entries:
                self._hold(*entry)
        return fits

    def reset(self, computed: int) -> None:
        """Keeps only what it needs at a point that it has resumed from or received."""
        self._stop_stepping()
        for number in self._entries:
            self._keep_only(number, self._tables[number].needed(computed))
