"""The folder of copies, which the services of a host share. A copy lasts as long as a process holds it.

To hold a copy is to have a shared lock on its folder, so a process that is killed holds nothing.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

FOLDER = "versions"  # in the cache folder
PIECE_BYTES = 4 << 20

Files = Iterable[tuple[str, Iterable[bytes]]]  # names in ascending order, each with its content in pieces

_DIGEST = re.compile(r"[0-9a-f]{32}")
_OWN_FOLDER = re.compile(r"[0-9a-f]{32}(\.unfinished)?")
_FILE_NAME = re.compile(r"[^./\0][^/\0]*")


class Copy:
    """A hold on a folder of files that never change. Workers keep what they derive from them in it too."""

    def __init__(self, folder: Path, lock: int) -> None:
        self.digest = folder.name
        self.folder = folder
        self.names = sorted(path.name for path in folder.iterdir() if _FILE_NAME.fullmatch(path.name))
        self._lock = lock

    def release(self) -> None:
        os.close(self._lock)
        Store(self.folder.parents[1]).sweep()


def read_pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while piece := file.read(PIECE_BYTES):
            yield piece


class Store:
    def __init__(self, cache_folder: Path) -> None:
        self.folder = cache_folder.absolute() / FOLDER

    def hold(self, digest: str) -> Copy | None:
        """Hold a copy if this host has it."""
        folder = self.folder / digest
        lock = _lock(folder, fcntl.LOCK_SH) if _DIGEST.fullmatch(digest) else None
        return None if lock is None else Copy(folder, lock)

    def add(self, files: Files) -> Copy:
        """Write a copy and hold it. It gets its name only when it is whole."""
        lock = None
        while lock is None:  # another process may sweep the folder away before it is locked
            (unfinished := self._unfinished_folder()).mkdir(parents=True)
            lock = _lock(unfinished, fcntl.LOCK_SH)
        try:
            digest = _write(unfinished, files)
            while (copy := self.hold(digest)) is None:
                try:
                    unfinished.rename(self.folder / digest)
                except OSError:
                    if not (self.folder / digest).is_dir():  # or another process has just added it
                        raise
            return copy
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
            os.close(lock)

    def sweep(self) -> None:
        """Remove the copies that no process holds."""
        for folder in self.folder.glob("*/"):
            if _OWN_FOLDER.fullmatch(folder.name):
                with contextlib.suppress(OSError):
                    self._remove_unless_held(folder)

    def _remove_unless_held(self, folder: Path) -> None:
        if (lock := _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)) is not None:
            try:  # renamed first, so that a kill leaves no part of a copy under its name
                shutil.rmtree(folder.rename(self._unfinished_folder()))
            finally:
                os.close(lock)

    def _unfinished_folder(self) -> Path:
        return self.folder / f"{secrets.token_hex(16)}.unfinished"


def _lock(folder: Path, kind: int) -> int | None:
    """Return a descriptor that locks the folder, or None if the folder is gone or the lock is taken."""
    with contextlib.ExitStack() as on_failure, contextlib.suppress(FileNotFoundError, BlockingIOError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        on_failure.callback(os.close, descriptor)
        fcntl.flock(descriptor, kind)
        if os.path.samestat(os.fstat(descriptor), folder.stat()):
            on_failure.pop_all()
            return descriptor
    return None


def _write(folder: Path, files: Files) -> str:
    """Write the files, and return the digest of their names and contents."""
    whole = xxhash.xxh3_128()
    for name, pieces in files:
        if not _FILE_NAME.fullmatch(name):
            raise OSError(f"{name!r:.80} is no plain file name")
        content = xxhash.xxh3_128()
        with (folder / name).open("xb") as file:
            for piece in pieces:
                file.write(piece)
                content.update(piece)
        whole.update(f"{name}/{content.hexdigest()}/".encode())
    return whole.hexdigest()
