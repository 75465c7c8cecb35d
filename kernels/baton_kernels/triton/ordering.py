"""The order of a row's tokens, and its best k by radix select.

A token's rank is one int64 that orders by logit, then by lowest id. A filter keeps the ranks above a floor.
"""

import triton
import triton.language as tl

PASSES, BINS = 7, 256  # a rank's 52 bits, and four zeros below them, are seven digits
LOWEST, HIGHEST = tl.constexpr(-(2**63) + 1), tl.constexpr(2**63 - 1)
_IDS = tl.constexpr(2**20 - 1)  # a rank's lowest bits are the id's, inverted
_PASSES, _BINS, _ZERO = tl.constexpr(PASSES), tl.constexpr(BINS), tl.constexpr(2**51)


@triton.jit
def read(row: tl.tensor, part: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A slice's tokens, logits and ranks."""
    token = part * V.run + tl.arange(0, V.run)
    logit = tl.load(row + token, token < V.size, float("-inf"))
    bits = tl.where(logit == 0, 0, logit.to(tl.int32, bitcast=True))  # -0 ties with 0
    order = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)
    return token, logit, order * (_IDS + 1) + (~token & _IDS)


@triton.jit
def token_of(rank: tl.tensor) -> tl.tensor:
    return (~rank & _IDS).to(tl.int32)


@triton.jit
def _select(histograms: tl.tensor, passes: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, ...]:
    """The digits of the k-th rank that so many passes have found, and whether those tell it from the next."""
    digits, digit = tl.full((), 0, tl.int64), tl.arange(0, _BINS)
    for done in range(passes):
        if wanted > 0:
            counts = tl.load(histograms + done * _BINS + digit)
            at_least = tl.cumsum(counts, reverse=True)
            own = tl.max(tl.where(at_least >= wanted, digit, 0))
            digits += own.to(tl.int64) << 8 * (_PASSES - 1 - done)
            exact = tl.sum(tl.where(digit >= own, counts, 0)) == wanted
            wanted = tl.where(exact, 0, wanted - tl.sum(tl.where(digit > own, counts, 0)))
    return digits, wanted == 0


@triton.jit
def count_digits(
    row: tl.tensor, part: tl.tensor, histograms: tl.tensor, done: tl.tensor, top_k: tl.tensor, V: tl.constexpr
) -> None:
    """One slice's share of a pass. Counts are integers, so the order in which they arrive is no matter."""
    digits, found = _select(histograms, done, top_k)
    if not found:
        shift = 8 * (_PASSES - 1 - done)
        leading = (read(row, part, V)[2] + _ZERO) * 16 >> shift
        counts = tl.histogram((leading & 255).to(tl.int32), _BINS, mask=leading >> 8 == digits >> shift + 8)
        tl.atomic_add(histograms + done * _BINS + tl.arange(0, _BINS), counts, counts > 0, sem="relaxed")


@triton.jit
def floor_of_best(histograms: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """After all the passes. With no `top_k`, every rank is above it."""
    return (_select(histograms, _PASSES, top_k)[0] >> 4) - _ZERO - 1
