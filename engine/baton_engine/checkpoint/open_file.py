"""A file of weights, opened once, so that what is packed is what was hashed, whatever takes its name."""

import contextlib
import hashlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from pathlib import Path

from baton_config.settings import StartupError
from baton_engine.checkpoint.notes import remembered
from baton_kernels.weights import Source

_HASHED_AT_ONCE = 1 << 20
_KEPT_READS = 6  # a transposed matrix is read whole for each few of its rows, and so are its scales


def identity(path: Path, stat: os.stat_result) -> list[str | int]:
    """It changes whenever the file is touched."""
    return [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


class OpenFile:
    def __init__(self, path: Path, cache_folder: Path, files: contextlib.ExitStack) -> None:
        self._path = path
        self._file = files.enter_context(path.open("rb"))
        self._opened = os.fstat(self.fileno())
        self._notes = cache_folder / "digests"
        self._recent = lru_cache(_KEPT_READS)(self.read)
        files.callback(self._recent.cache_clear)
        self.identity = identity(path, self._opened)

    def fileno(self) -> int:
        return self._file.fileno()

    def read(self, start: int, size: int) -> bytes:
        data, now = os.pread(self.fileno(), size, start), os.fstat(self.fileno())
        if (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns):
            raise StartupError(
                f"{self._path} was changed while it was being read. Start again once it is whole."
            )
        return data

    def sources(self, spans: Mapping[str, Sequence[int]]) -> dict[str, Source]:
        """For each tensor's start and stop. Their digests are remembered until the file is touched."""

        def hash_all() -> dict[str, str]:
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                hashes = threads.map(lambda span: self._hash(*span), spans.values())
                return dict(zip(spans, hashes, strict=True))

        def source(name: str) -> Source:
            return Source(lambda at, size: self._recent(spans[name][0] + at, size), lambda: digests()[name])

        digests = cache(partial(remembered, self._notes, self.identity, hash_all))
        return {name: source(name) for name in spans}

    def _hash(self, start: int, stop: int) -> str:
        content = hashlib.sha256()
        for at in range(start, stop, _HASHED_AT_ONCE):
            content.update(self.read(at, min(_HASHED_AT_ONCE, stop - at)))
        return content.hexdigest()
