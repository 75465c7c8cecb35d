"""The tensors in a folder of safetensors files.

The safetensors package checks each file. The bytes are read here, because its numpy reader has no bfloat16 or
fp8, and its torch reader would load torch into every worker.
"""

import contextlib
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO

import safetensors

from baton_engine.notes import remembered
from baton_kernels.weights import Source, Stored
from baton_wire.folder import read_object
from baton_wire.settings import StartupError

INDEX = "model.safetensors.index.json"
_HASHED_AT_ONCE = 1 << 20


def shards(folder: Path) -> list[str]:
    """The names of the files that the index lists."""
    listed = read_object(folder / INDEX).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(name, str) for name in listed.values()):
        raise StartupError(f"{folder / INDEX} is damaged: it has no weight_map. Delete it and start again.")
    return sorted(set(listed.values()))


def _paths(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():  # as in transformers, it wins over an index
        return [folder / "model.safetensors"]
    if (folder / INDEX).exists():
        return [folder / name for name in shards(folder)]
    if found := sorted(folder.glob("*.safetensors")):
        return found
    raise StartupError(
        f"{folder} has no .safetensors file. Baton loads no other format: convert the weights."
    )


def open_all(folder: Path, cache_folder: Path, files: contextlib.ExitStack) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in _paths(folder):
        try:
            own = _File(path, files.enter_context(path.open("rb")), cache_folder).tensors
        except (OSError, safetensors.SafetensorError) as error:
            raise StartupError(
                f"Cannot read the weights in {path}: {error}. Download the file again."
            ) from None
        if doubled := own.keys() & tensors.keys():
            raise StartupError(
                f"{min(doubled)} is in {path.name} and in another file of {folder}. Remove one."
            )
        tensors |= own
    return tensors


class _File:
    """Opened once, so that what is packed is what was hashed, whatever takes the file's name meanwhile."""

    def __init__(self, path: Path, file: BinaryIO, cache_folder: Path) -> None:
        self._path = path
        self._file = file
        self._opened = stat = os.fstat(file.fileno())
        self._identity = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        self._notes = cache_folder / "digests"
        with safetensors.safe_open(f"/dev/fd/{file.fileno()}", "numpy"):
            data = 8 + int.from_bytes(self._read(0, 0, 8), "little")
            header = json.loads(self._read(0, 8, data - 8))
        header.pop("__metadata__", None)
        self._spans = {name: [data + at for at in entry["data_offsets"]] for name, entry in header.items()}
        self.tensors = {
            name: Stored(entry["dtype"], tuple(entry["shape"]), self._source(name))
            for name, entry in header.items()
        }

    def _source(self, name: str) -> Source:
        return Source(partial(self._read, self._spans[name][0]), lambda: self._digests[name])

    def _read(self, start: int, offset: int, size: int) -> bytes:
        data, now = os.pread(self._file.fileno(), size, start + offset), os.fstat(self._file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns):
            raise StartupError(
                f"{self._path} was changed while it was being read. Start again once it is whole."
            )
        return data

    def _hash(self, start: int, stop: int) -> str:
        content = hashlib.sha256()
        for at in range(start, stop, _HASHED_AT_ONCE):
            content.update(self._read(at, 0, min(_HASHED_AT_ONCE, stop - at)))
        return content.hexdigest()

    def _hash_all(self) -> dict[str, str]:
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            hashes = threads.map(lambda span: self._hash(*span), self._spans.values())
            return dict(zip(self._spans, hashes, strict=True))

    @cached_property
    def _digests(self) -> dict[str, str]:
        """Of each tensor's content. They are remembered until the file is touched."""
        return remembered(self._notes, self._identity, self._hash_all)
