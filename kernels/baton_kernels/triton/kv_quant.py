"""Converts KV to and from int8 and fp8. It uses integer arithmetic, since GPUs round to fp8 differently."""

import triton
import triton.language as tl

_ROUNDER = tl.constexpr(12582912.0)  # adding it leaves the rounded integer in the low bits

# These turn the high bytes of two int16 into two bfloat16. An int8 equals its low 7 bits minus its top
# bit, and for n up to 128 the bits 0x4300 + n are the bfloat16 128 + n.
_FROM_INT8 = tl.constexpr("""{
    .reg .b32 bytes, plus, minus, factor;
    shr.b32 bytes, $1, 8;
    lop3.b32 plus, bytes, 0x007F007F, 0x43004300, 0xEA;
    lop3.b32 minus, bytes, 0x00800080, 0x43004300, 0xEA;
    mov.b32 factor, 0xBF80BF80;
    fma.rn.bf16x2 $0, minus, factor, plus;
}""")
# An fp8 code is shifted into a bfloat16's fields, and a power of two corrects the exponent's bias.
_FROM_FP8 = """{{
    .reg .b32 size, sign, factor, zero;
    shr.b32 size, $1, {shift};
    and.b32 sign, $1, 0x80008000;
    lop3.b32 size, size, {mask}, sign, 0xEA;
    mov.b32 factor, {factor};
    mov.b32 zero, 0x80008000;
    fma.rn.bf16x2 $0, size, factor, zero;
}}"""
_FROM_E4M3 = tl.constexpr(_FROM_FP8.format(shift=4, mask="0x07F007F0", factor="0x7B807B80"))
_FROM_E5M2 = tl.constexpr(_FROM_FP8.format(shift=3, mask="0x0FE00FE0", factor="0x77807780"))


@triton.jit
def quantize(x: tl.tensor, KV: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return each row's 8-bit codes, rounded to nearest even, and its scale, which is never zero."""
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
def _from_high_bytes(words: tl.tensor, KV: tl.constexpr, dtype: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    if PTX and dtype == tl.bfloat16:
        if KV == "int8":
            values = tl.inline_asm_elementwise(_FROM_INT8, "=r,r", [words], tl.bfloat16, True, 2)
        elif KV == "fp8_e4m3":
            values = tl.inline_asm_elementwise(_FROM_E4M3, "=r,r", [words], tl.bfloat16, True, 2)
        else:
            values = tl.inline_asm_elementwise(_FROM_E5M2, "=r,r", [words], tl.bfloat16, True, 2)
    elif KV == "int8":
        values = (words >> 8).to(tl.float32)
    # An fp8 code, moved to the top of a float16, is its value times a power of two.
    elif KV == "fp8_e4m3":
        values = (words >> 1 & -0x4080).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        values = (words & -0x100).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return values.to(dtype)


@triton.jit
def codes_to_floats(words: tl.tensor, KV: tl.constexpr, dtype: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """Convert the low and the high code of each int16, unscaled. Every code is exact in every `dtype`.

    Codes are loaded in pairs because with single bytes the compiler orders a dot's terms differently by tile.
    """
    if PTX:  # shifts two words at once. The bits that spill into a low byte are ignored
        moved = tl.inline_asm_elementwise("shl.b32 $0, $1, 8;", "=r,r", [words], tl.int16, True, 2)
    else:
        moved = words << 8
    return _from_high_bytes(moved, KV, dtype, PTX), _from_high_bytes(words, KV, dtype, PTX)


@triton.jit
def hadamard_transform(x: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Mix each run of 2 ** LEVELS values orthonormally, which spreads outliers before quantization."""
    at = tl.arange(0, x.shape[1])[None, :]
    x *= 0.5 ** (LEVELS / 2)
    for level in tl.static_range(LEVELS):
        other = tl.gather(x, tl.broadcast_to(at ^ (1 << level), x.shape), 1)
        x = other + tl.where((at >> level) & 1 == 1, -x, x)
    return x
