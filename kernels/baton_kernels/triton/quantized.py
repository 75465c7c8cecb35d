"""Reads the records of quantized rows, and gives activations the int8 codes that they are multiplied with.

A group's sum is an exact integer. It is scaled in float32, and groups are added in ascending order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.groups import BLOCK
from baton_kernels.triton.codes import nearest_int8, spread
from baton_kernels.triton.device import Device
from baton_kernels.triton.matrices import STRIP, Record

_BLOCK = tl.constexpr(BLOCK)
_STRIPS = 32  # that a program reads at a time


@triton.jit
def _factor(start: tl.tensor, index: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "float32":
        stored = tl.load(start.to(tl.pointer_type(tl.float32)) + index)
    elif KIND == "float16":
        stored = tl.load(start.to(tl.pointer_type(tl.float16)) + index)
    elif KIND == "bfloat16":
        halves = tl.load(start.to(tl.pointer_type(tl.int16)) + index)
        stored = (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif KIND == "int8":
        stored = tl.load(start + index).to(tl.int8, bitcast=True)
    else:
        stored = tl.load(start + index)
    return stored.to(tl.float32)


@triton.jit
def factors(records: tl.tensor, first: tl.tensor, R: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The scale and the offset of the group with this input. A zero point comes as it is."""
    scale = _factor(records + R.scales_at, first // R.group, tl.constexpr(R.scales))
    if R.blocks != "none":
        scale *= _factor(records + R.block_scales_at, first // _BLOCK, tl.constexpr(R.blocks))
    offset = 0.0
    if R.offsets != "none":
        offset = _factor(records + R.offsets_at, first // R.group, tl.constexpr(R.offsets))
        if R.offsets != "zero_point":
            offset *= _factor(records + R.block_offsets_at, first // _BLOCK, tl.constexpr(R.blocks))
    return scale, offset


@triton.jit
def _half(EIGHT: tl.constexpr, codes: tl.tensor) -> tl.tensor:
    """The four of these levels among which each code's is. A shift of 64 bits would spill registers."""
    eight = tl.full((), EIGHT, tl.int64)
    return tl.where(codes & 4 == 0, eight.to(tl.int32), (eight >> 32).to(tl.int32))


@triton.jit
def levels(records: tl.tensor, start: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """[record, input] of one strip, as int8."""
    term = tl.arange(0, R.strip)[None, :]
    if R.bits == 8:
        codes = tl.load(records[:, None] + start + term).to(tl.int32)
    else:
        pairs = tl.load(records[:, None] + start // R.strip * (R.strip // 2) + tl.arange(0, R.strip // 2))
        codes = tl.reshape(tl.join(pairs & 15, pairs >> 4), (records.shape[0], R.strip)).to(tl.int32)
    if R.bits == 5:
        high = tl.load((records + R.high_at).to(tl.pointer_type(tl.int32)) + start // R.strip)
        codes |= (high[:, None] >> term & 1) << 4
    if R.bits == 6:
        high = tl.load((records + R.high_at).to(tl.pointer_type(tl.int64)) + start // R.strip)
        codes |= (high[:, None] >> 2 * term & 3).to(tl.int32) << 4
    if R.low_levels == 0 and R.high_levels == 0:
        found = codes + R.first_level
    else:
        four = tl.where(codes < 8, _half(R.low_levels, codes), _half(R.high_levels, codes))
        found = four >> 8 * (codes & 3)
    return found.to(tl.int8)


@triton.jit
def add_strip(
    sums: tl.tensor,
    terms: tl.tensor,
    scales: tl.tensor,
    records: tl.tensor,
    start: tl.tensor,
    R: tl.constexpr,
) -> tl.tensor:
    """Adds one strip of the product of the rows' `terms`, which have `scales`, and the records."""
    weights = tl.trans(levels(records, start, R))
    for group in tl.static_range(R.strip // R.group):
        own = terms
        if R.group < R.strip:  # no card multiplies as few as 16 bytes
            own = tl.where(tl.arange(0, R.strip)[None, :] // R.group == group, terms, 0).to(tl.int8)
        exact = tl.dot(own, weights, out_dtype=tl.int32).to(tl.float32)
        scale, offset = factors(records, start + group * R.group, R)
        if R.offsets == "none":
            scaled = exact * scale[None, :]
        else:
            total = tl.sum(own.to(tl.int32), 1).to(tl.float32)[:, None]
            if R.offsets == "zero_point":
                scaled = (exact - total * offset[None, :]) * scale[None, :]
            else:
                scaled = exact * scale[None, :] + total * offset[None, :]
        sums += scaled * scales[:, None]
    return sums


@triton.jit
def _largest(x: tl.tensor) -> tl.tensor:
    """Of each row's magnitudes. A NaN counts as infinite, so that it shows in the scale."""
    return tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1)


@triton.jit
def _quantize(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, INPUTS: tl.constexpr, STRIPS: tl.constexpr,
    STRIP: tl.constexpr, WHOLE_ROW: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """One row. With `WHOLE_ROW` each strip is spread first, and all of them get the same scale."""
    row, strip, term = tl.program_id(0).to(tl.int64), tl.arange(0, AT_ONCE), tl.arange(0, STRIP)[None, :]
    largest = tl.full((AT_ONCE,), 0, tl.float32)
    if WHOLE_ROW:
        for first in range(0, STRIPS, AT_ONCE):
            at = (first + strip)[:, None] * STRIP + term
            values = spread(tl.load(x + row * INPUTS + at, at < INPUTS, 0.0), 6)
            largest = tl.maximum(largest, tl.max(_largest(values)))
    for first in range(tl.program_id(1) * AT_ONCE, STRIPS, tl.num_programs(1) * AT_ONCE):
        at = (first + strip)[:, None] * STRIP + term
        values = tl.load(x + row * INPUTS + at, at < INPUTS, 0.0)
        if WHOLE_ROW:
            values = spread(values, 6)
        else:
            largest = _largest(values)
        scale = tl.maximum(tl.div_rn(largest, 127.0), 1e-30)
        rounded = nearest_int8(values * tl.div_rn(1.0, scale)[:, None])
        tl.store(codes + row * STRIPS * STRIP + at, rounded, at < STRIPS * STRIP)
        tl.store(scales + row * STRIPS + first + strip, scale, first + strip < STRIPS)


def quantize(device: Device, x: Tensor, record: Record) -> tuple[Tensor, Tensor]:
    """The codes, and a scale for each strip."""
    (rows, inputs), strips, whole_row = x.shape, triton.cdiv(x.shape[1], record.strip), record.strip != STRIP
    codes, scales = x.new_empty((rows, strips * record.strip), dtype=torch.int8), x.new_empty((rows, strips))
    device.launch(
        _quantize, (rows, 1 if whole_row else triton.cdiv(strips, _STRIPS)), x, codes, scales, INPUTS=inputs,
        STRIPS=strips, STRIP=record.strip, WHOLE_ROW=whole_row, AT_ONCE=_STRIPS,
    )  # fmt: skip
    return codes, scales
