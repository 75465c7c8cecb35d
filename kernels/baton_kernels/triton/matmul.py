"""Matmul, with its bias, activation and residual.

Each output has one float32 accumulator, which takes its terms in ascending order, and no sum is split. So no
tile changes a bit, and a quantized matrix gives the bits of its unpacked weights.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton_kernels.ops import Activation
from baton_kernels.triton.chain import await_inputs, prefetch, start_next
from baton_kernels.triton.device import Device
from baton_kernels.triton.dot import dot, opaque
from baton_kernels.triton.elementwise import glu, packed
from baton_kernels.triton.embedding import embed
from baton_kernels.triton.matrices import Stack
from baton_kernels.triton.sizes import CHUNK, STRIP
from baton_kernels.triton.tiles import Tile
from baton_kernels.triton.unpacking import strip_of, unpack

_CHUNK, _STRIP = tl.constexpr(CHUNK), tl.constexpr(STRIP)
_BAND = 16  # tiles of rows that go through the weights together, and so share them in the L2 cache


class Projections(NamedTuple):
    stack: Stack
    biases: Tensor | None = None  # [matrix, row]


class Routing(NamedTuple):
    """Which slots each expert serves. A row has as many consecutive slots as it chooses experts."""

    slots: Tensor  # [expert, row]
    counts: Tensor  # [expert]
    chosen: int  # experts for each row
    slots_per_input: int

    @property
    def mean_rows(self) -> int:
        """Of an expert, if no row pads the step."""
        experts, rows = self.slots.shape
        return -(-rows * self.chosen // experts)


@triton.jit
def _zeros(rows: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Zeros that the compiler does not know for such.

    Where one tile spans a whole sum, it would start from the bias or the residual, and so round otherwise.
    """
    return tl.full((HEIGHT, WIDTH), (rows < 0).to(tl.float32), tl.float32)


