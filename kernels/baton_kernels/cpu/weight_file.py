"""The file of packed weights, which one worker writes and all the workers of a host map.

It holds the packed matrices one after another, and then their checksum.
"""

import contextlib
import errno
import fcntl
import hashlib
import inspect
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import xxhash

from baton_kernels import ggml, groups, int4, packed, weights
from baton_kernels.backend import REVISION, BackendError
from baton_kernels.cache import Bytes
from baton_kernels.code_digest import code_digest
from baton_kernels.cpu import cores, grouped_panels
from baton_kernels.cpu import packing as packer
from baton_kernels.cpu.memory import map_file
from baton_kernels.cpu.packing import Packing
from baton_kernels.graph import describe

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = 16
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def packer_version() -> str:
    """Identify the code between a checkpoint's bytes and the packed file's, so no change to it is missed."""
    modules = (weights, groups, ggml, packed, int4, packer, grouped_panels, sys.modules[__name__])
    code = code_digest(Path(inspect.getfile(module)) for module in modules)
    return f"{REVISION} {code}"  # REVISION covers the search for int4's scales, which is in C++


def map_packed(packings: Sequence[Packing], folder: Path) -> dict[Packing, Bytes]:
    """Map the packed matrices, packing them first if no valid file holds them.

    The file's name hashes all that decides its bytes, so it is never stale and may be deleted at any time.
    """
    name = hashlib.sha256(repr((packer_version(), describe(tuple(packings)))).encode()).hexdigest()[:32]
    path = folder / "weights" / name
    ends = list(accumulate(packing.size for packing in packings))
    try:
        if (mapped := _map_if_valid(path, ends[-1])) is None:  # a folder that has it need not be writable
            mapped = _pack_once(packings, path, ends[-1])
    except OSError as error:
        advice = "Make room there, or choose" if error.errno in _DISK_FULL else "Choose"
        raise BackendError(
            f"Cannot keep {ends[-1] / 1e6:,.0f} MB of packed weights in {path.parent}: {error.strerror}. "
            f"{advice} another folder with --cache-dir."
        ) from None
    with contextlib.suppress(OSError):
        os.utime(path)  # `baton cache` shows when it was last used
    return {packing: mapped[end - packing.size : end] for packing, end in zip(packings, ends, strict=True)}


def _pack_once(packings: Sequence[Packing], path: Path, size: int) -> Bytes:
    """Write the file under a lock, so that one worker packs it while the others wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (mapped := _map_if_valid(path, size)) is None:
            _write(packings, path, size)
            mapped = _map_if_valid(path, size)
    if mapped is None:
        raise OSError(errno.EIO, "what was written there reads back changed")
    return mapped


def _map_if_valid(path: Path, size: int) -> Bytes | None:
    """Map the file if its size and checksum are right. Checking also pages it in for the first request."""
    try:
        if path.stat().st_size != size + _CHECKSUM_BYTES:
            return None
        mapped = map_file(path)
    except FileNotFoundError:
        return None
    return mapped if xxhash.xxh3_128_digest(mapped[:size].data) == mapped[size:].tobytes() else None


def _packed_pieces(packings: Sequence[Packing]) -> Iterator[Bytes]:
    """Pack on all cores and yield the pieces in order. Few are in flight, which bounds the memory."""
    threads, pending = cores.default_threads(), deque[Future[Bytes]]()
    with ThreadPoolExecutor(threads) as pool:
        for piece in (piece for packing in packings for piece in packing.pieces()):
            pending.append(pool.submit(piece))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (piece.result() for piece in pending)


def _write(packings: Sequence[Packing], path: Path, size: int) -> None:
    logger.info("Packing %s MB of weights; later starts reuse them", f"{size / 1e6:,.0f}")
    partial = path.with_suffix(".partial")
    reported, checksum = time.monotonic(), xxhash.xxh3_128()
    try:
        with partial.open("wb") as file:
            for piece in _packed_pieces(packings):
                file.write(piece.data)
                checksum.update(piece.data)
                if time.monotonic() > reported + 3:
                    reported = time.monotonic()
                    logger.info("Packed %d%%", 100 * file.tell() // size)
            file.write(checksum.digest())
            file.flush()
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):  # so that it is read back in huge pages
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
