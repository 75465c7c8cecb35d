"""Loads the KV of newly admitted sequences from disk, for as long as that is faster than computing it.

A sequence is held back while the I/O thread looks its blocks up and then reads them. Between steps, each
entry is judged like a KV transfer and copied into the pool.

Each disk operation is allowed its share of the time that computing the block would take. Once the disk lags
half a second behind that, every sequence goes on with what it has, and new ones skip the disk until a probe
finds it quick again.
"""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from baton_engine.batch import Status
from baton_engine.kv.disk.folder import Folder, entry_name
from baton_engine.kv.disk.io_thread import DiskJob, IOThread, one_operation, wait_briefly
from baton_engine.kv.transfer import KVCache, KVReceiver, StagedPayload
from baton_engine.sequence import Sequence
from baton_wire.metadata import BlockMetadata
from baton_wire.verdict import Accept

logger = logging.getLogger(__name__)

TRANSFER_ID = "disk"
_BATCH_BYTES = 16 << 20
_MAX_BATCHES = 4  # in memory at once, each for another sequence
_MAX_LAG_SECONDS = 0.5
_MIN_OPERATION_SECONDS = 0.001  # a disk this quick counts as healthy, however small the model is
_PROBE_INTERVAL_SECONDS = 0.1


class _LoadedEntry(NamedTuple):
    name: str
    content: tuple[BlockMetadata, StagedPayload] | str  # or why it could not be read


