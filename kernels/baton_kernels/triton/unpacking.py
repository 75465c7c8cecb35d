"""Dequantizes the strips of packing.py into tiles of floats, for matmuls and embeddings.

All the work is on pairs: two bfloat16 in one int32. There is no int-to-float conversion. For n up to 128 the
bits 0x4300 + n are the bfloat16 128 + n, so a level is the difference of two such magic numbers.

With `PTX`, a few steps are inline NVIDIA instructions. Each has a portable equivalent beside it.
"""

import triton
import triton.language as tl

from baton_kernels.triton.sizes import CHUNK, STRIP

_CHUNK, _STRIP = tl.constexpr(CHUNK), tl.constexpr(STRIP)
_BOTH = tl.constexpr(0x00010001)  # multiplying by this repeats a 16-bit value in both halves
_MAGIC, _SIGNS = tl.constexpr(0x43004300), tl.constexpr(0x80008000 - 2**32)
_MINUS_ONE = tl.constexpr(0xBF80BF80 - 2**32)
_FP8_FACTOR = tl.constexpr(0x7B807B80)  # 2 ** 120, the difference of the fp8 and bfloat16 exponent biases

# This multiplies by bit 0 of %lanemask_le, which is always 1, although the assembler does not know it.
_TIMES_ONE = tl.constexpr("""{
    .reg .b32 one;
    mov.b32 one, %lanemask_le;
    and.b32 one, one, 1;
    mul.lo.s32 $0, one, $1;
}""")
# This uses only `fma`, since compute capability 8.0 has no other arithmetic on bfloat16.
_SCALE_PAIR = tl.constexpr("""{
    .reg .b32 pair, scale, offset;
    fma.rn.bf16x2 pair, $2, $3, $4;
    mov.b32 scale, {$5, $5};
    mov.b32 offset, {$6, $6};
    fma.rn.bf16x2 pair, pair, scale, offset;
    mov.b32 {$0, $1}, pair;
}""")


@triton.jit
def _in_register(VALUE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Pin a constant in a register. The assembler would reload a plain one for every use."""
    value = tl.full((), VALUE, tl.int32)
    if PTX:
        value = tl.inline_asm_elementwise(_TIMES_ONE, "=r,r", [value], tl.int32, True, 1)
    return value


@triton.jit
def _pick_bytes(low: tl.tensor, high: tl.tensor, picks: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Permute eight bytes, all below 128. Nibble n of `picks` selects byte n, or 0 if it is above 7."""
    if PTX:
        operands = [low, high, tl.cast(picks, tl.int32)]
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1
        )
    else:
        picked = 0
        for place in tl.static_range(4):
            pick = tl.cast(picks, tl.int32) >> 4 * place
            byte = tl.where(pick & 4 == 0, low, high) >> 8 * (pick & 3) & 127
            picked |= tl.where(pick & 8 == 0, byte, 0) << 8 * place
    return picked


