"""The tensors in a folder of safetensors files.

The safetensors package checks each file. The bytes are read here, because its numpy reader has no bfloat16 or
fp8, and its torch reader would load torch into every worker.
"""

import contextlib
import hashlib
import json
import math
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MappingProxyType

import numpy as np
import safetensors

from baton_engine.config import read_json
from baton_kernels.ops import Floats, Weight
from baton_wire.metadata import digest
from baton_wire.settings import StartupError

_STORED_AS = MappingProxyType({"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E4M3": "u1"})


@dataclass(frozen=True)
class _Tensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int

    def rows(self, start: int, stop: int) -> Floats:
        stored, width = np.dtype(_STORED_AS[self.dtype]), math.prod(self.shape[1:])
        raw = np.fromfile(
            self.path, stored, (stop - start) * width, offset=self.offset + start * width * stored.itemsize
        )
        raw = raw.reshape(-1, *self.shape[1:])
        if self.dtype == "BF16":
            return (raw.astype(np.uint32) << 16).view(np.float32)
        if self.dtype == "F8_E4M3":  # moved to the top of a float16, a code is its value over 256
            halves = (raw.view(np.int8).astype(np.int16) << 7 & ~0x4000).view(np.float16)
            return np.where(raw & 0x7F == 0x7F, np.float32("nan"), halves.astype(np.float32) * 256)
        return raw.astype(np.float32)


def _files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if index.exists():
        return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
    if found := sorted(folder.glob("*.safetensors")):
        return found
    raise StartupError(
        f"{folder} has no .safetensors file. Baton loads no other format: convert the weights."
    )


def _tensors(path: Path) -> dict[str, _Tensor]:
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (OSError, safetensors.SafetensorError) as error:
        raise StartupError(f"Cannot read the weights in {path}: {error}. Download the file again.") from None
    header.pop("__metadata__", None)
    return {
        name: _Tensor(path, entry["dtype"], tuple(entry["shape"]), 8 + length + begin, end - begin)
        for name, entry in header.items()
        for begin, end in [entry["data_offsets"]]
    }


class Checkpoint:
    def __init__(self, folder: Path, scale_block: tuple[int, int] | None = None) -> None:
        """`scale_block` is the rows and columns that share a scale, if the weights are fp8."""
        self._folder = folder
        self._scale_block = scale_block
        self._files = _files(folder)
        self._tensors = {name: tensor for path in self._files for name, tensor in _tensors(path).items()}

    def weight(self, name: str, *shape: int) -> Weight:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise StartupError(
                f"The weights in {self._folder} lack {name}, which the model's config calls for."
            )
        if tensor.shape != shape:
            raise StartupError(
                f"{name} has the shape {tensor.shape}, but the model's config calls for {shape}."
            )
        if tensor.dtype not in _STORED_AS or (tensor.dtype == "F8_E4M3" and not self._scale_block):
            raise StartupError(f"{name} is {tensor.dtype}, which Baton cannot read. Use unquantized weights.")
        if tensor.dtype == "F8_E4M3" and self._scale_block:
            grid = (-(-size // block) for size, block in zip(shape, self._scale_block, strict=True))
            scales = self.weight(f"{name}_scale_inv", *grid)
            return Weight(name, shape, partial(_scaled_rows, tensor, scales, self._scale_block))
        return Weight(name, shape, tensor.rows)

    def digest(self, cache_folder: Path) -> str:
        """Of the tensors' content, however they are sharded. It is remembered until a file is touched."""
        stats = [(str(path.resolve()), path.stat()) for path in self._files]
        key = [(path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats]
        note = cache_folder / "digests" / digest(key)
        with contextlib.suppress(OSError, ValueError):
            if len(known := bytes.fromhex(note.read_text())) == hashlib.sha256().digest_size:
                return known.hex()
        content = hashlib.sha256()
        for name, tensor in sorted(self._tensors.items()):
            content.update(json.dumps([name, tensor.dtype, tensor.shape]).encode())
            with tensor.path.open("rb") as file:
                for done in range(0, tensor.size, 1 << 20):
                    content.update(
                        os.pread(file.fileno(), min(1 << 20, tensor.size - done), tensor.offset + done)
                    )
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(content.hexdigest())
        return content.hexdigest()


def _scaled_rows(codes: _Tensor, scales: Weight, block: tuple[int, int], start: int, stop: int) -> Floats:
    rows, columns = np.arange(start, stop) // block[0], np.arange(codes.shape[1]) // block[1]
    return codes.rows(start, stop) * scales.read()[np.ix_(rows, columns)]
