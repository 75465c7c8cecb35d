"""The cache's files. Every method but `reset` and `can_hold` can block, so only I/O threads may call them.

A file holds one entry of a block table: `MAGIC`, the metadata's size (four bytes, little-endian), the
metadata of a KV transfer in msgpack, and the blocks. It appears by an atomic rename, so workers share a
folder without locks.

A file's modification time is when it was last used. That gives the order of eviction, and it makes a reset
instant: entries that were last used before the reset count as absent, even if a late write adds them after.
"""

import contextlib
import os
import re
import stat
import tempfile
import time
from collections.abc import Generator, Iterator
from pathlib import Path

import msgpack
import msgspec

from baton_engine.kv.transfer import checksum
from baton_wire.metadata import BlockMetadata

MAGIC = b"baton kv 1\n"
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}-")  # files with other names are never removed
_SCANS_PER_FILL = 32  # a worker scans the folder whenever it has written 1/32 of the capacity
_FILL_TARGET = 7 / 8  # of the capacity, so that four workers stay within it between their scans
_NEVER = -1


def entry_name(block_hash: bytes, table: int) -> str:
    return f"{block_hash.hex()}-{table}"


class Folder:
    def __init__(self, root: Path, size: int) -> None:
        self._root = root.expanduser().absolute()
        self.path = self._root / "entries"
        self._reset_marker = self._root / "last-reset"  # its modification time is that of the reset
        self._capacity = size
        self._bytes_since_scan = size
        self._root_mode: int | None = None
        self._own_reset_ns = _NEVER

    def create(self) -> None:
        """Make the folder, or make it again with the same permissions after it was deleted."""
        with contextlib.suppress(FileExistsError):
            self._root.mkdir(parents=True)
            if self._root_mode is not None:
                self._root.chmod(self._root_mode)
        self._root_mode = stat.S_IMODE(self._root.stat().st_mode)
        self.path.mkdir(0o700, exist_ok=True)
        if self.path.stat().st_uid != os.getuid():
            raise PermissionError(0, "it belongs to another user")
        self.path.chmod(0o700)  # a prompt can be recovered from its KV

    def reset(self) -> None:
        """Hide every entry from this worker at once. `clear` then hides them from the others too."""
        self._own_reset_ns = time.time_ns()

    def last_reset_ns(self) -> int:
        """When this worker, or any that shares the folder, last reset the cache."""
        with contextlib.suppress(OSError):
            # A time in the future comes from a wrong clock, and would hide new entries too.
            if (recorded := self._reset_marker.lstat().st_mtime_ns) <= time.time_ns():
                return max(recorded, self._own_reset_ns)
        return self._own_reset_ns

    def has(self, name: str, last_reset_ns: int) -> bool:
        with contextlib.suppress(OSError):
            return (self.path / name).stat().st_mtime_ns > last_reset_ns
        return False

    def touch(self, name: str, used_ns: int, last_reset_ns: int) -> bool:
        """Mark an entry as used. Return False if there is no such entry."""
        with contextlib.suppress(OSError):
            if self.has(name, last_reset_ns):
                os.utime(self.path / name, ns=(used_ns, used_ns))
                return True
        return False

    def read(self, name: str) -> tuple[BlockMetadata, memoryview]:
        """Return an entry's metadata and payload, which are not yet checked. Raises OSError or ValueError."""
        descriptor = os.open(self.path / name, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO would block otherwise
        try:  # no file object, since after each system call this thread has to win back the GIL
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or status.st_uid != os.getuid():
                raise ValueError("it is not a regular file of this user")
            content = memoryview(os.read(descriptor, status.st_size))
        finally:
            os.close(descriptor)
        if content[: len(MAGIC)] != MAGIC:
            raise ValueError("it is not an entry of this version")
        start = len(MAGIC) + 4
        end = start + int.from_bytes(content[len(MAGIC) : start], "little")
        try:
            return msgspec.convert(msgpack.unpackb(content[start:end]), BlockMetadata), content[end:]
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from None

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / name).unlink()

    def can_hold(self, num_bytes: int) -> bool:
        return num_bytes <= _FILL_TARGET * self._capacity

    def write(self, name: str, metadata: BlockMetadata, payload: memoryview, used_ns: int) -> None:
        """Save an entry. There is no fsync, since its checksum detects what a power cut leaves."""
        header = msgpack.packb(msgspec.to_builtins(metadata) | {"checksum": checksum(payload)})
        header = MAGIC + len(header).to_bytes(4, "little") + header
        try:
            self._write_atomically(name, header, payload, used_ns)
        except FileNotFoundError:  # the folder may be deleted at any time
            self.create()
            self._write_atomically(name, header, payload, used_ns)

    def _write_atomically(self, name: str, header: bytes, payload: memoryview, used_ns: int) -> None:
        descriptor, temporary = tempfile.mkstemp(prefix=f"{name}.", dir=self.path)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(header)
                file.write(payload)
            os.utime(temporary, ns=(used_ns, used_ns))
            Path(temporary).replace(self.path / name)
        except OSError:
            self.remove(temporary)
            raise

    def make_room(self, num_bytes: int) -> Iterator[None]:
        """Evict the least recently used entries before a write, if a scan is due. Yield after each file."""
        self._bytes_since_scan += num_bytes
        if self._bytes_since_scan * _SCANS_PER_FILL <= self._capacity:
            return
        self._bytes_since_scan, files = 0, []
        for name, status in self._scan():
            files.append((status.st_mtime_ns, status.st_size, name))
            yield
        excess = num_bytes + sum(size for _, size, _ in files) - _FILL_TARGET * self._capacity
        for _, size, name in sorted(files):
            if excess <= 0:
                break
            self.remove(name)
            excess -= size
            yield

    def clear(self) -> Generator[None]:
        """Record the last `reset` in the folder, and delete the entries it hid. Yield after each file."""
        reset_ns = self.last_reset_ns()
        with contextlib.suppress(OSError):  # a full disk has no room for the marker, but can still delete
            os.close(os.open(self._reset_marker, os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600))
            os.utime(self._reset_marker, ns=(reset_ns, reset_ns))
        yield
        for name, status in self._scan():
            if not reset_ns < status.st_mtime_ns <= time.time_ns():
                self.remove(name)
            yield

    def _scan(self) -> Iterator[tuple[str, os.stat_result]]:
        """List the entries, and the temporary files of killed workers, which age out like entries."""
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as files:
            for file in files:
                with contextlib.suppress(OSError):
                    if _ENTRY_NAME.match(file.name):
                        yield file.name, file.stat()
