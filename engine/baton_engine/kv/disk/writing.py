"""Saves the blocks that finished sequences leave in the prefix cache.

The I/O thread finds out which entries the disk lacks. Those are copied out of the pool between steps, and
written by the I/O thread. No block is held meanwhile: one that the pool evicts first goes unsaved, so a slow
disk holds nothing up.
"""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from baton_engine.kv.disk.folder import Folder, entry_name
from baton_engine.kv.disk.io_thread import DiskJob, IOThread, one_operation, wait_briefly
from baton_engine.kv.disk.reading import TRANSFER_ID
from baton_engine.kv.transfer import KVCache, TransferPart
from baton_engine.sequence import Sequence
from baton_wire.metadata import BlockMetadata

logger = logging.getLogger(__name__)

_MAX_BYTES_PER_STEP, _MAX_ENTRIES_PER_STEP = 8 << 20, 256  # copied between two steps
MAX_QUEUED_BYTES, _MAX_QUEUED_WRITES = 64 << 20, 1024  # copied, and not yet written
_MAX_QUEUED_BLOCKS = 1 << 16  # of the sequences that wait to be copied, whose tokens and hashes are kept
_ALLOWED_SECONDS = 1.0  # for an operation; a healthy disk can keep a write waiting that long
_STALLED_SECONDS = 2.5  # of one operation, after which an idle or exiting worker stops waiting for it
_MAX_LOOKUPS = 16  # sequences that are looked up at once


class _EntryKey(NamedTuple):
    table: int
    block_index: int
    block_hash: bytes


@dataclass
class _Save:
    sequence: Sequence
    num_blocks: int
    ended_ns: int
    lookup: DiskJob[_EntryKey] | None = None  # its results are the entries that are still to be copied
    copied_by_others: set[str] = field(default_factory=set)  # entries that were queued after the lookup began

    def used_ns(self, entry: _EntryKey) -> int:
        """Date an entry a little earlier the later it comes, so that a prefix outlives its continuations."""
        return self.ended_ns - 1000 * entry.block_index


