"""KV that leaves or enters a worker: to and from another worker, or the disk.

It moves in parts, each some entries of one block table. The full KV goes first, and then what sliding windows
and recurrent state need at the end of the range.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from baton_engine.kv.block_pool import BlockPool
from baton_engine.kv.groups import entry_hash
from baton_engine.sequence import Sequence
from baton_engine.tokens import TokenHistory
from baton_kernels.backend import Runner
from baton_kernels.cache import CacheShape
from baton_wire.metadata import PROTOCOL, BlockMetadata, Fingerprint, Mismatch, Position
from baton_wire.verdict import Accept, MismatchPolicy, Recompute, Verdict, judge


class TransferPart(NamedTuple):
    table: int
    entries: range

    def after(self, done: "TransferPart") -> list["TransferPart"]:
        """Return what is left of this part, if anything, once its first entries have been moved."""
        rest = self.entries[len(done.entries) :]
        return [TransferPart(self.table, rest)] if rest else []


class StagedPayload(NamedTuple):
    """Blocks that have arrived, after the slow part of taking them. They are not yet judged."""

    checksum: str
    num_bytes: int
    unsound_scale: str | None
    write: Callable[[list[int]], None]  # puts them in these blocks of the pool


def checksum(payload: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(payload)


@dataclass(frozen=True)
class KVCache:
    """A worker's KV blocks, as transfers see them."""

    shape: CacheShape
    fingerprint: Fingerprint
    _pool: BlockPool
    _runner: Runner

    def parts(self, start: int, end: int) -> Iterator[TransferPart]:
        """List the entries that take a sequence from `start` to `end`."""
        for number, table in enumerate(self.shape.tables):
            needed = table.needed(end)
            if entries := range(max(needed.start, start // self.shape.block_size), needed.stop):
                yield TransferPart(number, entries)

    def describe(
        self, transfer: str, tokens: TokenHistory, part: TransferPart, checksum: str
    ) -> BlockMetadata:
        start, end = (index * self.shape.block_size for index in (part.entries.start, part.entries.stop))
        position = Position(transfer, start, end, tokens.prefix_hash(end), self.shape.tables[part.table].name)
        adapter = tokens.prompt.cache_key.adapter
        images = tokens.prompt.image_digests(start, end)
        return BlockMetadata(PROTOCOL, self.fingerprint, tokens.regime, position, checksum, adapter, images)

    def entry_bytes(self, table: int) -> int:
        return self.shape.tables[table].columns * self.shape.block_bytes

    def read(self, sequence: Sequence, part: TransferPart) -> memoryview:
        """Copy out entries that a sequence holds."""
        return self._runner.read_blocks(sequence.blocks.entry_blocks(*part), part.table).reshape(-1).data

    def read_cached(self, tokens: TokenHistory, table: int, index: int) -> memoryview | None:
        """Copy out an entry if the prefix cache still has it."""
        blocks = self._pool.find([entry_hash(tokens, self.shape.tables[table], index)])
        return self._runner.read_blocks(blocks, table).reshape(-1).data if blocks else None

    def stage(self, group: str, payload: memoryview) -> StagedPayload:
        """Check and copy a payload, on any thread. The group's name and the size are not yet judged."""
        table = next((number for number, each in enumerate(self.shape.tables) if each.name == group), 0)
        size = len(payload) - len(payload) % self.entry_bytes(table)
        data = np.frombuffer(payload, np.uint8, size).reshape(-1, self.shape.block_bytes)
        scales = self.shape.scales(data, table) if size else np.empty(0)
        unsound = next(map(str, scales[~(np.isfinite(scales) & (scales > 0))]), None)
        return StagedPayload(checksum(payload), len(payload), unsound, self._runner.stage_blocks(data, table))


class KVReceiver:
    """Judges the KV that arrives for a sequence, and fills the blocks that its `begin_receiving` reserved."""

    def __init__(
        self, name: str, sequence: Sequence, end: int, cache: KVCache, policy: MismatchPolicy
    ) -> None:
        self.id = name
        self.start, self.end = sequence.num_computed_tokens, end
        self.sequence = sequence
        self.parts = list(cache.parts(self.start, end))  # those that are yet to come
        self._cache = cache
        self._policy = policy

    def judge_offer(self, offered: BlockMetadata) -> Verdict:
        expected = self._cache.describe(self.id, self.sequence.tokens, self.parts[0], "")
        return judge(offered, expected, self._policy)

    def is_repeat(self, position: Position) -> bool:
        """Whether the entries at this position have come already."""
        table, entries = self.parts[0]
        names = [each.name for each in self._cache.shape.tables]
        is_earlier = (
            position.group == names[table] and position.start < entries.start * self.sequence.block_size
        )
        return self.start <= position.start and (is_earlier or position.group in names[:table])

    def take(self, offered: BlockMetadata, payload: StagedPayload) -> Verdict:
        """Judge blocks, and write them to the pool only if they are accepted."""
        cache, sequence, (table, entries) = self._cache, self.sequence, self.parts[0]
        # The sender chooses where a message ends, among the ends that make sense.
        last = offered.position.end // sequence.block_size - 1
        part = TransferPart(table, range(entries.start, last + 1) if last in entries else entries)
        verdict = judge(
            offered, cache.describe(self.id, sequence.tokens, part, payload.checksum), self._policy
        )
        if not isinstance(verdict, Accept):
            return verdict

        if payload.num_bytes != (num_bytes := len(part.entries) * cache.entry_bytes(table)):
            return Recompute(Mismatch("payload.bytes", str(payload.num_bytes), str(num_bytes)))
        if payload.unsound_scale:
            return Recompute(Mismatch("scales", payload.unsound_scale, "finite and above zero"))
        payload.write(sequence.blocks.entry_blocks(*part))
        self.parts[:1] = self.parts[0].after(part)
        if len(cache.shape.tables) == 1 or not self.parts:  # a sequence can go on only where every table can
            sequence.commit_received(part.entries.stop * sequence.block_size)
        return verdict