@triton.jit
def _add_product(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX and a.dtype == tl.float32:
        # Three products in TF32 have float32's precision. Tensor cores truncate, so their sums stay short.
        sums += opaque(tl.dot(a, b, input_precision="tf32x3"), PTX)
    else:
        sums = dot(a, b, sums)
    return sums


@triton.jit
def _finish(
    sums: tl.tensor, target: tl.tensor, is_real: tl.tensor, first_column: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, out: tl.tensor, COLUMNS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of sums to the rows `target`. In a gated matrix, gate and up columns alternate."""
    if bias is not None:
        column = first_column + tl.arange(0, sums.shape[1])
        sums += tl.load(bias + column, column < COLUMNS, 0.0)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
        results = glu(gate, up, ACTIVATION)
    else:
        results = sums if ACTIVATION is None else glu(sums, sums, ACTIVATION)
    OUTPUTS: tl.constexpr = COLUMNS // (1 + GATED)
    output = tl.multiple_of(first_column // (1 + GATED), results.shape[1]) + tl.arange(0, results.shape[1])
    place, written = (
        target[:, None] * OUTPUTS + output[None, :],
        is_real[:, None] & (output < OUTPUTS)[None, :],
    )
    if residual is not None:
        results += tl.load(residual + place, written, 0.0)
    tl.store(out + place, results.to(out.dtype.element_ty), written)


@triton.jit
def _paired_strips(row: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """The rows to load for a first operand, of which warps load a strip each in turn, but multiply two."""
    strip = row // _STRIP % (2 * WARPS)
    return row + (strip % WARPS * 2 + strip // WARPS - strip) * _STRIP


@triton.jit
def _in_order(tile: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Undo `_paired_strips`. It moves nothing, since each warp then holds the rows that it multiplies."""
    strips = tl.reshape(tile, (tile.shape[0] // (2 * WARPS * _STRIP), 2, WARPS, _STRIP, tile.shape[1]))
    return tl.reshape(tl.permute(strips, (0, 2, 1, 3, 4)), tile.shape)


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor, owners: tl.tensor,
    slots: tl.tensor, counts: tl.tensor, rows: tl.tensor, INPUTS: tl.constexpr, COLUMNS: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, T: tl.constexpr, P: tl.constexpr, MATRIX: tl.constexpr,
    SLOTS_PER_INPUT: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Some columns of one matrix, which has `MATRIX` elements."""
    ROWS: tl.constexpr = T.rows
    WIDTH: tl.constexpr = T.columns
    DEPTH: tl.constexpr = T.depth
    WARPS: tl.constexpr = T.warps
    start_next(PDL)
    matrix, first_column = tl.program_id(2).to(tl.int64), tl.program_id(1) * WIDTH
    weight += matrix * MATRIX
    if bias is not None:
        bias += matrix * COLUMNS
    if PDL and T.prefetched and slots is None:
        own = tl.minimum(first_column + tl.arange(0, WIDTH), COLUMNS - 1).to(tl.int64)
        starts = (
            weight + own * INPUTS
            if P is None
            else strip_of(weight, own, P) + own % _STRIP * T.prefetched // 4
        )
        prefetch(starts, tl.constexpr(T.prefetched))
    column = tl.arange(0, WIDTH * (1 if P is None else DEPTH // _CHUNK)) % WIDTH
    column = first_column + (_paired_strips(column, WARPS) if T.weights_first else column)
    if COLUMNS % WIDTH:  # beyond the last column the last is read again, which spares the loop a mask
        column = tl.minimum(column, COLUMNS - 1)
    await_inputs(PDL)

    count = rows if slots is None else tl.load(counts + matrix)
    # Where one tile spans the sum, this loop is the innermost, and its stages would not fit shared memory.
    for first in tl.range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS, num_stages=1):
        row, term = first + tl.arange(0, ROWS), tl.arange(0, DEPTH)[None, :]
        is_real = row < count
        if slots is not None:
            target = tl.load(slots + matrix * rows + row, is_real, 0).to(tl.int64)
        else:
            target = row.to(tl.int64) * tl.num_programs(2) + matrix
        # Every program reads its rows whole. With few columns, that would cost more than the weights do.
        is_read = is_real if owners is None else tl.load(owners + row, is_real, -1) >= 0
        inputs = x + (target // SLOTS_PER_INPUT)[:, None] * INPUTS + term
        sums = _zeros(rows, WIDTH, ROWS) if T.weights_first else _zeros(rows, ROWS, WIDTH)
        for start in range(0, INPUTS, DEPTH):
            inside = (start + term < INPUTS) | (INPUTS % DEPTH == 0)
            terms = tl.load(inputs + start, is_read[:, None] & inside, 0.0)
            if P is None:
                tile = tl.load(weight + column.to(tl.int64)[:, None] * INPUTS + term + start, inside, 0.0)
            else:
                tile = unpack(weight, column, start, terms.dtype, P, DEPTH, PTX)
            if T.weights_first:
                sums = _add_product(opaque(_in_order(tile, WARPS), PTX), tl.trans(terms), sums, PTX)
            else:
                sums = _add_product(terms, opaque(tl.trans(tile), PTX and P is not None), sums, PTX)
        if T.weights_first:
            sums = tl.trans(sums)
        _finish(sums, target, is_real, first_column, bias, residual, out, COLUMNS, GATED, ACTIVATION)


@triton.jit
def _halves(sums: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(sums, (sums.shape[0], 2, sums.shape[1] // 2)), (0, 2, 1)))


@triton.jit(do_not_specialize=["rows"])
def _persistent_matmul(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor, rows: tl.tensor,
    INPUTS: tl.constexpr, COLUMNS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    T: tl.constexpr, BAND: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each multiprocessor. `x` and `weight` are tensor descriptors, which pad with zeros."""
    ROWS: tl.constexpr = T.rows
    WIDTH: tl.constexpr = T.columns
    ACROSS: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    await_inputs(PDL)
    down = tl.cdiv(rows, ROWS)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        top, within = tile // (BAND * ACROSS) * BAND, tile % (BAND * ACROSS)
        height = tl.minimum(down - top, BAND)
        first, first_column = (top + within % height) * ROWS, within // height * WIDTH
        sums = tl.zeros((ROWS, WIDTH), tl.float32)
        for start in range(0, INPUTS, T.depth):
            sums = dot(x.load([first, start]), tl.trans(weight.load([first_column, start])), sums)
        # A whole tile of results would not fit in shared memory beside the next tile's operands.
        row, parts = first + tl.arange(0, ROWS), _halves(sums)
        if WIDTH > 128:
            parts = _halves(parts[0]) + _halves(parts[1])
        for part in tl.static_range(len(parts)):
            at = first_column + part * (WIDTH // len(parts))
            _finish(
                parts[part], row.to(tl.int64), row < rows, at, bias, residual, out, COLUMNS, GATED, ACTIVATION
            )


def matmul(
    device: Device, x: Tensor, own: Projections, tile: Tile, dtype: torch.dtype, *,
    activation: Activation | None = None, residual: Tensor | None = None, routing: Routing | None = None,
    owners: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """With an `activation`, `own` is a gate. Without `routing`, each matrix takes its own head of `x`.

    A row whose entry in `owners` is negative only pads the step, and its result means nothing.
    """
    stack, matrices = own.stack, len(own.stack.data)
    rows, share = (routing.slots.shape[1], routing.slots_per_input) if routing else (len(x), 1)
    outputs = stack.rows // (1 + stack.gated) * (1 if routing else matrices)
    out = x.new_empty((len(x) * share, outputs), dtype=dtype)
    x, residual = packed(device, x, stack.dtype), None if residual is None else packed(device, residual)
    # An expert gets programs for twice its share of the rows. If it has more, they take several tiles each.
    expected = min(rows, 2 * routing.mean_rows) if routing else rows
    grid = triton.cdiv(expected, tile.rows), triton.cdiv(stack.rows, tile.columns), matrices
    settings: dict[str, Any] = {
        "INPUTS": stack.inputs, "COLUMNS": stack.rows, "GATED": stack.gated, "ACTIVATION": activation,
        "T": tile, "warps": tile.warps, "stages": tile.stages, "chained": tile.chained,
    }  # fmt: skip
    if tile.persistent:
        # With this many rows, unpacking once costs less than unpacking for each tile of them.
        weight = embed(device, None, stack, stack.dtype) if stack.packing else stack.data[0]
        device.launch(
            _persistent_matmul, (min(grid[0] * grid[1], device.multiprocessors),),
            TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
            TensorDescriptor.from_tensor(weight, [tile.columns, tile.depth]),
            own.biases, residual, out, rows, BAND=_BAND, **settings,
        )  # fmt: skip
    else:
        device.launch(
            _matmul, grid, x, stack.data, own.biases, residual, out,
            *((None, routing.slots, routing.counts) if routing else (owners, None, None)), rows,
            P=stack.packing, MATRIX=stack.data[0].numel(), SLOTS_PER_INPUT=share, **settings,
        )  # fmt: skip
    return out
