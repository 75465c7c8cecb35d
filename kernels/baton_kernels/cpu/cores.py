"""The cores that this process may use, and its slot in the table through which workers share them."""

import contextlib
import fcntl
import math
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from baton_kernels import cgroups
from baton_kernels.cache import Bytes
from baton_kernels.cpu import _native

_SLOTS = 64


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def quota(mount: Path = cgroups.MOUNT, membership: Path = cgroups.MEMBERSHIP) -> int | None:
    """Return the tightest CPU quota on this process, rounded up to whole cores."""
    cores = cgroups.cpu_quota(mount, membership)
    return None if cores is None else math.ceil(cores)


def default_threads() -> int:
    cores = len(allowed_cores())
    return min(cores, quota() or cores)


@dataclass(frozen=True)
class ClaimSlot:
    table: Bytes
    index: int
    lock: BinaryIO  # the slot is free again when this closes, however the process ends


def share(program: _native.Program, folder: Path) -> ClaimSlot | None:
    """Make a program share its cores with the host's other workers. The result must outlive it."""
    if slot := _take_slot(folder):
        program.share_cores(slot.table, slot.index, list(allowed_cores()))
    return slot


def _take_slot(folder: Path) -> ClaimSlot | None:
    """Lock a free slot in the table of core claims. Returns None on failure, which only costs speed."""
    size = _SLOTS * _native.CLAIM_BYTES
    with contextlib.suppress(OSError):
        (folder / "cores").mkdir(parents=True, exist_ok=True)
        with (folder / "cores/claims-2").open("a+b") as file:
            # Allocated, not just sized: on a full disk, the first store into a hole would be a SIGBUS.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
            table = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
        for index in range(_SLOTS):
            lock = (folder / f"cores/{index}.lock").open("ab")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.close()
            else:
                return ClaimSlot(table, index, lock)
    return None
