"""Programmatic dependent launch (PDL): a kernel starts while its predecessors are still running.

A small step is hundreds of kernels of a few microseconds each, and PDL hides their launch latency.
`Device.launch` enables it for any kernel with a `PDL` argument. Such a kernel must call `await_inputs` before
it writes anything, and before it reads anything that another kernel writes.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def launch_dependents(PDL: tl.constexpr) -> None:
    """Let the next kernel start, once every program of this one has made this call."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Wait until all the earlier kernels have ended."""
    launch_dependents(PDL)
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(starts: tl.tensor, BYTES: tl.constexpr) -> None:
    """Prefetch `BYTES` from each pointer into the L2 cache, without waiting for them."""
    lines = starts.to(tl.pointer_type(tl.int8))[:, None] + 128 * tl.arange(0, BYTES // 128)[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, False, 1)
