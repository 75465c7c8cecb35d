"""The product of two tiles, under weights and attention alike."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        # There `tl.dot` is the host's BLAS, whose bits depend on a row's place in the tile.
        return sums + tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)
    return tl.dot(a, b, sums, input_precision="ieee")
