"""Activations, and the additions and scalings that could not be fused into a matmul."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.ops import Activation
from baton_kernels.triton.device import Device
from baton_kernels.triton.pdl import await_inputs

_BLOCK = 2048
LOG2E = 1.4426950408889634  # the GPU's native exponential is exp2
_LOG2E = tl.constexpr(LOG2E)
_GELU = tl.constexpr(2 * 0.7978845608028654)  # 2 * sqrt(2 / pi)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp2(tl.where(x < -88.0, -88.0, x) * -_LOG2E))


@triton.jit
def glu(gate: tl.tensor, up: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """Compute `activation(gate) * up`. Clamping uses comparisons, which let a NaN through."""
    if A.kind == "silu":
        gate *= sigmoid(gate)
    elif A.kind == "gelu":
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.5**0.5)
    elif A.kind == "gelu_tanh":
        gate *= sigmoid((gate + 0.044715 * gate * gate * gate) * _GELU)
    elif A.kind == "clamped":
        gate = tl.where(gate > A.limit, A.limit, gate)
        gate *= sigmoid(A.alpha * gate)
        up = tl.where(up > A.limit, A.limit, tl.where(up < -A.limit, -A.limit, up)) + 1
    elif A.kind == "relu":
        gate = tl.where(gate < 0, 0.0, gate)
    elif A.kind == "sigmoid":
        gate = sigmoid(gate)
    return gate * up


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Compute tanh from the sigmoid, or from a series near zero, where the subtraction would cancel."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 2 * sigmoid(2 * x) - 1)


@triton.jit(do_not_specialize=["count"])
def _elementwise(
    x: tl.tensor, y: tl.tensor, out: tl.tensor, count: tl.tensor, number: tl.tensor, other: tl.tensor,
    OP: tl.constexpr, SETTING: tl.constexpr, WIDTH: tl.constexpr, X_WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr, Y_STRIDE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, column, present = at // WIDTH, at % WIDTH, at < count
    values = tl.load(x + row * X_STRIDE + column % X_WIDTH, present, 0.0)
    if OP == "add":
        values += tl.load(y + row * Y_STRIDE + column, present, 0.0)
    elif OP == "glu":
        values = glu(values, tl.load(y + row * Y_STRIDE + column, present, 0.0), SETTING)
    elif OP == "activate":
        values = glu(values, 1.0, SETTING)
    elif OP == "clamp":
        values = tl.where(values < number, number, tl.where(values > other, other, values))
    elif OP == "by_position":
        values *= 1 + number * tl.log((1 + tl.load(y + row, present, 0) // SETTING).to(tl.float32))
    elif OP == "softcap":
        values = number * _tanh(values / number)
    else:
        values *= number
    tl.store(out + at, values.to(out.dtype.element_ty), present)


def elementwise(
    device: Device, op: str, x: Tensor, y: Tensor | None = None, *, number: float = 1.0, other: float = 0.0,
    setting: Activation | int | None = None, dtype: torch.dtype = torch.float32,
) -> Tensor:  # fmt: skip
    """Run add, mul, glu, activate, softcap, clamp or by_position.

    clamp's bounds are `number` and `other`. by_position takes positions in `y`, and a period in `setting`.
    """
    width = y.shape[1] if y is not None and op == "glu" else x.shape[1]
    out = x.new_empty((len(x), width), dtype=dtype)
    device.launch(
        _elementwise, (triton.cdiv(out.numel(), _BLOCK),), x, y, out, out.numel(), float(number),
        float(other), OP=op, SETTING=setting, WIDTH=width, X_WIDTH=x.shape[1], X_STRIDE=x.stride(0),
        Y_STRIDE=0 if y is None else y.stride(0), BLOCK=_BLOCK,
    )  # fmt: skip
    return out


def contiguous(device: Device, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return x if x.dtype == dtype and x.stride(0) == x.shape[1] else elementwise(device, "mul", x, dtype=dtype)
