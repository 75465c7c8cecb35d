"""Matmul, fused with its bias, activation and residual.

Each output has one float32 accumulator that adds its terms in ascending order, and there is no split-K. So
the tile size changes no bit, and a quantized matrix gives the same bits as its dequantized weights.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton_kernels.ops import Activation
from baton_kernels.triton.device import Device
from baton_kernels.triton.dot import dot, opaque
from baton_kernels.triton.elementwise import contiguous, glu
from baton_kernels.triton.embedding import embed
from baton_kernels.triton.matrices import Stack
from baton_kernels.triton.pdl import await_inputs, launch_dependents, prefetch
from baton_kernels.triton.sizes import CHUNK, STRIP
from baton_kernels.triton.tiles import Tile
from baton_kernels.triton.unpacking import strip_of, unpack

_CHUNK, _STRIP = tl.constexpr(CHUNK), tl.constexpr(STRIP)
_BAND = 16  # row tiles that sweep the weights together to share them in L2 (Triton's GROUP_SIZE_M)


class Projections(NamedTuple):
    stack: Stack
    biases: Tensor | None = None  # [matrix, row]
    is_self_gated: bool = False  # its outputs are both the gate and the up values, as in squared ReLU


class Routing(NamedTuple):
    """The slots that each expert computes. A slot is one choice of one row: `row * chosen + choice`."""

    slots: Tensor  # [expert, row]
    counts: Tensor  # [expert]
    chosen: int  # experts per row
    slots_per_input: int
    is_balanced: bool = True  # a router spreads the rows, but all of them may use one adapter

    @property
    def mean_rows(self) -> int:
        """The mean number of rows per expert, if no row is padding."""
        experts, rows = self.slots.shape
        return -(-rows * self.chosen // experts)


@triton.jit
def _zeros(rows: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Make zeros that the compiler cannot recognize as zeros.

    If one tile spans the whole sum, it would otherwise start from the bias or residual, which moves bits.
    """
    return tl.full((HEIGHT, WIDTH), (rows < 0).to(tl.float32), tl.float32)


