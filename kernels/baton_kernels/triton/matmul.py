"""Embedding, RMSNorm and matmul.

A matmul's tile follows from its matrix alone, never from the number of rows. Each output has one float32
accumulator, which takes the tiles of its sum in ascending order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.triton.device import Device
from baton_kernels.triton.dot import dot

_ROWS = 64
_DEPTH_BYTES = 128


class Routing(NamedTuple):
    """Which slots each expert serves. A row has as many consecutive slots as it chooses experts."""

    slots: Tensor  # [expert, row]
    counts: Tensor  # [expert]
    slots_per_input: int


@triton.jit
def _embed(
    tokens: tl.tensor, table: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(table + tl.load(tokens + row).to(tl.int64) * WIDTH + at, at < WIDTH)
    tl.store(out + row.to(tl.int64) * WIDTH + at, values.to(tl.float32), at < WIDTH)


def embed(device: Device, tokens: Tensor, table: Tensor) -> Tensor:
    width = table.shape[1]
    out = table.new_empty((len(tokens), width), dtype=torch.float32)
    device.launch(
        _embed, (len(tokens),), tokens, table, out, WIDTH=width, BLOCK=triton.next_power_of_2(width)
    )
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor, picked: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: tl.tensor, STRIDE: tl.constexpr,
    RUN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, run, at = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    source = row
    if picked is not None:
        source = tl.load(picked + row).to(tl.int64)
    values = tl.load(x + source * STRIDE + run * RUN + at, at < RUN, 0.0).to(tl.float32)
    if weight is not None:
        rms = tl.sqrt_rn(tl.div_rn(tl.sum(values * values), RUN * 1.0) + eps)
        values = values * tl.div_rn(1.0, rms) * tl.load(weight + at, at < RUN, 0.0)
    tl.store(out + (row * tl.num_programs(1) + run) * RUN + at, values.to(out.dtype.element_ty), at < RUN)


def rms_norm(
    device: Device,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    picked: Tensor | None = None,
) -> Tensor:
    """Over each run of `len(weight)` values, of all or the `picked` rows. With no weight it only converts."""
    rows, run = len(x if picked is None else picked), x.shape[1] if weight is None else len(weight)
    out = x.new_empty((rows, x.shape[1]), dtype=dtype)
    device.launch(
        _rms_norm, (rows, x.shape[1] // run), x, picked, weight, out, eps,
        STRIDE=x.stride(0), RUN=run, BLOCK=triton.next_power_of_2(run),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor, weight: tl.tensor, up: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor,
    slots: tl.tensor, counts: tl.tensor, rows: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    SLOTS_PER_INPUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    first, expert = tl.program_id(0) * ROWS, tl.program_id(2).to(tl.int64)
    count = rows
    if slots is not None:
        count = tl.load(counts + expert)
    if first < count:
        row, column = first + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        target = row.to(tl.int64)
        if slots is not None:
            target = tl.load(slots + expert * rows + row, row < count, 0).to(tl.int64)
        term = tl.arange(0, DEPTH)
        left = x + (target // SLOTS_PER_INPUT)[:, None] * INPUTS + term[None, :]
        right = (expert * OUTPUTS + column)[None, :] * INPUTS + term[:, None]
        sums, ups = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            inside = start + term < INPUTS
            terms = tl.load(left + start, (row < count)[:, None] & inside[None, :], 0.0)
            present = inside[:, None] & (column < OUTPUTS)[None, :]
            sums = dot(terms, tl.load(weight + right + start, present, 0.0), sums)
            if up is not None:
                ups = dot(terms, tl.load(up + right + start, present, 0.0), ups)
        if up is not None:
            sums = sums / (1 + tl.exp(tl.minimum(-sums, 88.0))) * ups
        if bias is not None:
            sums += tl.load(bias + column, column < OUTPUTS, 0.0)[None, :]
        place = target[:, None] * OUTPUTS + column[None, :]
        written = (row < count)[:, None] & (column < OUTPUTS)[None, :]
        if residual is not None:
            sums += tl.load(residual + place, written, 0.0).to(tl.float32)
        tl.store(out + place, sums.to(out.dtype.element_ty), written)


def matmul(
    device: Device,
    x: Tensor,
    weight: Tensor,
    *,
    up: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    routing: Routing | None = None,
) -> Tensor:
    """With `up`, `weight` is a gate, and the result has its type. With `routing`, both are stacks."""
    outputs, inputs = weight.shape[-2:]
    # A decode step has one tile of rows, so only narrow tiles give every multiprocessor something to read.
    columns = 32 if outputs <= 4096 else 64 if outputs <= 16384 or up is not None else 128
    experts, rows = routing.slots.shape if routing else (1, len(x))
    share = routing.slots_per_input if routing else 1
    out = x.new_empty((len(x) * share, outputs), dtype=torch.float32 if up is None else weight.dtype)
    device.launch(
        _matmul, (triton.cdiv(rows, _ROWS), triton.cdiv(outputs, columns), experts),
        x, weight, up, bias, residual, out, *(routing[:2] if routing else (None, None)), rows,
        INPUTS=inputs, OUTPUTS=outputs, SLOTS_PER_INPUT=share,
        ROWS=_ROWS, COLUMNS=columns, DEPTH=_DEPTH_BYTES // weight.element_size(), stages=4,
    )  # fmt: skip
    return out
