"""Samples tokens and computes log-probabilities on the GPU, by Gumbel-max and without a sort.

The vocabulary is cut into fixed-size slices. A program handles one slice of one row, and the slices' results
are merged in a fixed order. Skipping a kernel that no row of the step needs changes no result.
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
_REPORTED = 32  # log-probabilities per row: the sampled token's, and then the top ones
_WIDTH, _COUNTS = tl.constexpr(_REPORTED), tl.constexpr(PASSES * BINS)
# The columns of a row's settings: the int32 ones, of which the key takes two, and then the float32 ones.
_ALTERNATIVES, _MASK, _FORCED, _TOP_K, _REPEATED, _REPEATS, _KEY = map(tl.constexpr, range(7))
_SCALE, _MIN_P, _TOP_P, _PENALTY, _FIELDS = map(tl.constexpr, range(8, 13))


@dataclass(frozen=True)
class VocabSlices:
    size: int
    run: int  # tokens per slice
    slices: int
    lanes: int  # the slices, rounded up to a power of two


@triton.jit
def _float_at(place: tl.tensor) -> tl.tensor:
    return tl.load(place).to(tl.float32, bitcast=True)


@triton.jit
def _of_slices(results: tl.tensor, index: tl.tensor, other: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    return tl.load(
        results + index * V.slices + tl.arange(0, V.lanes), tl.arange(0, V.lanes) < V.slices, other
    )


@triton.jit(do_not_specialize=["copies"])
def _scan_logits(
    logits: tl.tensor, settings: tl.tensor, masks: tl.tensor, adjusted: tl.tensor, peaks: tl.tensor,
    totals: tl.tensor, top_ranks: tl.tensor, copies: tl.tensor, V: tl.constexpr,
) -> None:  # fmt: skip
    """Reduce a raw slice to its max, exp-sum (-1 if not finite) and top ranks, and write a masked copy."""
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cfg, at = settings + index * _FIELDS, index * V.slices + part
    token, logit, rank = read(logits + index * V.size, part, V)
    real, mask = token < V.size, tl.load(cfg + _MASK).to(tl.int64)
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
    for place in range(tl.load(cfg + _ALTERNATIVES)):
        best = tl.max(rank)
        tl.store(top_ranks + at * _WIDTH + place, best)
        rank = tl.where(rank == best, LOWEST, rank)


@triton.jit
def _penalize(
    logits: tl.tensor, adjusted: tl.tensor, settings: tl.tensor, repeated: tl.tensor, V: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64)
    cfg = settings + index * _FIELDS
    count, penalty = tl.load(cfg + _REPEATS), _float_at(cfg + _PENALTY)
    for start in range(tl.program_id(1) * 1024, count, tl.num_programs(1) * 1024):
        at = start + tl.arange(0, 1024)
        place = index * V.size + tl.load(repeated + tl.load(cfg + _REPEATED) + at, at < count, 0)
        logit, allowed = tl.load(logits + place), tl.load(adjusted + place) > float("-inf")
        changed = tl.minimum(tl.maximum(tl.where(logit > 0, logit / penalty, logit * penalty), -1e29), 1e29)
        tl.store(adjusted + place, changed, (at < count) & allowed)


@triton.jit
def _argmax(adjusted: tl.tensor, bests: tl.tensor, V: tl.constexpr) -> None:
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tl.store(bests + index * V.slices + part, tl.max(read(adjusted + index * V.size, part, V)[2]))


@triton.jit(do_not_specialize=["done"])
def _radix_pass(
    adjusted: tl.tensor, settings: tl.tensor, histograms: tl.tensor, done: tl.tensor, V: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64)
    top_k = tl.load(settings + index * _FIELDS + _TOP_K)
    count_digits(adjusted + index * V.size, tl.program_id(1), histograms + index * _COUNTS, done, top_k, V)


@triton.jit
def _peak(row: tl.tensor, bests: tl.tensor, index: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Load a row's largest logit. In a row of NaN, the best rank may be beyond the vocabulary."""
    return tl.load(row + tl.minimum(token_of(tl.max(_of_slices(bests, index, LOWEST, V))), V.size - 1))


@triton.jit
def _weights(
    row: tl.tensor, part: tl.tensor, cfg: tl.tensor, floor: tl.tensor, peak: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, ...]:
    token, logit, rank = read(row, part, V)
    weight = tl.exp2((logit - peak) * _float_at(cfg + _SCALE))
    return (
        token,
        rank,
        tl.where((rank > floor) & (weight >= _float_at(cfg + _MIN_P)), weight, 0.0).to(tl.float64),
    )