@triton.jit
def _or_masked(onto: tl.tensor, bits: tl.tensor, MASK: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Compute `onto | bits & MASK` in one instruction, where the compiler would use two."""
    if PTX:
        operands = [bits, tl.cast(MASK, tl.int32), tl.cast(onto, tl.int32)]
        merged = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1
        )
    else:
        merged = bits & MASK | onto
    return merged


@triton.jit
def _looked_up(codes: tl.tensor, PAIR: tl.constexpr, P: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """Look up one pair of each word's non-uniform levels, as a pair to subtract and a pair to add."""
    table: tl.tuple = ()
    for word in tl.static_range(4 if P.bits == 4 else 2):
        table += (_in_register(tl.constexpr(P.levels[word]), PTX),)
    four = codes >> PAIR // 2 * 16
    top, widen = _in_register(0x43, PTX), 0x4140 + PAIR % 2 * 0x0202
    minus = tl.full(codes.shape, _MAGIC + 0x40 * _BOTH, tl.int32)
    if P.bits < 4:
        plus = _pick_bytes(table[0], table[1], four, PTX)
    else:
        negative = _pick_bytes(table[0], table[1], four, PTX)
        plus = _pick_bytes(table[2], table[3], four ^ 0x8888, PTX)
        if P.has_small_levels:  # the difference then fits in a byte, so only it is widened
            plus = plus - negative + 0x40404040
        else:
            minus = _pick_bytes(negative, top, widen, PTX)
    return minus, _pick_bytes(plus, top, widen, PTX)


@triton.jit
def _level_pair(
    codes: tl.tensor, high: tl.tensor, PAIR: tl.constexpr, P: tl.constexpr, PTX: tl.constexpr
) -> tl.tuple:
    """Decode one pair of each word's levels, as the three pairs in `term * factor + addend`."""
    factor = tl.full(codes.shape, _FP8_FACTOR if P.is_fp8 else _MINUS_ONE, tl.int32)
    if P.levels is not None:
        term, addend = _looked_up(codes, PAIR, P, PTX)
    elif P.is_fp8:
        moved = (codes if PAIR < 2 else high) << 8 - PAIR % 2 * 8
        term, addend = _or_masked(moved & _SIGNS, moved >> 4, 0x07F0 * _BOTH, PTX), tl.zeros_like(codes)
    elif P.bits == 8:  # an int8 equals its low 7 bits minus its top bit
        moved = (codes if PAIR < 2 else high) >> PAIR % 2 * 8
        term, addend = (
            _or_masked(_MAGIC, moved, 128 * _BOTH, PTX),
            _or_masked(_MAGIC, moved, 127 * _BOTH, PTX),
        )
    else:
        term = tl.full(codes.shape, _MAGIC + (_BOTH << P.bits - 1), tl.int32)
        addend = _or_masked(_MAGIC, codes >> 4 * PAIR, 15 * _BOTH, PTX)
        if P.bits > 4:
            moved = high << 4 if PAIR == 0 else high >> 4 * PAIR - 4
            addend = _or_masked(addend, moved, ((1 << P.bits) - 16) * _BOTH, PTX)
    return term, factor, addend


@triton.jit
def _half(pair: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return (pair << 16 if HALF == 0 else pair & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _scaled(level: tl.tuple, scale: tl.tensor, offset: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Scale a pair of levels into weights, on a new axis. Levels are exact, so each weight rounds once."""
    term, factor, addend = level
    if PTX and scale.dtype == tl.bfloat16:
        operands = [term, factor, addend, scale, offset]
        halves = tl.inline_asm_elementwise(
            _SCALE_PAIR, "=h,=h,r,r,r,h,h", operands, (tl.bfloat16, tl.bfloat16), True, 1
        )
    else:
        halves = ()
        for half in tl.static_range(2):
            exact = _half(term, half) * _half(factor, half) + _half(addend, half)
            halves += ((exact * scale.to(tl.float32) + offset.to(tl.float32)).to(scale.dtype),)
    return tl.join(halves[0], halves[1])


@triton.jit
def strip_of(matrix: tl.tensor, row: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return matrix + row.to(tl.int64) // _STRIP * (_STRIP * P.row_words)


@triton.jit
def _load_plane(plane: tl.tensor, line: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load a plane of `WIDTH`-bit fields as 16 words a line, with a field in the low bits of each nibble."""
    word = tl.max_contiguous(tl.arange(0, 4 * WIDTH), WIDTH)[None, :]
    fields = tl.load(plane + line * (4 * WIDTH) + word, inside, 0)
    if WIDTH == 1:
        fields = tl.join(fields, fields >> 2)
    if WIDTH < 4:
        fields = tl.reshape(tl.join(fields, fields >> WIDTH), (line.shape[0], 16))
    return fields


@triton.jit
def unpack(
    matrix: tl.tensor, rows: tl.tensor, start: tl.tensor, dtype: tl.constexpr, P: tl.constexpr,
    DEPTH: tl.constexpr, PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Dequantize [row, input] for `DEPTH` inputs from `start`, in whole chunks. Inputs past the end are zero.

    `rows` repeats the row ids once per chunk, so that each word is loaded by the lane that multiplies it.
    """
    CHUNKS: tl.constexpr = DEPTH // _CHUNK
    ROWS: tl.constexpr = rows.shape[0] // CHUNKS
    PLANE: tl.constexpr = P.chunks * _STRIP  # a plane's size in words, per word of one row's chunk
    chunk = start // _CHUNK + tl.arange(0, CHUNKS * ROWS)[:, None] // ROWS
    strip, line = strip_of(matrix, rows[:, None], P), chunk * _STRIP + rows[:, None] % _STRIP
    inside = (chunk < P.chunks) | (P.chunks * _CHUNK % DEPTH == 0)

    # The codes are loaded last, since the compiler gives everything the layout of the last load.
    factors: tl.tuple = ()
    for plane in tl.static_range(tl.constexpr(P.factor_planes)):
        base = (strip + PLANE * (4 * P.bits + plane * P.factor_words)).to(tl.pointer_type(dtype))
        of_words = tl.load(base + line * 4 + tl.arange(0, 4)[None, :], inside, 0.0)
        of_lanes = tl.broadcast_to(of_words[:, None, :], (CHUNKS * ROWS, 4, 4))
        factors += (tl.reshape(of_lanes, (CHUNKS * ROWS, 16)),)
    high: tl.tensor = None
    LOW: tl.constexpr = 2 if P.bits < 4 else 4
    if P.bits > LOW:
        high = _load_plane(strip + PLANE * 4 * LOW, line, inside, P.bits - LOW)
    if P.bits < 4:  # from here on, these are like 4-bit codes
        codes = _load_plane(strip, line, inside, 2) & 0x33333333
        if P.bits == 3:
            codes = _or_masked(codes, high << 2, 0x44444444, PTX)
    else:
        codes = tl.load(strip + line * 16 + tl.arange(0, 16)[None, :], inside, 0)

    GROUPS: tl.constexpr = 32 // P.group  # in a word
    pairs: tl.tuple = ()
    for pair in tl.static_range(4):
        scale = factors[pair * GROUPS // 4]
        offset = factors[GROUPS + pair * GROUPS // 4] if P.has_offsets else tl.zeros_like(scale)
        pairs += (_scaled(_level_pair(codes, high, pair, P, PTX), scale, offset, PTX),)
    values = tl.join(tl.join(pairs[0], pairs[1]), tl.join(pairs[2], pairs[3]))
    # The axes are chunk, row, lane, word, half, and the two bits of the pair's index.
    values = tl.reshape(values, (CHUNKS, ROWS, 4, 4, 2, 2, 2))
    return tl.reshape(tl.permute(values, (1, 0, 3, 6, 5, 2, 4)), (ROWS, DEPTH))
