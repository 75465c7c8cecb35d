"""8-bit codes. They are made with integer arithmetic, since cards differ in how they round to fp8."""

import triton
import triton.language as tl

_ROUNDER = tl.constexpr(12582912.0)  # adding it leaves the rounded integer in the low bits


@triton.jit
def encode(x: tl.tensor, KV: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The codes of each row of `x`, rounded to even, and its scale, which is never zero."""
    largest: tl.constexpr = 127.0 if KV == "int8" else 448.0 if KV == "fp8_e4m3" else 57344.0
    scale = tl.maximum(tl.div_rn(tl.max(tl.abs(x), 1), largest), 1e-30)
    x = tl.minimum(tl.maximum(tl.div_rn(x, scale[:, None]), -largest), largest)
    if KV == "int8":
        codes = (x + _ROUNDER).to(tl.int32, bitcast=True)
    else:
        mantissa: tl.constexpr = 3 if KV == "fp8_e4m3" else 2
        bias: tl.constexpr = 7 if KV == "fp8_e4m3" else 15
        size, dropped = tl.abs(x), 23 - mantissa
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped) - (
            (127 - bias) << mantissa
        )
        subnormal = (size * (1 << (bias - 1 + mantissa)) + _ROUNDER).to(tl.int32, bitcast=True)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = (tl.where(size < 1 / (1 << (bias - 1)), subnormal, normal) & 0x7F) | sign
    return codes.to(tl.int8), scale


@triton.jit
def decode(stored: tl.tensor, KV: tl.constexpr, NATIVE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Without the scale. Every code is exact in every `dtype`."""
    if NATIVE and KV == "fp8_e4m3":
        values = stored.to(tl.float8e4nv, bitcast=True)
    elif NATIVE and KV == "fp8_e5m2":
        values = stored.to(tl.float8e5, bitcast=True)
    # An fp8 code, moved to the top of a float16, is its value times a power of two.
    elif KV == "fp8_e5m2":
        values = (stored.to(tl.int32) << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif KV == "fp8_e4m3":
        halves = ((stored.to(tl.int32) << 7) & ~0x4000).to(tl.int16)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif KV == "int8":
        values = stored.to(tl.float32)
    else:
        values = stored
    return values.to(dtype)


@triton.jit
def spread(x: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """A Hadamard transform of each row, in runs of 2 ** LEVELS."""
    at = tl.arange(0, x.shape[1])[None, :]
    x *= 0.5 ** (LEVELS / 2)
    for level in tl.static_range(LEVELS):
        other = tl.gather(x, tl.broadcast_to(at ^ (1 << level), x.shape), 1)
        x = other + tl.where((at >> level) & 1 == 1, -x, x)
    return x


@triton.jit
def nearest_int8(x: tl.tensor) -> tl.tensor:
    return (x + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
