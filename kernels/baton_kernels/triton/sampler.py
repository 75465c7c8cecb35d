"""Turns rows of logits into tokens and log-probabilities.

The vocabulary is cut into slices of one size. A program has one slice of one row, and the slices' results are
merged in one fixed order. A kernel that no row of the step needs is left out, and changes no other row.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from baton_kernels.reference import sampler as reference
from baton_kernels.step import Ints, SampledToken, SamplingRow, noise_keys
from baton_kernels.triton.device import Device
from baton_kernels.triton.elementwise import LOG2E
from baton_kernels.triton.ordering import (
    BINS,
    HIGHEST,
    LOWEST,
    PASSES,
    count_digits,
    floor_of_best,
    read,
    token_of,
)

EVERY_KERNEL = SamplingRow(
    logprobs=1, repeated=[0], biased=[0], biases=[0.0], temperature=1, top_k=1, top_p=0.5
)

_RUN = 2048
_REPORTED = 32  # the token, and then its alternatives
_WIDTH, _COUNTS = tl.constexpr(_REPORTED), tl.constexpr(PASSES * BINS)
# A row's settings are int32, or float32 from the scale on.
(
    _ALTERNATIVES,
    _MASK,
    _FORCED,
    _TOP_K,
    _REPEATED,
    _REPEATS,
    _KEY,
    _,
    _SCALE,
    _MIN_P,
    _TOP_P,
    _PENALTY,
    _FIELDS,
) = (tl.constexpr(at) for at in range(13))


@dataclass(frozen=True)
class Vocabulary:
    size: int
    run: int  # tokens in a slice
    slices: int
    lanes: int  # the slices, rounded up to a power of two


@triton.jit
def _number(place: tl.tensor) -> tl.tensor:
    return tl.load(place).to(tl.float32, bitcast=True)


@triton.jit
def _of_slices(results: tl.tensor, index: tl.tensor, other: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    return tl.load(
        results + index * V.slices + tl.arange(0, V.lanes), tl.arange(0, V.lanes) < V.slices, other
    )


@triton.jit(do_not_specialize=["copies"])
def _survey(
    logits: tl.tensor, settings: tl.tensor, masks: tl.tensor, adjusted: tl.tensor, peaks: tl.tensor,
    totals: tl.tensor, leaders: tl.tensor, copies: tl.tensor, V: tl.constexpr,
) -> None:  # fmt: skip
    """Of the logits as the model gave them: their total (or -1 for a fault), the best, and a masked copy."""
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    own, at = settings + index * _FIELDS, index * V.slices + part
    token, logit, rank = read(logits + index * V.size, part, V)
    real, mask = token < V.size, tl.load(own + _MASK).to(tl.int64)
    if copies > 0:
        byte = tl.load(masks + mask * ((V.size + 7) // 8) + token // 8, real & (mask >= 0), 255).to(tl.int32)
        tl.store(
            adjusted + index * V.size + token,
            tl.where(byte >> token % 8 & 1 == 1, logit, float("-inf")),
            real,
        )
    peak, faults = tl.max(logit), tl.max((real & ~(tl.abs(logit) < float("inf"))).to(tl.int32))
    tl.store(peaks + at, peak)
    tl.store(totals + at, tl.where(faults > 0, -1.0, tl.sum(tl.exp(logit - peak))))
    for place in range(tl.load(own + _ALTERNATIVES)):
        best = tl.max(rank)
        tl.store(leaders + at * _WIDTH + place, best)
        rank = tl.where(rank == best, LOWEST, rank)


@triton.jit
def _penalize(
    logits: tl.tensor, adjusted: tl.tensor, settings: tl.tensor, repeated: tl.tensor, V: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64)
    own = settings + index * _FIELDS
    count, penalty = tl.load(own + _REPEATS), _number(own + _PENALTY)
    for start in range(tl.program_id(1) * 1024, count, tl.num_programs(1) * 1024):
        at = start + tl.arange(0, 1024)
        place = index * V.size + tl.load(repeated + tl.load(own + _REPEATED) + at, at < count, 0)
        logit, allowed = tl.load(logits + place), tl.load(adjusted + place) > float("-inf")
        changed = tl.minimum(tl.maximum(tl.where(logit > 0, logit / penalty, logit * penalty), -1e29), 1e29)
        tl.store(adjusted + place, changed, (at < count) & allowed)


@triton.jit
def _lead(adjusted: tl.tensor, bests: tl.tensor, V: tl.constexpr) -> None:
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tl.store(bests + index * V.slices + part, tl.max(read(adjusted + index * V.size, part, V)[2]))


@triton.jit(do_not_specialize=["done"])
def _count(
    adjusted: tl.tensor, settings: tl.tensor, histograms: tl.tensor, done: tl.tensor, V: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64)
    top_k = tl.load(settings + index * _FIELDS + _TOP_K)
    count_digits(adjusted + index * V.size, tl.program_id(1), histograms + index * _COUNTS, done, top_k, V)


@triton.jit
def _peak(row: tl.tensor, bests: tl.tensor, index: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """In a row of NaN, the best rank may be that of a token beyond the vocabulary."""
    return tl.load(row + tl.minimum(token_of(tl.max(_of_slices(bests, index, LOWEST, V))), V.size - 1))


@triton.jit
def _weights(
    row: tl.tensor, part: tl.tensor, own: tl.tensor, floor: tl.tensor, peak: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, ...]:
    token, logit, rank = read(row, part, V)
    weight = tl.exp2((logit - peak) * _number(own + _SCALE))
    return (
        token,
        rank,
        tl.where((rank > floor) & (weight >= _number(own + _MIN_P)), weight, 0.0).to(tl.float64),
    )


@triton.jit
def _fastest(speeds: tl.tensor, rank: tl.tensor) -> tuple[tl.tensor, ...]:
    best = tl.max(speeds)
    return tl.max(tl.where(speeds == best, rank, LOWEST)), best


@triton.jit
def _heat(token: tl.tensor, rank: tl.tensor, weight: tl.tensor, own: tl.tensor) -> Any:
    """The rank and the speed of a slice's winner, as reference/sampler.py defines it."""
    noise = token.to(tl.uint32) + tl.load(own + _KEY).to(tl.uint32, bitcast=True)
    noise = (noise ^ noise >> 16) * 0x7FEB352D ^ tl.load(own + _KEY + 1).to(tl.uint32, bitcast=True)
    noise = (noise ^ noise >> 15) * 0x846CA68B
    noise = (noise ^ noise >> 16) * 0x9E3779B1
    return _fastest(weight / -tl.log(1 - ((noise ^ noise >> 15).to(tl.float64) + 0.5) * 2.0**-32), rank)


