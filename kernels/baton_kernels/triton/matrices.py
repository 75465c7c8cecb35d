"""Weights as the device holds them. A quantized matrix stays quantized: each of its rows is one record."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from baton_kernels.backend import BackendError
from baton_kernels.groups import BLOCK, Grouping, Groups
from baton_kernels.reference.cache import quantize, spread
from baton_kernels.triton.device import DTYPES, Device
from baton_kernels.weights import INT8_GROUP, Joined, Sliced, Stored, View, Weight

STRIP = 32  # inputs of a grouped matrix whose activations share a scale
_SLICE_VALUES = 1 << 22  # copied at a time, so that the host needs little memory whatever the model
_THREADS = 8
_TYPES = MappingProxyType({**DTYPES, "int8": torch.int8, "zero_point": torch.uint8})
_HALVES = MappingProxyType({"BF16": torch.bfloat16, "F16": torch.float16})


@dataclass(frozen=True)
class Record:
    """A quantized row: its codes, their bits above the fourth, and then each kind of factor."""

    strip: int  # inputs that are multiplied at a time
    group: int
    bits: int
    first_level: int
    low_levels: int  # these two have a byte for each of 16 levels that are not consecutive
    high_levels: int
    scales: str
    offsets: str
    blocks: str
    high_at: int
    scales_at: int
    offsets_at: int
    block_scales_at: int
    block_offsets_at: int
    size: int

    @classmethod
    def of(cls, encoding: Grouping | str, inputs: int) -> "Record":
        if isinstance(encoding, Grouping):
            strip, own, blocks = STRIP, encoding, str(encoding.blocks)
        else:
            strip, own, blocks = INT8_GROUP, Grouping(tuple(range(-128, 128)), INT8_GROUP, "float32"), "none"
        inputs, bits, first = -(-inputs // strip) * strip, own.code_bits, own.levels[0]
        low = high = 0
        if own.levels != tuple(range(first, first + len(own.levels))):
            low, high = np.array(own.levels, np.int8).view(np.int64).tolist()

        def factors(kind: str, each: int) -> int:
            return 0 if kind == "none" else -(-inputs // each) * _TYPES[kind].itemsize

        sizes = [inputs, 0] if bits == 8 else [inputs // 2, inputs * (bits - 4) // 8]
        sizes += [factors(own.scales, own.size), factors(own.offsets, own.size), factors(blocks, BLOCK)]
        sizes += [factors(blocks, BLOCK) * own.has_block_offsets]
        ends = accumulate(-(-size // 16) * 16 for size in sizes)
        return cls(strip, own.size, bits, first, low, high, own.scales, own.offsets, blocks, *ends)

    def pack(self, groups: Groups) -> Tensor:
        out, codes = torch.zeros(len(groups.codes), self.size, dtype=torch.uint8), groups.codes

        def put(at: int, values: Tensor) -> None:
            data = values.contiguous().view(torch.uint8)
            out[:, at : at + data.shape[1]] = data

        def fields(values: np.ndarray, bits: int) -> Tensor:
            each = 8 // bits
            return torch.tensor(sum(values[:, at::each] << at * bits for at in range(each)))

        put(0, torch.tensor(codes) if self.bits == 8 else fields(codes & 15, 4))
        if self.bits in (5, 6):
            put(self.high_at, fields(codes >> 4, self.bits - 4))
        for at, kind, values in (
            (self.scales_at, self.scales, groups.scales),
            (self.offsets_at, self.offsets, groups.offsets),
            (self.block_scales_at, self.blocks, groups.block_scales),
            (self.block_offsets_at, self.blocks, groups.block_offsets),
        ):
            if values is not None and kind != "none":
                put(at, torch.tensor(values).to(_TYPES[kind]))
        return out


class Stack(NamedTuple):
    """Matrices of one shape and encoding."""

    data: Tensor  # [matrix, output, input], or with a record [matrix, output, byte]
    inputs: int
    record: Record | None = None


def _stored(view: View, rows: range) -> Tensor:
    """16-bit floats are taken as they are."""
    match view:
        case Stored(dtype) if dtype in _HALVES:
            return torch.tensor(view.raw(rows).view(np.int16)).view(_HALVES[dtype])
        case Sliced(whole, own):
            return _stored(whole, own[rows.start : rows.stop : rows.step])
        case Joined():
            return torch.cat([_stored(part, own) for part, own in view.rows_of_parts(rows)])
    return torch.tensor(view.read(rows))


def _rows(weight: Weight, record: Record | None, start: int, stop: int) -> Tensor:
    if record is None:
        return _stored(weight.view, range(len(weight))[start:stop])
    if isinstance(weight.encoding, Grouping):
        return record.pack(weight.groups(start, stop))
    values = pad(torch.tensor(weight.read(start, stop)), (0, -weight.shape[1] % INT8_GROUP))
    codes, scales = quantize(spread(torch.unflatten(values, 1, (-1, INT8_GROUP))), torch.int8)
    return record.pack(Groups((codes.flatten(1).view(torch.uint8) ^ 128).numpy(), *[scales.numpy()] * 2))


def load(device: Device, weights: Sequence[Weight]) -> Stack:
    if len({weight.encoding for weight in weights}) > 1:
        raise BackendError("On a GPU a layer's experts must all be quantized alike. Use --backend cpu.")
    encoding, shape = weights[0].encoding or "float32", weights[0].shape
    record = None if encoding in DTYPES else Record.of(encoding, shape[1])
    data = torch.empty(
        (len(weights), *((shape[0], record.size) if record else shape)),
        dtype=torch.uint8 if record else DTYPES[str(encoding)],
        device=device.place,
    )
    height = max(1, _SLICE_VALUES // shape[-1])

    def copy(piece: tuple[int, int]) -> None:
        index, start = piece
        target = data[index, start : start + height]
        target.copy_(_rows(weights[index], record, start, start + height).view(target.shape))

    pieces = [(index, start) for index in range(len(weights)) for start in range(0, shape[0], height)]
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as threads:
        list(threads.map(copy, pieces))
    return Stack(data, shape[-1], record)