class DiskWriter:
    def __init__(
        self, folder: Folder, cache: KVCache, counters: Counter[str], job_finished: threading.Event
    ) -> None:
        self._folder = folder
        self._cache = cache
        self._counters = counters
        self._thread = IOThread("disk writer", job_finished)
        self._saves: deque[_Save] = deque()
        self._queued_blocks = 0
        self._writes: dict[str, tuple[DiskJob[int], int]] = {}  # the job and its size, by entry name
        self._queued_bytes = 0
        self._deletions: dict[str | None, DiskJob[None]] = {}  # by entry name; None deletes every entry

    @property
    def has_work(self) -> bool:
        return bool(self._saves or self._writes or self._deletions)

    @property
    def is_progressing(self) -> bool:
        return self.has_work and self._thread.busy_seconds < _STALLED_SECONDS

    @property
    def can_copy(self) -> bool:
        """Whether the next `advance` can go on without waiting for the disk."""
        lookup = self._saves[0].lookup if self._saves else None
        has_room = self._queued_bytes < MAX_QUEUED_BYTES and len(self._writes) < _MAX_QUEUED_WRITES
        return bool(self._saves) and (lookup is None or (lookup.done and has_room))

    def save(self, sequence: Sequence) -> None:
        """Queue a sequence that is about to lose its blocks. In a full queue, the oldest go unsaved."""
        if num_blocks := sequence.num_computed_tokens // sequence.block_size:
            while self._saves and self._queued_blocks + num_blocks > _MAX_QUEUED_BLOCKS:
                self._drop_oldest_save()
            self._saves.append(_Save(sequence, num_blocks, time.time_ns()))
            self._queued_blocks += num_blocks

    def _drop_oldest_save(self) -> None:
        save = self._saves.popleft()
        self._queued_blocks -= save.num_blocks
        if save.lookup:
            self._thread.cancel(save.lookup)

    def discard(self, name: str) -> None:
        """Delete an unsound entry, ahead of the save that will replace it."""
        if name not in self._deletions and len(self._deletions) < _MAX_QUEUED_WRITES:
            removal = one_operation(self._folder.remove, name)
            self._deletions[name] = self._thread.submit(removal, _ALLOWED_SECONDS)

    def reset(self) -> None:
        """Drop all that is queued, and empty the folder."""
        self._folder.reset()
        while self._saves:
            self._drop_oldest_save()
        for write, _ in self._writes.values():
            self._thread.cancel(write)
        for deletion in self._deletions.values():
            self._thread.cancel(deletion)
        self._clear_folder()

    def _clear_folder(self) -> None:
        self._deletions[None] = self._thread.submit(self._folder.clear(), _ALLOWED_SECONDS)

    def advance(self) -> None:
        """Do the part of saving that needs the pool. Call it between steps."""
        self._thread.replace_if_stuck()
        self._collect_finished_jobs()
        self._start_lookups()
        byte_limit = self._queued_bytes + _MAX_BYTES_PER_STEP
        for _ in range(_MAX_ENTRIES_PER_STEP):
            lookup = self._saves[0].lookup if self.can_copy else None
            if lookup is None or self._queued_bytes >= byte_limit:
                break
            if lookup.results:
                self._copy(self._saves[0], lookup.results.pop(0))
            else:
                self._drop_oldest_save()

    def _collect_finished_jobs(self) -> None:
        for name in [name for name, (job, _) in self._writes.items() if job.done]:
            job, num_bytes = self._writes.pop(name)
            self._queued_bytes -= num_bytes
            self._counters["disk_written_bytes"] += sum(job.results)
            if job.error:
                self._counters["disk_failed_writes"] += 1
                if self._counters["disk_failed_writes"].bit_count() == 1:  # the 1st, 2nd, 4th, 8th...
                    logger.warning("Cannot save KV to disk, so it will be computed again: %s", job.error)
        for deleted in [deleted for deleted, job in self._deletions.items() if job.done]:
            if isinstance(error := self._deletions.pop(deleted).error, TimeoutError) and deleted is None:
                self._clear_folder()
            elif error:
                logger.warning("Cannot delete KV from disk: %s", error)

    def _start_lookups(self) -> None:
        is_idle, started = not self._thread.busy_seconds, []
        for save in islice(self._saves, _MAX_LOOKUPS):
            if save.lookup is None:
                operations = self._find_missing(save, list(self._entries(save)))
                save.lookup = self._thread.submit(operations, _ALLOWED_SECONDS)
                started.append(save.lookup)
        if is_idle:  # so that a healthy disk gets the blocks before the next prompt evicts them
            wait_briefly(started)

    def _entries(self, save: _Save) -> Iterator[_EntryKey]:
        """List what is worth saving. Of a sliding window, that is what a later prompt may resume from."""
        sequence = save.sequence
        resume_points = {save.num_blocks * sequence.block_size, *sequence.blocks.checkpoint_positions}
        for number, table in enumerate(self._cache.shape.tables):
            indices = set(range(save.num_blocks))
            if number and not table.is_state:
                indices &= {index for point in resume_points for index in table.needed(point)}
            for index in sorted(indices):
                yield _EntryKey(number, index, sequence.tokens.block_hash(index))

    def _copy(self, save: _Save, entry: _EntryKey) -> None:
        cache, (number, index, block_hash) = self._cache, entry
        name = entry_name(block_hash, number)
        is_queued = name in self._writes or name in save.copied_by_others
        if is_queued or not self._folder.can_hold(cache.entry_bytes(number)):
            return
        if (payload := cache.read_cached(save.sequence.tokens, number, index)) is None:
            return
        part = TransferPart(number, range(index, index + 1))
        metadata = cache.describe(TRANSFER_ID, save.sequence.tokens, part, "")
        job = self._thread.submit(self._write(name, metadata, payload, save.used_ns(entry)), _ALLOWED_SECONDS)
        self._writes[name] = job, len(payload)
        self._queued_bytes += len(payload)
        for later in islice(self._saves, 1, _MAX_LOOKUPS):  # such as the other choices of its prompt
            later.copied_by_others.add(name)

    # The rest runs on the I/O thread, and touches neither a sequence nor the pool.

    def _find_missing(self, save: _Save, entries: list[_EntryKey]) -> Generator[_EntryKey | None]:
        """Mark the entries that the disk has as used, and yield the others."""
        last_reset_ns = self._folder.last_reset_ns()
        for entry in entries:
            name = entry_name(entry.block_hash, entry.table)
            yield None if self._folder.touch(name, save.used_ns(entry), last_reset_ns) else entry

    def _write(
        self, name: str, metadata: BlockMetadata, payload: memoryview, used_ns: int
    ) -> Generator[int | None]:
        yield from self._folder.make_room(len(payload))
        self._folder.write(name, metadata, payload, used_ns)
        yield len(payload)
