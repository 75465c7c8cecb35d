"""Looks tokens up in a table, which may be quantized in groups."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.triton.device import Device
from baton_kernels.triton.matrices import Stack
from baton_kernels.triton.quantized import factors, levels

_ROWS, _COLUMNS = 16, 128  # in a program


@triton.jit
def _embed(
    tokens: tl.tensor, table: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, R: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, start = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS
    token, at = tl.load(tokens + row).to(tl.int64), start + tl.arange(0, COLUMNS)[None, :]
    if R is None:
        values = tl.load(table + token[:, None] * WIDTH + at, at < WIDTH).to(tl.float32)
    else:
        records = table + token * R.size
        scale, offset = factors(records[:, None], at, R)
        values = levels(records, start, R).to(tl.float32)
        values = (values - offset) * scale if R.offsets == "zero_point" else values * scale + offset
    tl.store(out + row.to(tl.int64)[:, None] * WIDTH + at, values, at < WIDTH)


def embed(device: Device, tokens: Tensor, table: Stack) -> Tensor:
    out = tokens.new_empty((len(tokens), table.inputs), dtype=torch.float32)
    columns = table.record.strip if table.record else _COLUMNS
    device.launch(
        _embed, (len(tokens) // _ROWS, triton.cdiv(table.inputs, columns)), tokens, table.data, out,
        WIDTH=table.inputs, R=table.record, ROWS=_ROWS, COLUMNS=columns,
    )  # fmt: skip
    return out
