"""Sums and scalings that no matmul could absorb."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.triton.device import Device

_BLOCK = 1024


@triton.jit
def _scale_add(
    x: tl.tensor, y: tl.tensor, out: tl.tensor, factor: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    values = tl.load(x + at, column < WIDTH, 0.0).to(tl.float32) * factor
    if y is not None:
        values += tl.load(y + at, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + at, values, column < WIDTH)


def scale_add(device: Device, x: Tensor, factor: float, y: Tensor | None) -> Tensor:
    """x * factor + y"""
    (rows, width), out = x.shape, x.new_empty(x.shape, dtype=torch.float32)
    device.launch(
        _scale_add, (rows, triton.cdiv(width, _BLOCK)), x.contiguous(), None if y is None else y.contiguous(),
        out, factor, WIDTH=width, BLOCK=_BLOCK,
    )  # fmt: skip
    return out