@triton.jit
def _winner(scores: tl.tensor, rank: tl.tensor) -> tuple[tl.tensor, ...]:
    best = tl.max(scores)
    return tl.max(tl.where(scores == best, rank, LOWEST)), best


@triton.jit
def _gumbel_max(token: tl.tensor, rank: tl.tensor, weight: tl.tensor, cfg: tl.tensor) -> Any:
    """Return the rank and score of the token that maximizes weight / Exp(1), as the reference does."""
    noise = token.to(tl.uint32) + tl.load(cfg + _KEY).to(tl.uint32, bitcast=True)
    noise = (noise ^ noise >> 16) * 0x7FEB352D ^ tl.load(cfg + _KEY + 1).to(tl.uint32, bitcast=True)
    noise = (noise ^ noise >> 15) * 0x846CA68B
    noise = (noise ^ noise >> 16) * 0x9E3779B1
    return _winner(weight / -tl.log(1 - ((noise ^ noise >> 15).to(tl.float64) + 0.5) * 2.0**-32), rank)


@triton.jit
def _sample_slices(
    adjusted: tl.tensor, settings: tl.tensor, bests: tl.tensor, histograms: tl.tensor, winners: tl.tensor,
    scores: tl.tensor, masses: tl.tensor, V: tl.constexpr,
) -> None:  # fmt: skip
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cfg, row, at = settings + index * _FIELDS, adjusted + index * V.size, index * V.slices + part
    if _float_at(cfg + _SCALE) > 0:
        peak = _peak(row, bests, index, V)
        floor = floor_of_best(histograms + index * _COUNTS, tl.load(cfg + _TOP_K))
        token, rank, weight = _weights(row, part, cfg, floor, peak, V)
        winner, score = _gumbel_max(token, rank, weight, cfg)
        tl.store(winners + at, winner)
        tl.store(scores + at, score)
        tl.store(masses + at, tl.sum(weight))


@triton.jit
def _mass_above(
    adjusted: tl.tensor, settings: tl.tensor, bests: tl.tensor, winners: tl.tensor, scores: tl.tensor,
    ahead: tl.tensor, V: tl.constexpr,
) -> None:  # fmt: skip
    """For top-p, sum the weights of a slice's tokens that rank above the sampled one."""
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cfg, row = settings + index * _FIELDS, adjusted + index * V.size
    if (_float_at(cfg + _SCALE) > 0) & (_float_at(cfg + _TOP_P) < 1):
        peak = _peak(row, bests, index, V)
        winner, _ = _winner(_of_slices(scores, index, 0.0, V), _of_slices(winners, index, LOWEST, V))
        tl.store(ahead + index * V.slices + part, tl.sum(_weights(row, part, cfg, winner, peak, V)[2]))


