"""A weight file, opened once, so that the bytes loaded are the bytes hashed even if the path is replaced."""

import contextlib
import hashlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from pathlib import Path

from baton_config.settings import StartupError
from baton_engine.checkpoint.disk_memo import memoize_on_disk
from baton_kernels.weights import Source

_HASH_CHUNK_BYTES = 1 << 20
_CACHED_READS = 6  # every slice of a transposed matrix reads the whole matrix, and its scales


def identity(path: Path, stat: os.stat_result) -> list[str | int]:
    """Return a stamp that changes whenever the file is modified or replaced."""
    return [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def blank_source(name: str) -> Source:
    """Stand in for a tensor that is not downloaded yet. It reads as zeros."""
    return Source(lambda _, size: bytes(size), lambda: name)


class OpenFile:
    def __init__(self, path: Path, cache_folder: Path, files: contextlib.ExitStack) -> None:
        self._path = path
        self._file = files.enter_context(path.open("rb"))
        self._stat_at_open = os.fstat(self.fileno())
        self._digest_folder = cache_folder / "digests"
        self._cached_read = lru_cache(_CACHED_READS)(self.read)
        files.callback(self._cached_read.cache_clear)
        self.identity = identity(path, self._stat_at_open)

    def fileno(self) -> int:
        return self._file.fileno()

    def read(self, start: int, size: int) -> bytes:
        data, now = os.pread(self.fileno(), size, start), os.fstat(self.fileno())
        if (now.st_size, now.st_mtime_ns) != (self._stat_at_open.st_size, self._stat_at_open.st_mtime_ns):
            raise StartupError(
                f"{self._path} was changed while it was being read. Start again once it is whole."
            )
        return data

    def sources(self, spans: Mapping[str, Sequence[int]]) -> dict[str, Source]:
        """Map each tensor's (start, stop) to a `Source`. The digests are cached until the file changes."""

        def hash_all() -> dict[str, str]:
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                hashes = threads.map(lambda span: self._hash(*span), spans.values())
                return dict(zip(spans, hashes, strict=True))

        def source(name: str) -> Source:
            start = spans[name][0]
            return Source(lambda at, size: self._cached_read(start + at, size), lambda: digests()[name])

        digests = cache(partial(memoize_on_disk, self._digest_folder, self.identity, hash_all))
        return {name: source(name) for name in spans}

    def _hash(self, start: int, stop: int) -> str:
        content = hashlib.sha256()
        for at in range(start, stop, _HASH_CHUNK_BYTES):
            content.update(self.read(at, min(_HASH_CHUNK_BYTES, stop - at)))
        return content.hexdigest()
