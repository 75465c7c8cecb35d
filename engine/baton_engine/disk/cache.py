"""The disk, as the engine sees it."""

from collections import Counter
from concurrent import futures
from typing import Any

from baton_engine.disk.folder import Folder
from baton_engine.disk.reading import Reader
from baton_engine.disk.writing import Writer
from baton_engine.intake import Cache
from baton_engine.sequence import Sequence

_WAIT_SECONDS = 0.005  # of an idle worker, between looks at its socket


class DiskCache:
    def __init__(self, folder: Folder, cache: Cache, counters: Counter[str]) -> None:
        self._reader = Reader(folder, cache, counters)
        self._writer = Writer(folder, cache, counters)

    def admit(self, admitted: list[Sequence], preempted: list[Sequence]) -> list[Sequence]:
        """Holds back each admitted sequence until it has what the disk has for it."""
        for sequence in preempted:
            self._reader.forget(sequence)
        self._writer.advance()
        return [
            sequence for sequence in admitted if not self._reader.begin(sequence)
        ] + self._reader.advance()

    def remove(self, sequence: Sequence) -> None:
        self._reader.forget(sequence)
        self._writer.keep(sequence)

    def wait(self) -> bool:
        """Briefly, for a file. Returns whether there is more to do."""
        pending: list[futures.Future[Any]] = [*self._reader.pending.values(), *self._writer.pending]
        if self._writer.has_more_to_copy:
            return True
        futures.wait(pending, _WAIT_SECONDS, futures.FIRST_COMPLETED)
        return bool(pending)

    def flush(self) -> None:
        while self._writer.has_more_to_copy or self._writer.pending:
            self.wait()
            self._writer.advance()
