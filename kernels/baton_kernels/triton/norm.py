"""RMSNorm, over each run of `norm.size` values in a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.ops import RMSNorm
from baton_kernels.triton.device import Device
from baton_kernels.triton.pdl import await_inputs, launch_dependents

_VALUES = 2048  # per program, unless one run is longer


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, count: tl.tensor, eps: tl.tensor, STRIDE: tl.constexpr,
    RUNS: tl.constexpr, RUN: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr, AT_ONCE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    launch_dependents(PDL)
    run = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    at = tl.arange(0, BLOCK)[None, :]
    present = (run < count) & (at < RUN)
    weights = tl.load(weight + run % GROUPS * RUN + at, present, 0.0)
    await_inputs(PDL)
    values = tl.load(x + run // RUNS * STRIDE + run % RUNS * RUN + at, present, 0.0)
    rms = tl.sqrt_rn(tl.div_rn(tl.sum(values * values, 1), RUN * 1.0) + eps)
    values = values * tl.div_rn(1.0, rms)[:, None] * weights
    tl.store(out + run * RUN + at, values.to(out.dtype.element_ty), present)


def rms_norm(device: Device, x: Tensor, norm: RMSNorm, weight: Tensor, dtype: torch.dtype) -> Tensor:
    out, runs = x.new_empty(x.shape, dtype=dtype), x.shape[1] // norm.size
    block = triton.next_power_of_2(norm.size)
    at_once = max(1, _VALUES // block)
    device.launch(
        _rms_norm, (triton.cdiv(len(x) * runs, at_once),), x, weight, out, len(x) * runs, float(norm.eps),
        STRIDE=x.stride(0), RUNS=runs, RUN=norm.size, GROUPS=norm.groups, BLOCK=block, AT_ONCE=at_once,
    )  # fmt: skip
    return out