@triton.jit
def _add_product(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX and a.dtype == tl.float32:
        # Three TF32 products have float32's precision. Tensor cores truncate, so each sums only one tile.
        sums += opaque(tl.dot(a, b, input_precision="tf32x3"), PTX)
    else:
        sums = dot(a, b, sums)
    return sums


@triton.jit
def _epilogue(
    sums: tl.tensor, target: tl.tensor, is_real: tl.tensor, first_column: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, out: tl.tensor, COLUMNS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    SELF_GATED: tl.constexpr,
) -> None:  # fmt: skip
    """Apply the bias, activation and residual, and store rows `target`. Gate and up columns alternate."""
    if bias is not None:
        column = first_column + tl.arange(0, sums.shape[1])
        sums += tl.load(bias + column, column < COLUMNS, 0.0)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
        results = glu(gate, up, ACTIVATION)
    else:
        results = sums if ACTIVATION is None else glu(sums, sums if SELF_GATED else 1.0, ACTIVATION)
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
    """Permute a left operand's rows: warps load alternate strips, but each multiplies two adjacent ones."""
    strip = row // _STRIP % (2 * WARPS)
    return row + (strip % WARPS * 2 + strip // WARPS - strip) * _STRIP


@triton.jit
def _in_order(tile: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Undo `_paired_strips`. No data moves, since each warp already holds the rows that it multiplies."""
    strips = tl.reshape(tile, (tile.shape[0] // (2 * WARPS * _STRIP), 2, WARPS, _STRIP, tile.shape[1]))
    return tl.reshape(tl.permute(strips, (0, 2, 1, 3, 4)), tile.shape)


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor, owners: tl.tensor,
    slots: tl.tensor, counts: tl.tensor, rows: tl.tensor, INPUTS: tl.constexpr, COLUMNS: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, T: tl.constexpr, P: tl.constexpr, MATRIX: tl.constexpr,
    SELF_GATED: tl.constexpr, SLOTS_PER_INPUT: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one tile of columns of one matrix in the stack. Each matrix has `MATRIX` elements."""
    ROWS: tl.constexpr = T.rows
    WIDTH: tl.constexpr = T.columns
    DEPTH: tl.constexpr = T.depth
    WARPS: tl.constexpr = T.warps
    launch_dependents(PDL)
    matrix, first_column = tl.program_id(2).to(tl.int64), tl.program_id(1) * WIDTH
    weight += matrix * MATRIX
    if bias is not None:
        bias += matrix * COLUMNS
    if PDL and T.prefetched and slots is None:
        col = tl.minimum(first_column + tl.arange(0, WIDTH), COLUMNS - 1).to(tl.int64)
        starts = (
            weight + col * INPUTS
            if P is None
            else strip_of(weight, col, P) + col % _STRIP * T.prefetched // 4
        )
        prefetch(starts, tl.constexpr(T.prefetched))
    column = tl.arange(0, WIDTH * (1 if P is None else DEPTH // _CHUNK)) % WIDTH
    column = first_column + (_paired_strips(column, WARPS) if T.weights_first else column)
    if COLUMNS % WIDTH:  # columns past the end repeat the last one, so the loop needs no mask
        column = tl.minimum(column, COLUMNS - 1)
    await_inputs(PDL)

    count = rows if slots is None else tl.load(counts + matrix)
    # If one tile spans the sum this loop becomes the innermost, and pipelining it overflows shared memory.
    for first in tl.range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS, num_stages=1):
        row, term = first + tl.arange(0, ROWS), tl.arange(0, DEPTH)[None, :]
        is_real = row < count
        if slots is not None:
            target = tl.load(slots + matrix * rows + row, is_real, 0).to(tl.int64)
        else:
            target = row.to(tl.int64) * tl.num_programs(2) + matrix
        # Padding rows are not loaded. With few columns, the inputs would cost more than the weights.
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
        _epilogue(
            sums, target, is_real, first_column, bias, residual, out, COLUMNS, GATED, ACTIVATION, SELF_GATED
        )


@triton.jit
def _halves(sums: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(sums, (sums.shape[0], 2, sums.shape[1] // 2)), (0, 2, 1)))


@triton.jit(do_not_specialize=["rows"])
def _persistent_matmul(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor, rows: tl.tensor,
    INPUTS: tl.constexpr, COLUMNS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    SELF_GATED: tl.constexpr, T: tl.constexpr, BAND: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Run one program per SM over all tiles. `x` and `weight` are TMA descriptors, which pad with zeros."""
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
            _epilogue(
                parts[part], row.to(tl.int64), row < rows, at, bias, residual, out, COLUMNS, GATED,
                ACTIVATION, SELF_GATED,
            )  # fmt: skip


def matmul(
    device: Device, x: Tensor, weights: Projections, tile: Tile, dtype: torch.dtype, *,
    activation: Activation | None = None, residual: Tensor | None = None, routing: Routing | None = None,
    owners: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Multiply `x` by a stack of matrices: experts with `routing`, and otherwise one per head of `x`.

    A row whose entry in `owners` is negative is padding, and its result is meaningless.
    """
    stack, matrices = weights.stack, len(weights.stack.data)
    rows, fanout = (routing.slots.shape[1], routing.slots_per_input) if routing else (len(x), 1)
    outputs = stack.rows // (1 + stack.gated) * (1 if routing else matrices)
    out = x.new_empty((len(x) * fanout, outputs), dtype=dtype)
    x = contiguous(device, x, stack.dtype)
    residual = None if residual is None else contiguous(device, residual)
    # Each expert gets programs for twice its mean rows. With more rows, they loop over several tiles.
    expected = min(rows, 2 * routing.mean_rows) if routing and routing.is_balanced else rows
    grid = triton.cdiv(expected, tile.rows), triton.cdiv(stack.rows, tile.columns), matrices
    settings: dict[str, Any] = {
        "INPUTS": stack.inputs, "COLUMNS": stack.rows, "GATED": stack.gated, "ACTIVATION": activation,
        "SELF_GATED": weights.is_self_gated, "T": tile, "warps": tile.warps, "stages": tile.stages,
        "pdl": tile.pdl,
    }  # fmt: skip
    if tile.persistent:
        # With this many rows, dequantizing once costs less than dequantizing for each tile of rows.
        weight = embed(device, None, stack, stack.dtype) if stack.packing else stack.data[0]
        device.launch(
            _persistent_matmul, (min(grid[0] * grid[1], device.multiprocessors),),
            TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
            TensorDescriptor.from_tensor(weight, [tile.columns, tile.depth]),
            weights.biases, residual, out, rows, BAND=_BAND, **settings,
        )  # fmt: skip
    else:
        device.launch(
            _matmul, grid, x, stack.data, weights.biases, residual, out,
            *((None, routing.slots, routing.counts) if routing else (owners, None, None)), rows,
            P=stack.packing, MATRIX=stack.data[0].numel(), SLOTS_PER_INPUT=fanout, **settings,
        )  # fmt: skip
    return out