@triton.jit
def _race(
    adjusted: tl.tensor, settings: tl.tensor, bests: tl.tensor, histograms: tl.tensor, winners: tl.tensor,
    speeds: tl.tensor, masses: tl.tensor, V: tl.constexpr,
) -> None:  # fmt: skip
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    own, row, at = settings + index * _FIELDS, adjusted + index * V.size, index * V.slices + part
    if _number(own + _SCALE) > 0:
        peak = _peak(row, bests, index, V)
        floor = floor_of_best(histograms + index * _COUNTS, tl.load(own + _TOP_K))
        token, rank, weight = _weights(row, part, own, floor, peak, V)
        winner, speed = _heat(token, rank, weight, own)
        tl.store(winners + at, winner)
        tl.store(speeds + at, speed)
        tl.store(masses + at, tl.sum(weight))


@triton.jit
def _outweigh(
    adjusted: tl.tensor, settings: tl.tensor, bests: tl.tensor, winners: tl.tensor, speeds: tl.tensor,
    ahead: tl.tensor, V: tl.constexpr,
) -> None:  # fmt: skip
    """The weight of the tokens that rank above the winner."""
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    own, row = settings + index * _FIELDS, adjusted + index * V.size
    if (_number(own + _SCALE) > 0) & (_number(own + _TOP_P) < 1):
        peak = _peak(row, bests, index, V)
        winner, _ = _fastest(_of_slices(speeds, index, 0.0, V), _of_slices(winners, index, LOWEST, V))
        tl.store(ahead + index * V.slices + part, tl.sum(_weights(row, part, own, winner, peak, V)[2]))


