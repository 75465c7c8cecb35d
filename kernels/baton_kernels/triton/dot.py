"""The tile product that matmul and attention share."""

from dataclasses import replace

import numpy as np
import triton
import triton.language as tl


@triton.jit
def _compiled_dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, sums, input_precision="ieee")


def _interpreted_dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Multiply in a fixed order. The interpreter's `tl.dot` uses BLAS, whose bits vary with the row."""
    total = sums.handle.data.copy()
    for column, row in zip(a.handle.data.astype(np.float32).T, b.handle.data.astype(np.float32), strict=True):
        total += column[:, None] * row
    return tl.tensor(replace(sums.handle, data=total), sums.type)


dot = _interpreted_dot if triton.knobs.runtime.interpret else _compiled_dot


@triton.jit
def _first(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a


@triton.jit
def opaque(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Hide a tile's origin from NVIDIA's compiler, with a one-term reduction that costs nothing.

    Otherwise it reorders an unpacked operand's terms for some tiles, or fuses a product into a later sum.
    """
    if PTX:
        x = tl.reduce(tl.reshape(x, (x.shape[0], x.shape[1], 1)), 2, _first)
    return x
