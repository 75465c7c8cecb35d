"""Fills admitted sequences from the disk. Files are read on a thread, and judged like any transfer."""

import logging
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice, takewhile

from baton_engine.disk.folder import Folder
from baton_engine.intake import Cache, Intake, Payload
from baton_engine.scheduling.tail import resume_point
from baton_engine.sequence import Sequence
from baton_wire.metadata import BlockMetadata
from baton_wire.verdict import Accept

logger = logging.getLogger(__name__)

TRANSFER = "disk"
_BATCH_BYTES = 16 << 20
_BATCHES = 4  # in memory, each for another sequence

_Batch = list[tuple[str, tuple[BlockMetadata, Payload] | Exception]]


def entry_name(sequence: Sequence, table: int, index: int) -> str:
    return f"{sequence.block_hash(index).hex()}-{table}"


class Reader:
    def __init__(self, folder: Folder, cache: Cache, counters: Counter[str]) -> None:
        self.pending: dict[Sequence, Future[_Batch]] = {}
        self._folder = folder
        self._cache = cache
        self._counters = counters
        self._intakes: dict[Sequence, Intake] = {}  # in the order of their turns
        self._thread = ThreadPoolExecutor(1, "disk reader")

    def begin(self, sequence: Sequence) -> bool:
        """Whether the disk takes it further than the pool has."""

        def has(table: int, index: int) -> bool:
            return self._folder.has(entry_name(sequence, table, index))

        size = sequence.block_size
        lacking = range(sequence.computed // size, sequence.silent // size)
        found = lacking.start + len(list(takewhile(lambda index: has(0, index), lacking)))
        if found == lacking.start:
            return False
        end = size * resume_point(
            self._cache.shape.tables, found, lambda table, index: index < lacking.start or has(table, index)
        )
        if end <= sequence.computed or not self._cache.scheduler.begin_receiving(sequence, end):
            return False
        self._intakes[sequence] = Intake(TRANSFER, sequence, end, self._cache, "recompute")
        return True

    def forget(self, sequence: Sequence) -> None:
        self._intakes.pop(sequence, None)
        self.pending.pop(sequence, None)

    def advance(self) -> list[Sequence]:
        """Between steps. Returns the sequences that have all that they will get."""
        ended = []
        for sequence in [sequence for sequence, batch in self.pending.items() if batch.done()]:
            intake, before = self._intakes.pop(sequence), sequence.computed
            if self._take(intake, self.pending.pop(sequence).result()) and intake.parts:
                self._intakes[sequence] = intake
            else:
                self._cache.scheduler.end_receiving(sequence)
                ended.append(sequence)
            self._counters["disk_tokens"] += sequence.computed - before
        waiting = (intake for sequence, intake in self._intakes.items() if sequence not in self.pending)
        for intake in list(islice(waiting, _BATCHES - len(self.pending))):
            table, entries = intake.parts[0]
            entries = entries[: 1 + _BATCH_BYTES // self._cache.entry_bytes(table)]
            names = [entry_name(intake.sequence, table, index) for index in entries]
            self.pending[intake.sequence] = self._thread.submit(self._read, names)
        return ended

    def _read(self, names: list[str]) -> _Batch:
        batch: _Batch = []
        for name in names:
            try:
                metadata, payload = self._folder.read(name)
                batch.append((name, (metadata, self._cache.examine(metadata.position.group, payload))))
            except (OSError, ValueError) as error:
                batch.append((name, error))
        return batch

    def _take(self, intake: Intake, batch: _Batch) -> bool:
        for name, entry in batch:
            if isinstance(entry, FileNotFoundError):  # another worker needed the room
                return False
            if not isinstance(
                verdict := entry if isinstance(entry, Exception) else intake.take(*entry), Accept
            ):
                logger.warning("%s: recomputing KV, as %s on disk is unsound: %.300r",
                               intake.sequence.prompt.request, name, verdict)  # fmt: skip
                self._counters["disk_rejected_entries"] += 1
                self._folder.remove(name)
                return False
        return True
