"""The files. Each is one entry of a table: `MAGIC`, the metadata's size, the metadata and the blocks.

The size is four bytes, lowest first, and the metadata is what a transfer carries, in msgpack. A file appears
whole or not at all, so workers share a folder without locks. Those that were used longest ago go first.
"""

import contextlib
import os
import re
import tempfile
from pathlib import Path

import msgpack
import msgspec

from baton_engine.intake import checksum
from baton_wire.metadata import BlockMetadata
from baton_wire.settings import StartupError

MAGIC = b"baton kv 1\n"
_OURS = re.compile(r"[0-9a-f]{64}-")  # nothing else is ever removed
_SURVEYS = 32  # while a worker writes the folder's size
_KEPT_SHARE = 7 / 8  # so that four workers stay within the size between their surveys


class Folder:
    def __init__(self, root: Path, size: int) -> None:
        self._path = root.expanduser().absolute() / "entries"
        self._size = size
        self._unsurveyed = size
        try:
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            if self._path.stat().st_uid != os.getuid():
                raise PermissionError(0, "it belongs to another user")
            self._path.chmod(0o700)  # KV gives its prompt away
        except OSError as error:
            raise StartupError(
                f"Cannot keep KV in {self._path}: {error.strerror}. Choose another --kv-disk-cache."
            ) from None

    def has(self, name: str) -> bool:
        return os.access(self._path / name, os.F_OK)

    def touch(self, name: str, nanoseconds: int) -> bool:
        """Whether it is there."""
        with contextlib.suppress(OSError):
            os.utime(self._path / name, ns=(nanoseconds, nanoseconds))
            return True
        return False

    def read(self, name: str) -> tuple[BlockMetadata, memoryview]:
        """Raises OSError or ValueError. What it returns is yet to be judged."""
        content, start = memoryview((self._path / name).read_bytes()), len(MAGIC) + 4
        if content[: len(MAGIC)] != MAGIC:
            raise ValueError("it is no entry of this version")
        end = start + int.from_bytes(content[len(MAGIC) : start], "little")
        try:
            return msgspec.convert(msgpack.unpackb(content[start:end]), BlockMetadata), content[end:]
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from None

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self._path / name).unlink()

    def write(self, name: str, metadata: BlockMetadata, payload: memoryview, nanoseconds: int) -> None:
        """Fills in the checksum, which also finds what a power cut leaves, so nothing is synced."""
        if len(payload) > _KEPT_SHARE * self._size:
            return
        self._unsurveyed += len(payload)
        if self._unsurveyed * _SURVEYS > self._size:
            self._make_room(len(payload))
        header = msgpack.packb(msgspec.to_builtins(metadata) | {"checksum": checksum(payload)})
        descriptor, partial = tempfile.mkstemp(prefix=f"{name}.", dir=self._path)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(MAGIC + len(header).to_bytes(4, "little") + header)
                file.write(payload)
            os.utime(partial, ns=(nanoseconds, nanoseconds))
            Path(partial).replace(self._path / name)
        except OSError:
            self.remove(partial)
            raise

    def _make_room(self, wanted: int) -> None:
        """What a killed worker left half written ages like any entry."""
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        found, self._unsurveyed = [], 0
        for entry in os.scandir(self._path):
            with contextlib.suppress(OSError):
                if _OURS.match(entry.name):
                    found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        excess = wanted + sum(size for _, size, _ in found) - _KEPT_SHARE * self._size
        for _, size, name in sorted(found):
            if excess <= 0:
                break
            self.remove(name)
            excess -= size
