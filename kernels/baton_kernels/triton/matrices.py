"""Weights as the device holds them. A quantized matrix stays quantized."""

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
from baton_kernels.triton.packing import Packing, pack_fp8, pack_groups, pack_int8, store
from baton_kernels.triton.sizes import BYTE_GROUP, STRIP, keeps_fp8
from baton_kernels.weights import BlockScaled, Joined, Sliced, Stored, View, Weight

_SLICE_VALUES = 1 << 22  # copied at a time, so that the host needs little memory whatever the model
_THREADS = 16
_HALVES = MappingProxyType({"BF16": torch.bfloat16, "F16": torch.float16})


class Stack(NamedTuple):
    """Matrices of one shape and encoding."""

    data: Tensor  # [matrix, row, input], or with a packing the words of whole strips
    rows: int
    inputs: int
    dtype: torch.dtype  # in which it is multiplied
    packing: Packing | None = None
    gated: bool = False  # each matrix has the rows of a gate and of an up matrix, in turn


def _pieces(view: View, rows: range) -> Iterator[tuple[View, range]]:
    """These rows, as rows of the matrices that were sliced and joined."""
    match view:
        case Sliced(whole, own):
            yield from _pieces(whole, own[rows.start : rows.stop : rows.step])
        case Joined():
            for part, own in view.rows_of_parts(rows):
                yield from _pieces(part, own)
        case _:
            yield view, rows


def _floats(view: View, rows: range) -> Tensor:
    """16-bit floats are taken as they are."""
    if isinstance(view, Stored) and view.dtype in _HALVES:
        return torch.tensor(view.raw(rows).view(np.int16)).view(_HALVES[view.dtype])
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
    weight: Weight, rows: range, packing: Packing, dtype: torch.dtype, place: torch.device
) -> list[Tensor]:
    if isinstance(weight.encoding, Grouping):
        return pack_groups(packing, weight.encoding, weight.groups(rows.start, rows.stop), dtype, place)
    if packing.is_fp8:
        return pack_fp8(
            packing, _read(weight, rows, place, _fp8_codes), _read(weight, rows, place, _fp8_scales), dtype
        )
    return pack_int8(packing, _read(weight, rows, place), dtype)


def product_type(weight: Weight, dtype: torch.dtype) -> torch.dtype:
    """The type in which a weight is multiplied. Quantized ones are unpacked to the model's `dtype`."""
    return DTYPES.get(str(weight.encoding or "float32"), dtype)


def load(device: Device, weights: Sequence[Weight], dtype: torch.dtype, *, gated: bool = False) -> Stack:
    """`dtype` is the model's. If `gated`, each gate in `weights` is followed by its up matrix."""
    if len({weight.encoding for weight in weights}) > 1:
        raise BackendError("On a GPU a layer's experts must all be quantized alike. Use --backend cpu.")
    encoding, (height, *rest) = weights[0].encoding or "float32", weights[0].shape
    dtype, turns, packing = product_type(weights[0], dtype), 1 + gated, None
    if (is_fp8 := all(map(keeps_fp8, weights))) or encoding not in DTYPES:
        packing = Packing.of(
            encoding if isinstance(encoding, Grouping) else None, rest[0], dtype, is_fp8=is_fp8
        )
    rows = height * turns
    shape = (rows + -rows % STRIP, packing.row_words) if packing else (rows, *rest)
    data = torch.empty(
        (len(weights) // turns, *shape), dtype=torch.int32 if packing else dtype, device=device.place
    )
    at_once = STRIP * max(1, _SLICE_VALUES // STRIP // weights[0].shape[-1])

    def copy(index: int, start: int) -> None:
        weight, own = weights[index], range(height)[start : start + at_once]
        target, turn = (
            data[index // turns, start * turns : (start + at_once) * turns],
            slice(index % turns, None, turns),
        )
        if packing:
            store(_planes(weight, own, packing, dtype, device.place), target, turn)
        else:
            target[turn] = _read(weight, own, device.place).view(target[turn].shape)

    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as threads:
        list(threads.map(copy, *zip(*product(range(len(weights)), range(0, height, at_once)), strict=True)))
    return Stack(data, rows, weights[0].shape[-1], dtype, packing, gated)
