"""Saves what an ended sequence has left in the prefix cache: copied between steps, and written on a thread.

It holds no block. One that the pool needs first is not saved, so a slow disk holds nothing up.
"""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from baton_engine.disk.folder import Folder
from baton_engine.disk.reading import TRANSFER, entry_name
from baton_engine.intake import Cache, TransferPart
from baton_engine.scheduling.tail import entry_key
from baton_engine.sequence import Sequence

logger = logging.getLogger(__name__)

_COPIED_BYTES, _VISITS = 8 << 20, 256  # between two steps
_QUEUED_BYTES = 64 << 20
_QUEUED_SEQUENCES = 1024


class Writer:
    def __init__(self, folder: Folder, cache: Cache, counters: Counter[str]) -> None:
        self.pending: dict[Future[None], int] = {}  # and their bytes
        self._folder = folder
        self._cache = cache
        self._counters = counters
        self._queue: deque[Iterator[int]] = deque(maxlen=_QUEUED_SEQUENCES)
        self._thread = ThreadPoolExecutor(1, "disk writer")

    @property
    def has_more_to_copy(self) -> bool:
        return bool(self._queue) and sum(self.pending.values()) < _QUEUED_BYTES

    def keep(self, sequence: Sequence) -> None:
        """Before its blocks are taken away."""
        if entries := sequence.computed // sequence.block_size:
            self._queue.append(self._copy(sequence, entries))

    def advance(self) -> None:
        for write in [write for write in self.pending if write.done()]:
            written = self.pending.pop(write)
            if (error := write.exception()) is None:
                self._counters["disk_written_bytes"] += written
                continue
            self._counters["disk_failed_writes"] += 1
            if self._counters["disk_failed_writes"].bit_count() == 1:  # ever more rarely
                logger.warning("Cannot save KV to disk, so it will be computed again: %s", error)
        copied = visits = 0
        while self.has_more_to_copy and copied < _COPIED_BYTES and visits < _VISITS:
            if (size := next(self._queue[0], None)) is None:
                self._queue.popleft()
            copied, visits = copied + (size or 0), visits + 1

    def _wanted(self, sequence: Sequence, entries: int) -> Iterator[tuple[int, int]]:
        """Of a window, only what is needed where a later prompt is likely to go on."""
        points = {entries * sequence.block_size, *(sequence.tail.marks if sequence.tail else ())}
        for number, table in enumerate(self._cache.shape.tables):
            sparse = number and not table.is_state
            indices = (
                {index for point in points for index in table.needed(point)} if sparse else range(entries)
            )
            yield from ((number, index) for index in indices if index < entries)

    def _copy(self, sequence: Sequence, entries: int) -> Iterator[int]:
        """Yields the bytes copied for each entry."""
        cache, now = self._cache, time.time_ns()
        for number, index in self._wanted(sequence, entries):
            table, name = cache.shape.tables[number], entry_name(sequence, number, index)
            used = now - 1000 * index  # so that a prefix outlives its continuations
            blocks = cache.scheduler.pool.find([entry_key(sequence.block_hash(index), number, table)])
            if self._folder.touch(name, used) or len(blocks) < table.columns:
                yield 0
                continue
            payload = cache.runner.read_blocks(blocks, number).reshape(-1).data
            metadata = cache.describe(TRANSFER, sequence, TransferPart(number, range(index, index + 1)), "")
            self.pending[self._thread.submit(self._folder.write, name, metadata, payload, used)] = len(
                payload
            )
            yield len(payload)
