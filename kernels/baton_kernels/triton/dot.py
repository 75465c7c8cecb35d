"""The product of two tiles, under weights and attention alike."""

from dataclasses import replace

import numpy as np
import triton
import triton.language as tl


@triton.jit
def _compiled_dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, sums, input_precision="ieee")


def _interpreted_dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """The interpreter's `tl.dot` is the host's BLAS, whose bits depend on a row's place in its tile."""
    total = sums.handle.data.copy()
    for column, row in zip(a.handle.data.astype(np.float32).T, b.handle.data.astype(np.float32), strict=True):
        total += column[:, None] * row
    return tl.tensor(replace(sums.handle, data=total), sums.type)


dot = _interpreted_dot if triton.knobs.runtime.interpret else _compiled_dot


@triton.jit
def opaque(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Hide from the compiler how an operand was made.

    For an operand that was unpacked, some tiles would otherwise take the terms in another order.
    """
    if PTX:
        x = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 32 // x.dtype.primitive_bitwidth
        )
    return x
