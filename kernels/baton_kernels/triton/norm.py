"""RMSNorm over each run of values in a row, and LayerNorm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.triton.device import Device
from baton_kernels.triton.pdl import await_inputs, launch_dependents

_VALUES = 2048  # per program, unless one run is longer


@triton.jit(do_not_specialize=["count"])
def _normalize(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, count: tl.tensor, eps: tl.tensor,
    STRIDE: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr, GROUPS: tl.constexpr, CENTERED: tl.constexpr,
    BLOCK: tl.constexpr, AT_ONCE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    launch_dependents(PDL)
    run = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    at = tl.arange(0, BLOCK)[None, :]
    present = (run < count) & (at < RUN)
    weights = tl.load(weight + run % GROUPS * RUN + at, present, 0.0)
    await_inputs(PDL)
    values = tl.load(x + run // RUNS * STRIDE + run % RUNS * RUN + at, present, 0.0)
    if CENTERED:
        values = tl.where(present, values - tl.div_rn(tl.sum(values, 1), RUN * 1.0)[:, None], 0.0)
    rms = tl.sqrt_rn(tl.div_rn(tl.sum(values * values, 1), RUN * 1.0) + eps)
    values = values * tl.div_rn(1.0, rms)[:, None] * weights
    if bias is not None:
        values += tl.load(bias + at, at < RUN, 0.0)
    tl.store(out + run * RUN + at, values.to(out.dtype.element_ty), present)


def normalize(
    device: Device, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype, groups: int = 1, *,
    centered: bool = False, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Normalize each run of `len(weight) // groups` values, after subtracting its mean if `centered`."""
    size = len(weight) // groups
    out, runs, block = x.new_empty(x.shape, dtype=dtype), x.shape[1] // size, triton.next_power_of_2(size)
    at_once = max(1, _VALUES // block)
    device.launch(
        _normalize, (triton.cdiv(len(x) * runs, at_once),), x, weight, bias, out, len(x) * runs, float(eps),
        STRIDE=x.stride(0), RUNS=runs, RUN=size, GROUPS=groups, CENTERED=centered, BLOCK=block,
        AT_ONCE=at_once,
    )  # fmt: skip
    return out
