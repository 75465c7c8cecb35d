"""KV from elsewhere, a prefill worker or the disk: reserve, fill, judge, advance.

It comes in parts, each some entries of one table: first the full KV, and then what the other tables need at
the end.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from baton_engine.scheduler import Scheduler
from baton_engine.sequence import Sequence
from baton_kernels.backend import Overlapping, Runner
from baton_kernels.cache import CacheShape
from baton_wire.metadata import PROTOCOL, BlockMetadata, Fingerprint, Mismatch, Position
from baton_wire.verdict import Accept, MismatchPolicy, Recompute, Verdict, judge


class TransferPart(NamedTuple):
    table: int
    entries: range


class Payload(NamedTuple):
    """What was offered, after the slow part of taking it."""

    checksum: str
    size: int
    unsound_scale: str | None
    write: Callable[[list[int]], None]


def checksum(payload: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(payload)


@dataclass(frozen=True)
class Cache:
    """A worker's blocks, and how it describes them."""

    shape: CacheShape
    fingerprint: Fingerprint
    scheduler: Scheduler
    runner: Runner

    def parts(self, start: int, end: int) -> Iterator[TransferPart]:
        """What takes a sequence from `start` to `end`."""
        for number, table in enumerate(self.shape.tables):
            needed = table.needed(end)
            if entries := range(max(needed.start, start // self.shape.block_size), needed.stop):
                yield TransferPart(number, entries)

    def describe(self, transfer: str, sequence: Sequence, part: TransferPart, content: str) -> BlockMetadata:
        """`content` is the payload's checksum."""
        start, end = (index * self.shape.block_size for index in (part.entries.start, part.entries.stop))
        position = Position(
            transfer, start, end, sequence.hash_through(end), self.shape.tables[part.table].name
        )
        return BlockMetadata(PROTOCOL, self.fingerprint, sequence.regime, position, content)

    def entry_bytes(self, table: int) -> int:
        return self.shape.tables[table].columns * self.shape.block_bytes

    def examine(self, group: str, payload: memoryview) -> Payload:
        """On any thread. Nothing is judged yet, so neither the group nor the size need make sense."""
        table = next((number for number, each in enumerate(self.shape.tables) if each.name == group), 0)
        size = len(payload) - len(payload) % self.entry_bytes(table)
        data = np.frombuffer(payload, np.uint8, size).reshape(-1, self.shape.block_bytes)
        scales = self.shape.scales(data, table) if size else np.empty(0)
        unsound = next(map(str, scales[~(np.isfinite(scales) & (scales > 0))]), None)
        write = partial(self.runner.write_blocks, data=data, table=table)
        staged = self.runner.stage(data) if isinstance(self.runner, Overlapping) else write
        return Payload(checksum(payload), len(payload), unsound, staged)


def blocks_of(sequence: Sequence, part: TransferPart) -> list[int]:
    if part.table and sequence.tail:
        return [block for index in part.entries for block in sequence.tail.entry(part.table, index)]
    return sequence.blocks[part.entries.start : part.entries.stop]


class Intake:
    """Fills the blocks that `Scheduler.begin_receiving` has reserved up to `end`."""

    def __init__(self, name: str, sequence: Sequence, end: int, cache: Cache, policy: MismatchPolicy) -> None:
        self.id = name
        self.start, self.end = sequence.computed, end
        self.sequence = sequence
        self.parts = list(cache.parts(self.start, end))  # yet to come
        self._cache = cache
        self._policy = policy

    def consider(self, offered: BlockMetadata) -> Verdict:
        return judge(offered, self._cache.describe(self.id, self.sequence, self.parts[0], ""), self._policy)

    def has(self, position: Position) -> bool:
        """Whether that has come already."""
        table, entries = self.parts[0]
        names = [each.name for each in self._cache.shape.tables]
        earlier = position.group == names[table] and position.start < entries.start * self.sequence.block_size
        return self.start <= position.start and (earlier or position.group in names[:table])

    def take(self, offered: BlockMetadata, payload: Payload) -> Verdict:
        """Write the blocks to the pool if, and only if, they are accepted."""
        cache, sequence, (table, entries) = self._cache, self.sequence, self.parts[0]
        # The sender chooses where a message ends, among the ends that make sense.
        last = offered.position.end // sequence.block_size - 1
        part = TransferPart(table, range(entries.start, last + 1) if last in entries else entries)
        verdict = judge(offered, cache.describe(self.id, sequence, part, payload.checksum), self._policy)
        if not isinstance(verdict, Accept):
            return verdict

        if payload.size != (size := len(part.entries) * cache.entry_bytes(table)):
            return Recompute(Mismatch("payload.bytes", str(payload.size), str(size)))
        if payload.unsound_scale:
            return Recompute(Mismatch("scales", payload.unsound_scale, "finite and above zero"))
        payload.write(blocks_of(sequence, part))
        self.parts[:1] = [TransferPart(table, rest)] if (rest := entries[len(part.entries) :]) else []
        if sequence.tail is None or not self.parts:  # or it could not go on from there
            cache.scheduler.advance(sequence, part.entries.stop * sequence.block_size)
        return verdict
