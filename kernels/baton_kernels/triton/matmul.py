"""Matmul, with its biases, activation and residual.

Each output has one float32 accumulator, which takes the tiles of its sum in ascending order. A tile's rows
and columns follow the step's rows. Its depth never does, and no sum is split.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.ops import Activation
from baton_kernels.triton.device import Device
from baton_kernels.triton.dot import dot
from baton_kernels.triton.elementwise import glu, packed
from baton_kernels.triton.matrices import Stack
from baton_kernels.triton.quantized import add_strip, quantize

_ENOUGH_PROGRAMS = 128  # about one for each multiprocessor


class Tile(NamedTuple):
    rows: int
    columns: int  # a gate and its up matrix have half of them each
    warps: int
    stages: int


# From the largest. A warp group has 64 rows in each, so all use the same instruction.
TILES = (
    Tile(128, 256, 8, 3),
    Tile(128, 128, 8, 4),
    Tile(64, 128, 4, 4),
    Tile(64, 64, 4, 5),
    Tile(64, 32, 4, 6),
)
_DEPTH, _FLOAT32_DEPTH = 64, 16
_FLOAT32_TILE, _QUANTIZED_TILE = Tile(64, 64, 4, 2), Tile(64, 64, 4, 3)


class Projections(NamedTuple):
    stack: Stack
    biases: Tensor | None = None  # [matrix, output]


class Routing(NamedTuple):
    """Which slots each expert serves. A row has as many consecutive slots as it chooses experts."""

    slots: Tensor  # [expert, row]
    counts: Tensor  # [expert]
    slots_per_input: int


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, bias: tl.tensor, up: tl.tensor, up_bias: tl.tensor,
    residual: tl.tensor, out: tl.tensor, slots: tl.tensor, counts: tl.tensor, rows: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, R: tl.constexpr, ACTIVATION: tl.constexpr,
    SLOTS_PER_INPUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    first, matrix = tl.program_id(0) * ROWS, tl.program_id(2).to(tl.int64)
    count = rows
    if slots is not None:
        count = tl.load(counts + matrix)
    if first < count:
        row, column = first + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        # Beyond the last row or column the last is read again, which spares the loop its masks.
        target = tl.minimum(row, count - 1).to(tl.int64)
        if slots is not None:
            target = tl.load(slots + matrix * rows + target).to(tl.int64)
        else:
            target = target * tl.num_programs(2) + matrix
        source, term = target // SLOTS_PER_INPUT, tl.arange(0, DEPTH)
        left, output = x + source[:, None] * INPUTS + term, matrix * OUTPUTS + tl.minimum(column, OUTPUTS - 1)
        right = output[None, :] * INPUTS + term[:, None]
        sums, ups = tl.full((ROWS, COLUMNS), 0, tl.float32), tl.full((ROWS, COLUMNS), 0, tl.float32)
        for start in range(0, INPUTS, DEPTH):
            if R is None:
                inside = (start + term < INPUTS) | (INPUTS % DEPTH == 0)
                terms = tl.load(left + start, inside[None, :], 0.0)
                sums = dot(terms, tl.load(weight + right + start, inside[:, None], 0.0), sums)
                if up is not None:
                    ups = dot(terms, tl.load(up + right + start, inside[:, None], 0.0), ups)
            else:
                terms, scales = tl.load(left + start), tl.load(x_scales + (source * INPUTS + start) // DEPTH)
                sums = add_strip(sums, terms, scales, weight + output * R.size, start, R)
                if up is not None:
                    ups = add_strip(ups, terms, scales, up + output * R.size, start, R)
        if bias is not None:
            sums += tl.load(bias + output)[None, :]
        if up_bias is not None:
            ups += tl.load(up_bias + output)[None, :]
        if ACTIVATION is not None:
            sums = glu(sums, sums if up is None else ups, ACTIVATION)
        place = target[:, None] * OUTPUTS + column[None, :]
        written = (row < count)[:, None] & (column < OUTPUTS)[None, :]
        if residual is not None:
            sums += tl.load(residual + place, written, 0.0)
        tl.store(out + place, sums.to(out.dtype.element_ty), written)


def choose_tile(device: Device, stack: Stack, rows: int | None, gated: bool) -> Tile:
    """The largest that keeps every multiprocessor busy at these rows a matrix. For None, the smallest."""
    if stack.record or stack.data.dtype == torch.float32:
        return _QUANTIZED_TILE if stack.record else _FLOAT32_TILE
    if rows is None:
        return TILES[-1]
    columns = len(stack.data) * stack.data.shape[1] * (1 + gated)
    largest = 2 if not device.has_large_tiles else int(gated and device.capability == 80)  # or it would spill
    for tile in TILES[largest:]:
        programs = triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns)
        if tile.rows <= max(rows, 64) and programs >= _ENOUGH_PROGRAMS:
            return tile
    return TILES[-1]


def input_type(stack: Stack) -> torch.dtype:
    return torch.float32 if stack.record else stack.data.dtype


def matmul(
    device: Device, x: Tensor, own: Projections, tile: Tile, dtype: torch.dtype, *,
    up: Projections | None = None, activation: Activation | None = None, residual: Tensor | None = None,
    routing: Routing | None = None,
) -> Tensor:  # fmt: skip
    """With an `activation`, `own` is a gate. Without `routing`, each matrix takes its own head of `x`."""
    (matrices, outputs, _), record, scales = own.stack.data.shape, own.stack.record, None
    rows, share = (routing.slots.shape[1], routing.slots_per_input) if routing else (len(x), 1)
    out = x.new_empty((len(x) * share, outputs * (1 if routing else matrices)), dtype=dtype)
    x = packed(device, x, input_type(own.stack)).view(-1, own.stack.inputs)
    if record:
        x, scales = quantize(device, x, record)
    columns = tile.columns // 2 if up else tile.columns
    device.launch(
        _matmul, (triton.cdiv(rows, tile.rows), triton.cdiv(outputs, columns), matrices),
        x, scales, own.stack.data, own.biases, *((up.stack.data, up.biases) if up else (None, None)),
        None if residual is None else packed(device, residual), out,
        *(routing[:2] if routing else (None, None)), rows, INPUTS=x.shape[1], OUTPUTS=outputs, R=record,
        ACTIVATION=activation, SLOTS_PER_INPUT=share, ROWS=tile.rows, COLUMNS=columns,
        DEPTH=record.strip if record else _FLOAT32_DEPTH if x.dtype == torch.float32 else _DEPTH,
        warps=tile.warps, stages=tile.stages,
    )  # fmt: skip
    return out