@triton.jit
def _pick(
    logits: tl.tensor, adjusted: tl.tensor, settings: tl.tensor, peaks: tl.tensor, totals: tl.tensor,
    leaders: tl.tensor, bests: tl.tensor, winners: tl.tensor, speeds: tl.tensor, masses: tl.tensor,
    ahead: tl.tensor, tokens: tl.tensor, scores: tl.tensor, V: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    own, row, token = settings + index * _FIELDS, adjusted + index * V.size, tl.full((), -1, tl.int32)
    sums = _of_slices(totals, index, 0.0, V)
    if tl.min(sums) >= 0:
        rank, top_p = tl.max(_of_slices(bests, index, LOWEST, V)), _number(own + _TOP_P)
        peak = tl.load(row + token_of(rank))
        if (_number(own + _SCALE) > 0) & (peak > float("-inf")):
            rank, speed = _fastest(_of_slices(speeds, index, 0.0, V), _of_slices(winners, index, LOWEST, V))
            # Top-p needs no sort. A token is in the nucleus when those before it weigh less than top_p.
            # When the winner is not, the nucleus lies among them, and they race again.
            if top_p < 1:
                nucleus = tl.sum(_of_slices(masses, index, 0.0, V)) * top_p
                before = tl.sum(_of_slices(ahead, index, 0.0, V))
                while (before > 0) & (before >= nucleus):
                    floor, speed, before = rank, tl.full((), 0, tl.float64), tl.full((), 0, tl.float64)
                    for part in range(V.slices):
                        ids, order, weight = _weights(row, part, own, floor, peak, V)
                        if tl.max(weight) > 0:
                            winner, best = _heat(ids, order, weight, own)
                            rank, speed = tl.where(best > speed, winner, rank), tl.maximum(speed, best)
                    for part in range(V.slices):
                        before += tl.sum(_weights(row, part, own, rank, peak, V)[2])
        token = tl.where(tl.load(own + _FORCED) < 0, token_of(rank), tl.load(own + _FORCED))
        if tl.load(own + _ALTERNATIVES) >= 0:
            tops, raw = _of_slices(peaks, index, float("-inf"), V).to(tl.float64), logits + index * V.size
            log_total = tl.max(tops) + tl.log(tl.sum(sums * tl.exp(tops - tl.max(tops))))
            tl.store(scores + index * _WIDTH, tl.load(raw + token) - log_total)
            lane, place = tl.arange(0, V.lanes)[:, None], tl.arange(0, _WIDTH)[None, :]
            listed = (lane < V.slices) & (place < tl.load(own + _ALTERNATIVES))
            candidates = tl.load(leaders + (index * V.slices + lane) * _WIDTH + place, listed, LOWEST)
            ceiling = tl.full((), HIGHEST, tl.int64)
            for at in range(1, tl.load(own + _ALTERNATIVES) + 1):
                ceiling = tl.max(tl.where(candidates < ceiling, candidates, LOWEST))
                tl.store(tokens + index * _WIDTH + at, token_of(ceiling))
                tl.store(scores + index * _WIDTH + at, tl.load(raw + token_of(ceiling)) - log_total)
    tl.store(tokens + index * _WIDTH, token)


@triton.jit
def _count_before(
    logits: tl.tensor, settings: tl.tensor, tokens: tl.tensor, before: tl.tensor, V: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, chosen = logits + index * V.size, tl.load(tokens + index * _WIDTH)
    if (chosen >= 0) & (tl.load(settings + index * _FIELDS + _ALTERNATIVES) >= 0):
        token, logit, _ = read(row, tl.program_id(1), V)
        earlier = tl.where(token < chosen, logit >= tl.load(row + chosen), logit > tl.load(row + chosen))
        tl.atomic_add(before + index, tl.sum(earlier.to(tl.int32)), sem="relaxed")


def _joined(code: str, lists: Sequence[Sequence[Any]]) -> NDArray[Any]:
    """The engine's lists are arrays already, so nothing is converted."""
    parts = [each if isinstance(each, array) else array(code, each) for each in lists if each]
    return np.frombuffer(bytearray().join(parts), code)


def _finalized(keys: NDArray[np.uint64]) -> NDArray[np.int32]:
    """As `reference.noise_keys`."""
    keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (keys ^ keys >> np.uint64(31)).view(np.int32).reshape(-1, 2)


def _settings(draws: SamplingRow, keys: NDArray[np.uint64], vocabulary: int) -> NDArray[np.int32]:
    """Each field of `draws` has the values of all the rows."""
    each: Any = draws
    settings = np.empty((len(each.key), _FIELDS.value), np.int32)
    words, numbers = settings.T, settings.view(np.float32).T
    masked, repeats = np.array(list(map(bool, each.allowed))), np.array(list(map(len, each.repeated)))
    temperature, top_k = np.array(each.temperature, np.float64), np.array(each.top_k)
    draws_one = (temperature > 0) & np.array([forced is None for forced in each.forced])
    words[_ALTERNATIVES] = np.minimum(
        [-1 if n is None else n for n in each.logprobs], min(vocabulary, _REPORTED - 1)
    )
    words[_MASK] = np.where(masked, masked.cumsum() - 1, -1)
    words[_FORCED] = [-1 if forced is None else forced for forced in each.forced]
    words[_TOP_K] = np.where(draws_one & (top_k < vocabulary), top_k, 0)
    words[_REPEATED], words[_REPEATS] = repeats.cumsum() - repeats, repeats
    words[_KEY.value : _KEY.value + 2] = _finalized(keys).T
    numbers[_SCALE] = draws_one * LOG2E / np.maximum(temperature, 1e-30)
    numbers[_MIN_P], numbers[_TOP_P], numbers[_PENALTY] = each.min_p, each.top_p, each.repetition_penalty
    return settings


def draw(device: Device, logits: Tensor, draws: Sequence[SamplingRow], indices: Ints) -> list[Tensor]:
    """Launches all that `picks` needs, and waits for nothing."""
    rows, size = len(draws), logits.shape[1]
    run = min(_RUN, max(BINS, triton.next_power_of_2(size)))
    slices = triton.cdiv(size, run)
    vocabulary, grid = Vocabulary(size, run, slices, triton.next_power_of_2(slices)), (rows, slices)
    each: Any = SamplingRow(*zip(*draws, strict=True))  # type: ignore[arg-type]
    host = _settings(each, noise_keys(draws, indices), size)
    settings, drawn = device.send(host), host.view(np.float32)[:, _SCALE.value] > 0
    masks = bytearray().join(allowed[: -(-size // 8)] for allowed in each.allowed if allowed) or bytearray(1)
    repeats, biases = any(each.repeated), any(each.biased)
    adjusted = logits.new_empty((rows, size)) if repeats or biases or any(each.allowed) else logits

    peaks, totals = logits.new_empty(grid), logits.new_empty(grid)
    bests, winners = (logits.new_empty(grid, dtype=torch.int64) for _ in range(2))
    speeds, masses, ahead = (logits.new_empty(grid, dtype=torch.float64) for _ in range(3))
    leaders, histograms = bests.new_empty((*grid, _REPORTED)), settings.new_zeros((rows, PASSES, BINS))
    tokens, scores = settings.new_empty((rows, _REPORTED)), logits.new_empty((rows, _REPORTED))
    before, bitmap = settings.new_zeros(rows), device.send(np.frombuffer(masks, np.uint8))
    copies = int(adjusted is not logits)
    device.launch(
        _survey, grid, logits, settings, bitmap, adjusted, peaks, totals, leaders, copies, V=vocabulary
    )
    if repeats:
        repeated = device.send(_joined("i", each.repeated))
        device.launch(_penalize, (rows, min(slices, 4)), logits, adjusted, settings, repeated, V=vocabulary)
    if biases:
        owners = np.repeat(np.arange(rows) * size, list(map(len, each.biased)))
        places, amounts = (
            device.send(owners + _joined("i", each.biased)),
            device.send(_joined("f", each.biases)),
        )
        adjusted.view(-1).index_put_(
            (places,), amounts, accumulate=True
        )  # a token's are added in their order
    device.launch(_lead, grid, adjusted, bests, V=vocabulary)
    for done in range(PASSES if host[:, _TOP_K.value].any() else 0):
        device.launch(_count, grid, adjusted, settings, histograms, done, V=vocabulary)
    if drawn.any():
        device.launch(
            _race, grid, adjusted, settings, bests, histograms, winners, speeds, masses, V=vocabulary
        )
        if min(each.top_p) < 1:
            device.launch(_outweigh, grid, adjusted, settings, bests, winners, speeds, ahead, V=vocabulary)
    device.launch(
        _pick, (rows,), logits, adjusted, settings, peaks, totals, leaders, bests, winners, speeds, masses,
        ahead, tokens, scores, V=vocabulary, warps=8,
    )  # fmt: skip
    if host[:, _ALTERNATIVES.value].max() >= 0:
        device.launch(_count_before, grid, logits, settings, tokens, before, V=vocabulary)
    on_host = [row for row, own in enumerate(draws) if own.logprobs is not None and _is_reported_on_host(own)]
    return [tokens, scores, before, logits[device.send(np.array(on_host))] if on_host else logits[:0]]


def _is_reported_on_host(draw: SamplingRow) -> bool:
    """Rare kinds of log-probabilities are worked out by the reference, row by row."""
    return (draw.logprobs or 0) >= _REPORTED or draw.processed or not draw.normalized


def picks(
    draws: Sequence[SamplingRow],
    tokens: NDArray[Any],
    scores: NDArray[Any],
    before: NDArray[Any],
    logits: NDArray[Any],
) -> list[SampledToken | None]:
    """Read the results of `draw`. `logits` has only the rows that are reported on the host."""
    found: list[SampledToken | None] = []
    host_rows = iter(logits)
    for row, (own, token) in enumerate(zip(draws, tokens[:, 0].tolist(), strict=True)):
        if own.logprobs is None:
            found.append(SampledToken(token, 0.0, ()) if token >= 0 else None)
        elif _is_reported_on_host(own):
            own_logits = torch.from_numpy(next(host_rows))
            found.append(reference.report(own_logits, own, token) if token >= 0 else None)
        elif token < 0:
            found.append(None)
        else:
            end = min(own.logprobs, logits.shape[1]) + 1
            top = zip(tokens[row, 1:end].tolist(), scores[row, 1:end].tolist(), strict=True)
            found.append(SampledToken(token, float(scores[row, 0]), tuple(top), int(before[row]) + 1))
    return found
