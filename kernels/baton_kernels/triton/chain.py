"""Programmatic dependent launch (PDL): a kernel starts while those before it are still running.

A small step is hundreds of kernels of a few microseconds, and this hides the time that each takes to start.
`Device.launch` chains the kernels that have a `PDL` argument. Each must call `await_inputs` before it reads
anything that a kernel writes, and before it writes.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def start_next(PDL: tl.constexpr) -> None:
    """Let the next kernel start, once all of this one's programs have."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Wait until all the earlier kernels have ended."""
    start_next(PDL)
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(starts: tl.tensor, BYTES: tl.constexpr) -> None:
    """Bring the lines that follow each pointer into the L2 cache, without waiting for them."""
    lines = starts.to(tl.pointer_type(tl.int8))[:, None] + 128 * tl.arange(0, BYTES // 128)[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, False, 1)
