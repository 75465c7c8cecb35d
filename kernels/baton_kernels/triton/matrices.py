"""Loads weights onto the GPU. A quantized matrix stays quantized."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton_kernels.backend import BackendError
from baton_kernels.groups import Grouping
from baton_kernels.triton.device import DTYPES, Device
from baton_kernels.triton.packing import pack_fp8, pack_groups, pack_int8, store
from baton_kernels.triton.sizes import BYTE_GROUP, STRIP, WeightPacking, packing_of
from baton_kernels.weights import BlockScaled, Joined, Sliced, Stored, View, Weight

_SLICE_VALUES = 1 << 22  # copied at a time, which bounds the host memory that loading needs
_THREADS = 16
_16_BIT_FLOATS = MappingProxyType({"BF16": torch.bfloat16, "F16": torch.float16})


class Stack(NamedTuple):
    """Matrices of one shape and encoding in one tensor, such as a layer's experts."""

    data: Tensor  # [matrix, row, input], or int32 words if there is a `packing`
    rows: int
    inputs: int
    dtype: torch.dtype  # the type in which it is multiplied
    packing: WeightPacking | None = None
    gated: bool = False  # each matrix interleaves the rows of a gate and an up projection


def _pieces(view: View, rows: range) -> Iterator[tuple[View, range]]:
    """Resolve rows of a sliced or joined view into rows of the underlying matrices."""
    match view:
        case Sliced(whole, inner):
            yield from _pieces(whole, inner[rows.start : rows.stop : rows.step])
        case Joined():
            for part, inner in view.rows_of_parts(rows):
                yield from _pieces(part, inner)
        case _:
            yield view, rows


def _floats(view: View, rows: range) -> Tensor:
    """Read rows as floats. 16-bit floats are copied without widening."""
    if isinstance(view, Stored) and view.dtype in _16_BIT_FLOATS:
        return torch.tensor(view.raw(rows).view(np.int16)).view(_16_BIT_FLOATS[view.dtype])
    return torch.tensor(view.read(rows))


def _fp8_codes(view: View, rows: range) -> Tensor:
    assert isinstance(view, BlockScaled)
    return torch.tensor(view.codes.raw(rows))


def _fp8_scales(view: View, rows: range) -> Tensor:
    assert isinstance(view, BlockScaled)
    return torch.tensor(view.scales_at(rows, range(0, view.shape[1], BYTE_GROUP)))


def _read(
    weight: Weight, rows: range, place: torch.device, read: Callable[[View, range], Tensor] = _floats
) -> Tensor:
    return torch.cat([read(*piece).to(place) for piece in _pieces(weight.view, rows)])


def _planes(
    weight: Weight, rows: range, packing: WeightPacking, dtype: torch.dtype, place: torch.device
) -> list[Tensor]:
    if isinstance(weight.encoding, Grouping):
        return pack_groups(packing, weight.encoding, weight.groups(rows.start, rows.stop), dtype, place)
    if packing.is_fp8:
        return pack_fp8(
            packing, _read(weight, rows, place, _fp8_codes), _read(weight, rows, place, _fp8_scales), dtype
        )
    return pack_int8(packing, _read(weight, rows, place), dtype)


def product_type(weight: Weight, dtype: torch.dtype) -> torch.dtype:
    """Return the type in which a weight is multiplied. For a quantized one that is the model's `dtype`."""
    return DTYPES.get(str(weight.encoding or "float32"), dtype)


def load(device: Device, weights: Sequence[Weight], dtype: torch.dtype, *, gated: bool = False) -> Stack:
    """Copy weights to the GPU as one stack. If `gated`, each gate in `weights` precedes its up matrix."""
    if len({weight.encoding for weight in weights}) > 1:
        raise BackendError("On a GPU a layer's experts must all be quantized alike. Use --backend cpu.")
    (height, *rest), dtype, step = weights[0].shape, product_type(weights[0], dtype), 1 + gated
    rows, packing = height * step, packing_of(weights, dtype.itemsize)
    shape = (rows + -rows % STRIP, packing.row_words) if packing else (rows, *rest)
    data = torch.empty(
        (len(weights) // step, *shape), dtype=torch.int32 if packing else dtype, device=device.place
    )
    at_once = STRIP * max(1, _SLICE_VALUES // STRIP // weights[0].shape[-1])
    on_stream = device.current_stream()  # so that the caller's next kernels wait for the copies

    def copy(index: int, start: int) -> None:
        weight, part = weights[index], range(height)[start : start + at_once]
        target = data[index // step, start * step : (start + at_once) * step]
        interleaved = slice(index % step, None, step)
        with on_stream():
            if packing:
                store(_planes(weight, part, packing, dtype, device.place), target, interleaved)
            else:
                target[interleaved] = _read(weight, part, device.place).view(target[interleaved].shape)

    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as threads:
        list(threads.map(copy, *zip(*product(range(len(weights)), range(0, height, at_once)), strict=True)))
    return Stack(data, rows, weights[0].shape[-1], dtype, packing, gated)
