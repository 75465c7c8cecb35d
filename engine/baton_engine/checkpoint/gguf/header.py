"""Reads the metadata and the tensor listing of a GGUF file, which may be split into shards.

The gguf package's reader needs the whole file on disk. This one asks only for the bytes at the start, so it
also reads a file on the hub.
"""

import contextlib
import math
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType

from baton_config.settings import StartupError
from baton_engine.checkpoint.gguf import tensors
from baton_engine.checkpoint.gguf.tensors import Entry, FilePart
from baton_engine.checkpoint.open_file import identity
from baton_kernels import ggml
from baton_kernels.weights import Source

_TYPES = ("F32", "F16", "BF16", *ggml.TYPES)
_TYPE_NAMES = MappingProxyType({kind.value: kind.name for kind in gguf.GGMLQuantizationType})
_FIRST_READ, _LARGEST_READ, _LARGEST_HEADER = 1 << 16, 1 << 22, 1 << 28  # bytes
_UINT32, _UINT64 = struct.Struct("<I"), struct.Struct("<Q")


class File(NamedTuple):
    """One shard, on disk or on the hub."""

    name: str
    size: int
    read: Callable[[int, int], bytes]  # takes an offset and a size
    identity: list[str | int] | None = None  # None until the file is on disk


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    parts: list[FilePart]
    rope_factors: dict[str, list[float]]  # the values of the tensors that belong in a config

    @property
    def tensors(self) -> dict[str, Entry]:
        return {name: entry for part in self.parts for name, entry in part.tensors.items()}