@triton.jit
def _finalize(
    logits: tl.tensor, adjusted: tl.tensor, settings: tl.tensor, peaks: tl.tensor, totals: tl.tensor,
    top_ranks: tl.tensor, bests: tl.tensor, winners: tl.tensor, scores: tl.tensor, masses: tl.tensor,
    ahead: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor, V: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    cfg, row, token = settings + index * _FIELDS, adjusted + index * V.size, tl.full((), -1, tl.int32)
    sums = _of_slices(totals, index, 0.0, V)
    if tl.min(sums) >= 0:
        rank, top_p = tl.max(_of_slices(bests, index, LOWEST, V)), _float_at(cfg + _TOP_P)
        peak = tl.load(row + token_of(rank))
        if (_float_at(cfg + _SCALE) > 0) & (peak > float("-inf")):
            rank, score = _winner(_of_slices(scores, index, 0.0, V), _of_slices(winners, index, LOWEST, V))
            # Top-p by rejection: a token is in the nucleus if those ranked above it weigh less than top_p.
            # Otherwise the nucleus lies among those, so sample again from them with the same noise.
            if top_p < 1:
                nucleus = tl.sum(_of_slices(masses, index, 0.0, V)) * top_p
                before = tl.sum(_of_slices(ahead, index, 0.0, V))
                while (before > 0) & (before >= nucleus):
                    floor, score, before = rank, tl.full((), 0, tl.float64), tl.full((), 0, tl.float64)
                    for part in range(V.slices):
                        ids, order, weight = _weights(row, part, cfg, floor, peak, V)
                        if tl.max(weight) > 0:
                            winner, best = _gumbel_max(ids, order, weight, cfg)
                            rank, score = tl.where(best > score, winner, rank), tl.maximum(score, best)
                    for part in range(V.slices):
                        before += tl.sum(_weights(row, part, cfg, rank, peak, V)[2])
        token = tl.where(tl.load(cfg + _FORCED) < 0, token_of(rank), tl.load(cfg + _FORCED))
        if tl.load(cfg + _ALTERNATIVES) >= 0:
            tops, raw = _of_slices(peaks, index, float("-inf"), V).to(tl.float64), logits + index * V.size
            log_total = tl.max(tops) + tl.log(tl.sum(sums * tl.exp(tops - tl.max(tops))))
            tl.store(logprobs + index * _WIDTH, tl.load(raw + token) - log_total)
            lane, place = tl.arange(0, V.lanes)[:, None], tl.arange(0, _WIDTH)[None, :]
            listed = (lane < V.slices) & (place < tl.load(cfg + _ALTERNATIVES))
            candidates = tl.load(top_ranks + (index * V.slices + lane) * _WIDTH + place, listed, LOWEST)
            ceiling = tl.full((), HIGHEST, tl.int64)
            for at in range(1, tl.load(cfg + _ALTERNATIVES) + 1):
                ceiling = tl.max(tl.where(candidates < ceiling, candidates, LOWEST))
                tl.store(tokens + index * _WIDTH + at, token_of(ceiling))
                tl.store(logprobs + index * _WIDTH + at, tl.load(raw + token_of(ceiling)) - log_total)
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


def _concat(code: str, lists: Sequence[Sequence[Any]]) -> NDArray[Any]:
    """Concatenate the rows' lists. The engine passes arrays, which need no conversion."""
    parts = [values if isinstance(values, array) else array(code, values) for values in lists if values]
    return np.frombuffer(bytearray().join(parts), code)


def _mix_keys(keys: NDArray[np.uint64]) -> NDArray[np.int32]:
    """Apply SplitMix64's finalizer to the noise keys, as the reference does."""
    keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (keys ^ keys >> np.uint64(31)).view(np.int32).reshape(-1, 2)


def _settings(fields: Any, keys: NDArray[np.uint64], vocabulary: int) -> NDArray[np.int32]:
    """Build the table of settings. `fields` is a transposed `SamplingRow`, with every row in each field."""
    settings = np.empty((len(fields.key), _FIELDS.value), np.int32)
    words, numbers = settings.T, settings.view(np.float32).T
    masked, repeats = np.array(list(map(bool, fields.allowed))), np.array(list(map(len, fields.repeated)))
    temperature, top_k = np.array(fields.temperature, np.float64), np.array(fields.top_k)
    is_random = (temperature > 0) & np.array([forced is None for forced in fields.forced])
    words[_ALTERNATIVES] = np.minimum(
        [-1 if n is None else n for n in fields.logprobs], min(vocabulary, _REPORTED - 1)
    )
    words[_MASK] = np.where(masked, masked.cumsum() - 1, -1)
    words[_FORCED] = [-1 if forced is None else forced for forced in fields.forced]
    words[_TOP_K] = np.where(is_random & (top_k < vocabulary), top_k, 0)
    words[_REPEATED], words[_REPEATS] = repeats.cumsum() - repeats, repeats
    words[_KEY.value : _KEY.value + 2] = _mix_keys(keys).T
    numbers[_SCALE] = is_random * LOG2E / np.maximum(temperature, 1e-30)
    numbers[_MIN_P], numbers[_TOP_P] = fields.min_p, fields.top_p
    numbers[_PENALTY] = fields.repetition_penalty
    return settings


def draw(device: Device, logits: Tensor, draws: Sequence[SamplingRow], indices: Ints) -> list[Tensor]:
    """Launch the sampler's kernels without waiting. `read_results` decodes the tensors that this returns."""
    rows, size = len(draws), logits.shape[1]
    run = min(_RUN, max(BINS, triton.next_power_of_2(size)))
    slices = triton.cdiv(size, run)
    vocabulary, grid = VocabSlices(size, run, slices, triton.next_power_of_2(slices)), (rows, slices)
    fields: Any = SamplingRow(*zip(*draws, strict=True))  # type: ignore[arg-type]
    host = _settings(fields, noise_keys(draws, indices), size)
    settings, is_random = device.send(host), host.view(np.float32)[:, _SCALE.value] > 0
    masks = bytearray().join(mask[: -(-size // 8)] for mask in fields.allowed if mask) or bytearray(1)
    repeats, biases = any(fields.repeated), any(fields.biased)
    adjusted = logits.new_empty((rows, size)) if repeats or biases or any(fields.allowed) else logits

    peaks, totals = logits.new_empty(grid), logits.new_empty(grid)
    bests, winners = (logits.new_empty(grid, dtype=torch.int64) for _ in range(2))
    scores, masses, ahead = (logits.new_empty(grid, dtype=torch.float64) for _ in range(3))
    top_ranks, histograms = bests.new_empty((*grid, _REPORTED)), settings.new_zeros((rows, PASSES, BINS))
    tokens, logprobs = settings.new_empty((rows, _REPORTED)), logits.new_empty((rows, _REPORTED))
    before, bitmap = settings.new_zeros(rows), device.send(np.frombuffer(masks, np.uint8))
    copies = int(adjusted is not logits)
    device.launch(
        _scan_logits, grid, logits, settings, bitmap, adjusted, peaks, totals, top_ranks, copies, V=vocabulary
    )
    if repeats:
        repeated = device.send(_concat("i", fields.repeated))
        device.launch(_penalize, (rows, min(slices, 4)), logits, adjusted, settings, repeated, V=vocabulary)
    if biases:
        owners = np.repeat(np.arange(rows) * size, list(map(len, fields.biased)))
        places = device.send(owners + _concat("i", fields.biased))
        # One token's biases are added in the order in which they were given.
        adjusted.view(-1).index_put_((places,), device.send(_concat("f", fields.biases)), accumulate=True)
    device.launch(_argmax, grid, adjusted, bests, V=vocabulary)
    for done in range(PASSES if host[:, _TOP_K.value].any() else 0):
        device.launch(_radix_pass, grid, adjusted, settings, histograms, done, V=vocabulary)
    if is_random.any():
        device.launch(
            _sample_slices, grid, adjusted, settings, bests, histograms, winners, scores, masses, V=vocabulary
        )
        if min(fields.top_p) < 1:
            device.launch(_mass_above, grid, adjusted, settings, bests, winners, scores, ahead, V=vocabulary)
    device.launch(
        _finalize, (rows,), logits, adjusted, settings, peaks, totals, top_ranks, bests, winners, scores,
        masses, ahead, tokens, logprobs, V=vocabulary, warps=8,
    )  # fmt: skip
    if host[:, _ALTERNATIVES.value].max() >= 0:
        device.launch(_count_before, grid, logits, settings, tokens, before, V=vocabulary)
    on_host = [row for row, params in enumerate(draws) if _is_reported_on_host(params)]
    return [tokens, logprobs, before, logits[device.send(np.array(on_host))] if on_host else logits[:0]]


def _is_reported_on_host(draw: SamplingRow) -> bool:
    """Whether a row wants a rare kind of log-probabilities, which the reference computes on the host."""
    return draw.logprobs is not None and (draw.logprobs >= _REPORTED or draw.processed or not draw.normalized)


def read_results(
    draws: Sequence[SamplingRow],
    tokens: NDArray[Any],
    logprobs: NDArray[Any],
    before: NDArray[Any],
    logits: NDArray[Any],
) -> list[SampledToken | None]:
    """Decode the results of `draw`. `logits` has only the rows that are reported on the host."""
    found: list[SampledToken | None] = []
    host_rows = iter(logits)
    for row, (params, token) in enumerate(zip(draws, tokens[:, 0].tolist(), strict=True)):
        row_logits = next(host_rows) if _is_reported_on_host(params) else None
        if token < 0:  # the row's logits were not finite
            found.append(None)
        elif params.logprobs is None:
            found.append(SampledToken(token, 0.0, ()))
        elif row_logits is not None:
            found.append(reference.report(torch.from_numpy(row_logits), params, token))
        else:
            end = min(params.logprobs, logits.shape[1]) + 1
            top = zip(tokens[row, 1:end].tolist(), logprobs[row, 1:end].tolist(), strict=True)
            found.append(SampledToken(token, float(logprobs[row, 0]), tuple(top), int(before[row]) + 1))
    return found
