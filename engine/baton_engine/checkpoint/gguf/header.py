"""Reads the metadata and the tensor listing of a GGUF file, which may be split into shards."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
from numpy.typing import DTypeLike, NDArray

from baton_config.settings import StartupError
from baton_engine.checkpoint.gguf.tensors import Entry, FilePart
from baton_engine.checkpoint.open_file import identity
from baton_kernels import ggml

_TYPES = ("F32", "F16", "BF16", *ggml.TYPES)


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    parts: list[FilePart]

    @property
    def tensors(self) -> dict[str, Entry]:
        return {name: entry for part in self.parts for name, entry in part.tensors.items()}


class _Reader(gguf.GGUFReader):
    """The gguf package's reader, changed to detect truncation and to read large arrays quickly."""

    def _get(
        self,
        offset: int,
        dtype: DTypeLike,
        count: int = 1,
        override_order: Literal["I", "S", "<"] | None = None,
    ) -> NDArray[Any]:
        try:
            return np.frombuffer(self.data.data, dtype, int(count), int(offset))
        except (ValueError, OverflowError):
            raise ValueError(
                f"it ends after {len(self.data):,} bytes, and its header calls for more"
            ) from None

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[gguf.GGUFValueType]]:
        if raw_type == gguf.GGUFValueType.ARRAY:
            kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
            if scalar := self.gguf_scalar_to_np.get(kind):
                count = self._get(orig_offs + 4, np.uint64)
                parts = [self._get(orig_offs, np.uint32), count, self._get(orig_offs + 12, scalar, count[0])]
                return 12 + parts[2].nbytes, parts, [2], [gguf.GGUFValueType.ARRAY, kind]
        return super()._get_field_parts(orig_offs, raw_type)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        names = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
        for field in fields:
            number = int(field.parts[4][0])
            if (kind := names.get(number, f"number {number}")) not in _TYPES:
                raise StartupError(
                    f"The tensor {field.name} is of type {kind}, and Baton reads {', '.join(_TYPES)}. "
                    "Choose another file of this model, such as Q4_K_M."
                )
        self._check_offsets(int(start_offs), fields)
        super()._build_tensors(int(start_offs), fields)

    def _check_offsets(self, data_start: int, fields: list[gguf.ReaderField]) -> None:
        """Refuse misaligned, overlapping or truncated tensors, which the gguf package would accept."""
        previous, previous_end = "", 0
        for field in sorted(fields, key=lambda field: int(field.parts[5][0])):
            shape, (kind,), (offset,) = (part.tolist() for part in field.parts[3:])
            if offset % int(self.alignment):
                raise ValueError(f"the offset of the tensor {field.name} is no multiple of {self.alignment}")
            if offset < previous_end:
                raise ValueError(f"the tensor {field.name} overlaps {previous}")
            block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            previous, previous_end = field.name, offset + math.prod(shape) * block_bytes // block_size
            if data_start + previous_end > len(self.data):
                raise ValueError(f"it ends after {len(self.data):,} bytes, before the tensor {previous} does")


def _value(field: gguf.ReaderField) -> Any:
    """Return a field's value. A float32 becomes its shortest decimal, as the original config had it."""
    value = field.contents()
    return float(str(np.float32(value))) if field.types == [gguf.GGUFValueType.FLOAT32] else value


def _read_part(path: Path) -> tuple[dict[str, Any], FilePart]:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ValueError("it does not begin as a GGUF file does")
            stamp, reader = identity(path, os.fstat(file.fileno())), _Reader(f"/dev/fd/{file.fileno()}")
        if reader.endianess != gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian")
        metadata = {name: _value(field) for name, field in reader.fields.items()}
    except (OSError, ValueError, LookupError, RecursionError) as error:
        raise StartupError(f"Cannot read {path}: {error!s:.200}. Download the file again.") from None
    tensors = {
        info.name: Entry(info.tensor_type.name, info.shape[::-1].tolist(), info.data_offset, info.n_bytes)
        for info in reader.tensors
    }
    return metadata, FilePart(str(path), stamp, tensors)


def read(paths: list[Path]) -> Header:
    metadata, parts = zip(*map(_read_part, paths), strict=True)
    header = Header(metadata[0], list(parts))
    for number, (path, split) in enumerate(zip(paths, metadata, strict=True)):
        if (split.get("split.no", 0), split.get("split.count") or 1) != (number, len(paths)):
            raise StartupError(
                f"{path} is part {split.get('split.no', 0) + 1} of {split.get('split.count') or 1}. "
                "Give the parts the names that they were published under."
            )
    if (count := header.metadata.get("split.tensors.count", len(header.tensors))) != len(header.tensors):
        raise StartupError(
            f"The parts of {paths[0]} hold {len(header.tensors)} tensors, but should hold {count}. "
            "Download them again."
        )
    return header