class _Cursor:
    """Decodes a file's values in order, reading ahead in chunks that grow."""

    def __init__(self, file: File) -> None:
        self.position = 0
        self._file = file
        self._data = bytearray()

    def take(self, size: int) -> bytearray:
        start, self.position, known = self.position, self.position + size, len(self._data)
        if self.position > known:
            if self.position > self._file.size:
                raise ValueError(f"it ends after {self._file.size:,} bytes, and its header calls for more")
            if self.position > _LARGEST_HEADER:
                raise ValueError(f"its header claims more than {_LARGEST_HEADER:,} bytes")
            stop = min(self.position + min(_FIRST_READ + 8 * known, _LARGEST_READ), self._file.size)
            self._data += self._file.read(known, stop - known)
        return self._data[start : self.position]

    def number(self, layout: struct.Struct) -> int:
        return int(layout.unpack(self.take(layout.size))[0])

    def text(self) -> str:
        """Read a string. llama.cpp never checks that one is UTF-8, and some exporters cut a character."""
        return self.take(self.number(_UINT64)).decode(errors="backslashreplace")

    def values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[kind])
        return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())

    def value(self) -> Any:
        """Read a typed value. A float32 becomes its shortest decimal, as the original config had it."""
        if (kind := GGUFValueType(self.number(_UINT32))) == GGUFValueType.ARRAY:
            return self.values(GGUFValueType(self.number(_UINT32)), self.number(_UINT64))
        (value,) = self.values(kind, 1)
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def entry(self) -> Entry:
        """Read a tensor's description. Its start is relative to the end of the header."""
        shape = self.values(GGUFValueType.UINT64, self.number(_UINT32))[::-1]
        number, start = self.number(_UINT32), self.number(_UINT64)
        if (kind := _TYPE_NAMES.get(number, f"number {number}")) not in _TYPES:
            return Entry(kind, shape, start, 0)
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(number)]
        if not 0 < len(shape) <= 4 or not all(shape) or shape[-1] % block_size:
            raise ValueError(f"a tensor of type {kind} has the shape {shape}")
        return Entry(kind, shape, start, math.prod(shape) // block_size * block_bytes)

    def table(self, count: int, read: Callable[[], Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for _ in range(count):
            if (name := self.text()) in found:
                raise ValueError(f"it has {name} twice")
            found[name] = read()
        return found


def _parse_part(file: File) -> tuple[dict[str, Any], FilePart]:
    cursor = _Cursor(file)
    if file.size < 4 or cursor.take(4) != b"GGUF":
        raise ValueError("it does not begin as a GGUF file does")
    if (version := cursor.number(_UINT32)) not in (2, 3):
        raise ValueError(f"it is of version {version}" if version & 0xFFFF else "it is big-endian")
    num_tensors, num_keys = cursor.number(_UINT64), cursor.number(_UINT64)
    metadata, entries = cursor.table(num_keys, cursor.value), cursor.table(num_tensors, cursor.entry)
    _check_types(file, entries)
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment.bit_count() != 1:
        raise ValueError(f"its alignment is {alignment!r}")
    data_start = cursor.position + -cursor.position % alignment
    entries = {name: entry._replace(start=data_start + entry.start) for name, entry in entries.items()}
    _check_offsets(file, entries, alignment)
    return metadata, FilePart(file.name, file.identity, entries)


def _check_types(file: File, entries: dict[str, Entry]) -> None:
    for name, entry in entries.items():
        if entry.type not in _TYPES:
            raise StartupError(
                f"In {file.name}, the tensor {name} is of type {entry.type}, and Baton reads "
                f"{', '.join(_TYPES)}. Choose another file of this model."
            )


def _check_offsets(file: File, entries: dict[str, Entry], alignment: int) -> None:
    previous, previous_end = "", 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].start):
        if entry.start % alignment:
            raise ValueError(f"the offset of the tensor {name} is no multiple of {alignment}")
        if entry.start < previous_end:
            raise ValueError(f"the tensor {name} overlaps {previous}")
        previous, previous_end = name, entry.start + entry.size
        if previous_end > file.size:
            raise ValueError(f"it ends after {file.size:,} bytes, before the tensor {name} does")


def _unreadable(name: str, error: Exception, *, on_disk: bool = True) -> StartupError:
    advice = "Download the file again." if on_disk else "Choose another file of this model."
    return StartupError(f"Cannot read {name}: {error!s:.200}. {advice}")


def parse(files: Sequence[File]) -> Header:
    """Read the header of a model, given all of its shards in order."""
    metadata, parts, rope_factors = [], [], {}
    for number, file in enumerate(files):
        try:
            own, part = _parse_part(file)
            for name in part.tensors.keys() & tensors.IN_THE_CONFIG:
                rope_factors[name] = _values(file, part.tensors[name])
        except (OSError, ValueError, struct.error) as error:
            raise _unreadable(file.name, error, on_disk=file.identity is not None) from None
        if (own.get("split.no", 0), own.get("split.count") or 1) != (number, len(files)):
            raise StartupError(
                f"{file.name} is part {own.get('split.no', 0) + 1} of {own.get('split.count') or 1}. "
                "Give the parts the names that they were published under."
            )
        metadata.append(own)
        parts.append(part)
    header = Header(metadata[0], parts, rope_factors)
    if (count := header.metadata.get("split.tensors.count", len(header.tensors))) != len(header.tensors):
        raise StartupError(
            f"The parts of {files[0].name} hold {len(header.tensors)} tensors, but should hold {count}. "
            "Download them again."
        )
    return header


def _values(file: File, entry: Entry) -> list[float]:
    source = Source(lambda at, size: file.read(entry.start + at, size), str)
    return list(tensors.weight(entry, source, vector=True).read().tolist())


def read(paths: Sequence[Path]) -> Header:
    with contextlib.ExitStack() as opened:

        def on_disk(path: Path) -> File:
            try:
                descriptor = opened.enter_context(path.open("rb")).fileno()
            except OSError as error:
                raise _unreadable(str(path), error) from None
            stat = os.fstat(descriptor)
            return File(
                str(path), stat.st_size, lambda at, size: os.pread(descriptor, size, at), identity(path, stat)
            )

        return parse([on_disk(path) for path in paths])
