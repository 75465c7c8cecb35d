"""Gathers rows of a matrix, which may be quantized."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.triton.device import Device
from baton_kernels.triton.matrices import Stack
from baton_kernels.triton.pdl import await_inputs
from baton_kernels.triton.sizes import CHUNK
from baton_kernels.triton.unpacking import unpack

_ROWS, _COLUMNS = 32, 256  # per program
_CHUNK = tl.constexpr(CHUNK)


@triton.jit(do_not_specialize=["count"])
def _embed(
    tokens: tl.tensor, table: tl.tensor, out: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr,
    P: tl.constexpr, DTYPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    PARTS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    REPEATS: tl.constexpr = 1 if P is None else COLUMNS // _CHUNK
    first, start = tl.program_id(0) // PARTS * ROWS, tl.program_id(0) % PARTS * COLUMNS
    token = tl.minimum(first + tl.arange(0, ROWS * REPEATS) % ROWS, count - 1)
    if tokens is not None:
        token = tl.load(tokens + token)
    row, at = first + tl.arange(0, ROWS)[:, None], start + tl.arange(0, COLUMNS)[None, :]
    if P is None:
        values = tl.load(table + token.to(tl.int64)[:, None] * WIDTH + at, at < WIDTH)
    else:
        values = unpack(table, token, start, DTYPE, P, COLUMNS, PTX)
    tl.store(
        out + row.to(tl.int64) * WIDTH + at, values.to(out.dtype.element_ty), (row < count) & (at < WIDTH)
    )


def embed(device: Device, tokens: Tensor | None, table: Stack, dtype: torch.dtype = torch.float32) -> Tensor:
    """Gather the rows `tokens` of a matrix. With no tokens, dequantize the whole matrix."""
    count = table.rows if tokens is None else len(tokens)
    out = table.data.new_empty((count, table.inputs), dtype=dtype)
    device.launch(
        _embed, (triton.cdiv(count, _ROWS) * triton.cdiv(table.inputs, _COLUMNS),), tokens, table.data, out,
        count, WIDTH=table.inputs, P=table.packing,
        DTYPE=getattr(tl, str(table.dtype).removeprefix("torch.")), ROWS=_ROWS, COLUMNS=_COLUMNS,
    )  # fmt: skip
    return out
