"""Orders a row's tokens, and finds its top k by radix select.

A token's rank is an int64 that sorts by logit and then by lowest id. A filter keeps the ranks above a floor.
"""

import triton
import triton.language as tl

PASSES, BINS = 7, 256  # a rank's 52 bits, padded with four zeros, are seven 8-bit digits
LOWEST, HIGHEST = tl.constexpr(-(2**63) + 1), tl.constexpr(2**63 - 1)
_IDS = tl.constexpr(2**20 - 1)  # a rank's low 20 bits are the token id, inverted
_PASSES, _BINS, _ZERO = tl.constexpr(PASSES), tl.constexpr(BINS), tl.constexpr(2**51)


@triton.jit
def read(row: tl.tensor, part: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Load one slice of the vocabulary: its token ids, logits and ranks."""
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
    """Return the k-th rank's digits after `passes` passes, and whether they already isolate the top k."""
    digits, digit = tl.full((), 0, tl.int64), tl.arange(0, _BINS)
    for done in range(passes):
        if wanted > 0:
            counts = tl.load(histograms + done * _BINS + digit)
            at_least = tl.cumsum(counts, reverse=True)
            found = tl.max(tl.where(at_least >= wanted, digit, 0))
            digits += found.to(tl.int64) << 8 * (_PASSES - 1 - done)
            exact = tl.sum(tl.where(digit >= found, counts, 0)) == wanted
            wanted = tl.where(exact, 0, wanted - tl.sum(tl.where(digit > found, counts, 0)))
    return digits, wanted == 0


@triton.jit
def count_digits(
    row: tl.tensor, part: tl.tensor, histograms: tl.tensor, done: tl.tensor, top_k: tl.tensor, V: tl.constexpr
) -> None:
    """Add one slice to a pass's histogram. Counts are integers, so the atomics' order does not matter."""
    digits, found = _select(histograms, done, top_k)
    if not found:
        shift = 8 * (_PASSES - 1 - done)
        leading = (read(row, part, V)[2] + _ZERO) * 16 >> shift
        counts = tl.histogram((leading & 255).to(tl.int32), _BINS, mask=leading >> 8 == digits >> shift + 8)
        tl.atomic_add(histograms + done * _BINS + tl.arange(0, _BINS), counts, counts > 0, sem="relaxed")


@triton.jit
def floor_of_best(histograms: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """Return the floor that keeps the top k, after all passes. If `top_k` is 0, it keeps every rank."""
    return (_select(histograms, _PASSES, top_k)[0] >> 4) - _ZERO - 1
