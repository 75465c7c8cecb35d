"""Large arrays, in huge pages where the system has them: a step walks far more memory than the TLB covers."""

import contextlib
import mmap
from pathlib import Path

import numpy as np

from baton_kernels.cache import Bytes

_PAGE = 4096


def _as_array(mapping: mmap.mmap) -> Bytes:
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def map_file(path: Path) -> Bytes:
    with path.open("rb") as file:
        return _as_array(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))


def zeros(size: int) -> Bytes:
    """Allocate page-aligned zeros, which take physical memory only when they are first written."""
    return _as_array(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))[:size]


def touch(rows: Bytes) -> None:
    """Pre-fault the pages of `rows` by writing zeros to them, so the rows must not be in use."""
    rows[:, ::_PAGE] = 0


def block_pool(blocks: int, block_bytes: int) -> Bytes:
    # Blocks an even number of pages apart would compete for the same cache sets.
    stride = block_bytes + (_PAGE if block_bytes % (2 * _PAGE) == 0 and block_bytes > 16 * _PAGE else 0)
    return zeros(blocks * stride).reshape(blocks, stride)[:, :block_bytes]