class DiskReader:
    def __init__(
        self,
        folder: Folder,
        cache: KVCache,
        counters: Counter[str],
        job_finished: threading.Event,
        discard: Callable[[str], None],
    ) -> None:
        """`discard` is called with the name of each entry that is damaged or foreign."""
        self._folder = folder
        self._cache = cache
        self._counters = counters
        self._discard = discard
        self._thread = IOThread("disk reader", job_finished, round_robin=True)
        self._lookups: dict[Sequence, DiskJob[int]] = {}
        self._receivers: dict[Sequence, KVReceiver] = {}  # for the hits, in the order of their next reads
        self._batches: dict[Sequence, DiskJob[_LoadedEntry]] = {}
        self._names_being_read: set[str] = set()  # by the I/O thread, or by one that is stuck
        self._probe_name = entry_name(bytes(32), 0)  # replaced by each full-attention entry that is read
        self._probe: DiskJob[float] | None = None
        self._next_probe_time = 0.0
        self._is_slow = False

    @property
    def has_work(self) -> bool:
        return bool(self._lookups or self._receivers)

    def cancel(self, sequence: Sequence) -> None:
        self._receivers.pop(sequence, None)
        if job := self._lookups.pop(sequence, None) or self._batches.pop(sequence, None):
            self._thread.cancel(job)

    def advance(self, admitted: list[Sequence], block_seconds: float) -> list[Sequence]:
        """Start loading for `admitted`, and return the sequences, old or new, that need wait no longer.

        `block_seconds` is how long this worker takes to compute a block.
        """
        allowed_seconds = max(_MIN_OPERATION_SECONDS, block_seconds / 2)  # a block takes a lookup and a read
        self._check_speed(allowed_seconds)
        ready = [sequence for sequence in admitted if not self._start_lookup(sequence, allowed_seconds)]
        wait_briefly(self._lookups[sequence] for sequence in admitted if sequence in self._lookups)
        loaded = self._finish_lookups() + self._finish_batches()
        if self._is_slow:
            self._counters["disk_skipped_reads"] += len(self._lookups) + len(self._receivers)
            loaded += [*self._lookups, *self._receivers]
        for sequence in loaded:
            self.cancel(sequence)
            if sequence.status == Status.RECEIVING:
                sequence.end_receiving()
        self._start_batches(allowed_seconds)
        return ready + loaded

    def _check_speed(self, allowed_seconds: float) -> None:
        """Mark the disk as slow once it lags. While it is slow, probe it until it is quick again."""
        self._thread.replace_if_stuck()
        if not self._is_slow:
            self._is_slow = self._thread.lag_seconds > _MAX_LAG_SECONDS
            if self._is_slow:
                logger.warning("The KV disk is slower than computing, so requests skip it until it recovers")
        elif self._probe is None:
            if time.monotonic() >= self._next_probe_time:
                self._probe = self._thread.submit(one_operation(self._time_one_block, self._probe_name))
        elif self._probe.done:
            if any(seconds <= 2 * allowed_seconds for seconds in self._probe.results):
                logger.info("The KV disk has recovered")
                self._is_slow = False
                self._thread.reset_lag()
            self._probe, self._next_probe_time = None, time.monotonic() + _PROBE_INTERVAL_SECONDS

    def _start_lookup(self, sequence: Sequence, allowed_seconds: float) -> bool:
        first = sequence.num_computed_tokens // sequence.block_size
        end = sequence.num_cacheable_tokens // sequence.block_size
        if first >= end:
            return False
        if self._is_slow:
            self._counters["disk_skipped_reads"] += 1
            return False
        hashes = [sequence.tokens.block_hash(index) for index in range(first, end)]
        self._lookups[sequence] = self._thread.submit(self._look_up(first, hashes), allowed_seconds)
        return True

    def _finish_lookups(self) -> list[Sequence]:
        """Reserve blocks for the hits, hold back those that have no answer yet, and return the misses."""
        misses = []
        for sequence, lookup in list(self._lookups.items()):
            if not lookup.done:
                if sequence.status != Status.RECEIVING:
                    sequence.begin_receiving(sequence.num_computed_tokens)
                continue
            del self._lookups[sequence]
            end = sequence.block_size * max(lookup.results, default=0)
            if end > sequence.num_computed_tokens and sequence.begin_receiving(end):
                self._receivers[sequence] = KVReceiver(TRANSFER_ID, sequence, end, self._cache, "recompute")
            else:
                misses.append(sequence)
        return misses

    def _start_batches(self, allowed_seconds: float) -> None:
        waiting = [sequence for sequence in self._receivers if sequence not in self._batches]
        for sequence in waiting[: _MAX_BATCHES - len(self._batches)]:
            receiver = self._receivers[sequence]
            table, indices = receiver.parts[0]
            indices = indices[: 1 + _BATCH_BYTES // self._cache.entry_bytes(table)]
            names = [entry_name(sequence.tokens.block_hash(index), table) for index in indices]
            # An entry of many blocks, such as a recurrent state, may take longer, but not more than it saves.
            saved_blocks = (receiver.end - receiver.start) // sequence.block_size
            weight = min(self._cache.shape.tables[table].columns, saved_blocks)
            self._batches[sequence] = self._thread.submit(self._read(names), weight * allowed_seconds)

    def _finish_batches(self) -> list[Sequence]:
        """Copy what has been read into the pool, and return the sequences that will get no more."""
        loaded = []
        for sequence, batch in list(self._batches.items()):
            if not (batch.done or self._is_slow):
                continue
            receiver, computed_before = self._receivers[sequence], sequence.num_computed_tokens
            self.cancel(sequence)
            is_sound = all(self._accept(receiver, entry) for entry in batch.results)
            if is_sound and batch.error is None and receiver.parts:
                self._receivers[sequence] = receiver
            else:
                loaded.append(sequence)
            self._counters["disk_tokens"] += sequence.num_computed_tokens - computed_before
        return loaded

    def _accept(self, receiver: KVReceiver, entry: _LoadedEntry) -> bool:
        verdict = entry.content if isinstance(entry.content, str) else receiver.take(*entry.content)
        if isinstance(verdict, Accept):
            return True
        request = receiver.sequence.prompt.request
        logger.warning("%s: recomputing KV, as %s on disk is unsound: %.300r", request, entry.name, verdict)
        self._counters["disk_rejected_entries"] += 1
        self._discard(entry.name)
        return False

    # The rest runs on the I/O thread, and touches neither a sequence nor the pool.

    def _look_up(self, first: int, hashes: list[bytes]) -> Generator[int | None]:
        """Find how many blocks a sequence can have after loading. `hashes` begin at block `first`."""
        last_reset_ns, end = self._folder.last_reset_ns(), first
        yield None
        for block_hash in hashes:
            found = self._folder.has(entry_name(block_hash, 0), last_reset_ns)
            yield None
            if not found:
                break
            end += 1

        # Windows and states are saved at a few points only, so go back to one that has all that it needs.
        unchecked = self._entries_to_resume_at(end, first)
        while entry := next(unchecked, None):
            table, index = entry
            if not self._folder.has(entry_name(hashes[index - first], table), last_reset_ns):
                end, unchecked = index, self._entries_to_resume_at(index, first)
            yield None
        yield end

    def _entries_to_resume_at(self, end: int, first: int) -> Iterator[tuple[int, int]]:
        """List the table and index of each window or state entry, latest first, that the pool lacks."""
        for number, table in enumerate(self._cache.shape.tables[1:], 1):
            needed = table.needed(end * table.block_size)
            yield from ((number, index) for index in reversed(needed) if index >= first)

    def _read(self, names: list[str]) -> Generator[_LoadedEntry]:
        for name in names:
            try:
                metadata, payload = self._read_unless_stuck(name)
                yield _LoadedEntry(name, (metadata, self._cache.stage(metadata.position.group, payload)))
            except (FileNotFoundError, TimeoutError):  # evicted since the lookup, or stuck: only a miss
                raise
            except (OSError, ValueError) as error:
                yield _LoadedEntry(name, str(error))

    def _read_unless_stuck(self, name: str) -> tuple[BlockMetadata, memoryview]:
        """Read an entry, unless a read of it is stuck. A hung file then costs one thread in all."""
        if name in self._names_being_read:
            raise TimeoutError("an earlier read of it has not returned")
        self._names_being_read.add(name)
        if name.endswith("-0"):  # the probe is timed as one block of full attention
            self._probe_name = name
        try:
            return self._folder.read(name)
        finally:
            self._names_being_read.discard(name)

    def _time_one_block(self, name: str) -> float:
        started = time.monotonic()
        with contextlib.suppress(OSError, ValueError):
            if self._folder.has(name, 0):
                self._read_unless_stuck(name)
        return time.monotonic() - started
