"""Turns rows of logits into tokens and log-probabilities.

A program has one row, and reads it in runs of one size. A token's rank is one int64 that orders by logit and
then by lowest id. Top-k and top-p keep the ranks above a floor.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.reference import sampler as reference
from baton_kernels.step import Draw, Pick
from baton_kernels.triton.device import Device

_RUN = 4096
_LOG2E = 1.4426950408889634
_LOWEST, _HIGHEST = tl.constexpr(-(2**63) + 1), tl.constexpr(2**63 - 1)
_IDS = tl.constexpr(2**20 - 1)  # a rank's lowest bits are the id's, inverted


@triton.jit
def _read(
    row: tl.tensor, start: tl.tensor, VOCABULARY: tl.constexpr, RUN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A run's tokens, logits and ranks."""
    token = start + tl.arange(0, RUN)
    logit = tl.load(row + token, token < VOCABULARY, float("-inf"))
    bits = tl.where(logit == 0, 0, logit.to(tl.int32, bitcast=True))  # -0 ties with 0
    order = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)
    return token, logit, order * (_IDS + 1) + (~token & _IDS)


@triton.jit
def _best_below(row: tl.tensor, ceiling: tl.tensor, VOCABULARY: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    best = tl.full((RUN,), _LOWEST, tl.int64)
    for start in range(0, VOCABULARY, RUN):
        _, _, rank = _read(row, start, VOCABULARY, RUN)
        best = tl.maximum(best, tl.where(rank < ceiling, rank, best))
    return tl.max(best)


@triton.jit
def _token(rank: tl.tensor) -> tl.tensor:
    return (~rank & _IDS).to(tl.int32)


@triton.jit
def _score(
    logits: tl.tensor, wanted: tl.tensor, masks: tl.tensor, adjusted: tl.tensor, tokens: tl.tensor,
    scores: tl.tensor, VOCABULARY: tl.constexpr, RUN: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Of the logits as the model gave them: the log of their total, the alternatives, and a masked copy."""
    index = tl.program_id(0).to(tl.int64)
    row, mask = logits + index * VOCABULARY, tl.load(wanted + 4 * index + 1).to(tl.int64)
    peaks, faults = tl.full((RUN,), float("-inf"), tl.float32), tl.zeros((RUN,), tl.int32)
    for start in range(0, VOCABULARY, RUN):
        token, logit, _ = _read(row, start, VOCABULARY, RUN)
        real = token < VOCABULARY
        peaks, faults = (
            tl.maximum(peaks, logit),
            faults | (real & ~(tl.abs(logit) < float("inf"))).to(tl.int32),
        )
        byte = tl.load(masks + mask * ((VOCABULARY + 7) // 8) + token // 8, real & (mask >= 0), 255).to(
            tl.int32
        )
        tl.store(
            adjusted + index * VOCABULARY + token,
            tl.where((byte >> token % 8) & 1 == 1, logit, float("-inf")),
            real,
        )
    finite, alternatives = tl.max(faults) == 0, tl.load(wanted + 4 * index)
    tl.store(tokens + index * WIDTH, tl.where(finite, 0, -1))
    if finite & (alternatives >= 0):
        peak, sums = tl.max(peaks), tl.zeros((RUN,), tl.float32)
        for start in range(0, VOCABULARY, RUN):
            sums += tl.exp(_read(row, start, VOCABULARY, RUN)[1] - peak)
        log_total = peak.to(tl.float64) + tl.log(tl.sum(sums.to(tl.float64)))
        tl.store(scores + index * WIDTH, log_total)
        ceiling = tl.full((), _HIGHEST, tl.int64)
        for place in range(1, alternatives + 1):
            ceiling = _best_below(row, ceiling, VOCABULARY, RUN)
            tl.store(tokens + index * WIDTH + place, _token(ceiling))
            tl.store(
                scores + index * WIDTH + place, tl.load(row + _token(ceiling)).to(tl.float64) - log_total
            )


@triton.jit(do_not_specialize=["count"])
def _adjust(
    adjusted: tl.tensor, places: tl.tensor, changes: tl.tensor, count: tl.tensor, RUN: tl.constexpr
) -> None:
    at = tl.program_id(0) * RUN + tl.arange(0, RUN)
    place = adjusted + tl.load(places + at, at < count, 0)
    logit, penalty = tl.load(place, at < count, 0.0), tl.load(changes + 2 * at, at < count, 1.0)
    changed = tl.minimum(tl.maximum(tl.where(logit > 0, logit / penalty, logit * penalty), -1e29), 1e29)
    tl.store(
        place,
        changed + tl.load(changes + 2 * at + 1, at < count, 0.0),
        (at < count) & (logit > float("-inf")),
    )


@triton.jit
def _weights(
    row: tl.tensor, start: tl.tensor, floor: tl.tensor, peak: tl.tensor, scale: tl.tensor, min_p: tl.tensor,
    VOCABULARY: tl.constexpr, RUN: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    _, logit, rank = _read(row, start, VOCABULARY, RUN)
    weight = tl.exp2((logit - peak) * scale)
    return rank, tl.where((rank > floor) & (weight >= min_p), weight, 0.0).to(tl.float64)


@triton.jit
def _mass(
    row: tl.tensor, floor: tl.tensor, peak: tl.tensor, scale: tl.tensor, min_p: tl.tensor,
    VOCABULARY: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((), tl.float64)
    for start in range(0, VOCABULARY, RUN):
        total += tl.sum(_weights(row, start, floor, peak, scale, min_p, VOCABULARY, RUN)[1])
    return total


@triton.jit
def _race(
    row: tl.tensor, key: tl.tensor, floor: tl.tensor, peak: tl.tensor, scale: tl.tensor, min_p: tl.tensor,
    VOCABULARY: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The rank of the winner, as reference/sampler.py defines it."""
    winner, speed = tl.zeros((), tl.int64), tl.zeros((), tl.float64)
    for start in range(0, VOCABULARY, RUN):
        rank, weight = _weights(row, start, floor, peak, scale, min_p, VOCABULARY, RUN)
        noise = (start + tl.arange(0, RUN)).to(tl.uint32) + tl.load(key).to(tl.uint32)
        noise = (noise ^ noise >> 16) * 0x7FEB352D ^ tl.load(key + 1).to(tl.uint32)
        noise = (noise ^ noise >> 15) * 0x846CA68B
        noise = (noise ^ noise >> 16) * 0x9E3779B1
        speeds = weight / -tl.log(1 - ((noise ^ noise >> 15).to(tl.float64) + 0.5) * 2.0**-32)
        best = tl.max(speeds)
        winner = tl.where(best > speed, tl.max(tl.where(speeds == best, rank, _LOWEST)), winner)
        speed = tl.maximum(speed, best)
    return winner


@triton.jit
def _floor_of_best(
    row: tl.tensor, count: tl.tensor, best: tl.tensor, VOCABULARY: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """A floor with exactly `count` ranks above it, by bisection."""
    low, high, above = tl.full((), -(2**51), tl.int64), best, tl.zeros((), tl.int32)
    floor = low
    while above != count:
        floor, counts = low + (high - low) // 2, tl.zeros((RUN,), tl.int32)
        for start in range(0, VOCABULARY, RUN):
            counts += (_read(row, start, VOCABULARY, RUN)[2] > floor).to(tl.int32)
        above = tl.sum(counts)
        low, high = tl.where(above > count, floor, low), tl.where(above < count, floor, high)
    return floor


@triton.jit
def _draw(
    logits: tl.tensor, adjusted: tl.tensor, wanted: tl.tensor, filters: tl.tensor, keys: tl.tensor,
    tokens: tl.tensor, scores: tl.tensor, VOCABULARY: tl.constexpr, RUN: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    if tl.load(tokens + index * WIDTH) >= 0:
        row, token, top_k = (
            adjusted + index * VOCABULARY,
            tl.load(wanted + 4 * index + 2),
            tl.load(wanted + 4 * index + 3),
        )
        scale, min_p, top_p = (
            tl.load(filters + 3 * index),
            tl.load(filters + 3 * index + 1),
            tl.load(filters + 3 * index + 2),
        )
        if token < 0:
            rank = _best_below(row, tl.full((), _HIGHEST, tl.int64), VOCABULARY, RUN)
            peak = tl.load(row + _token(rank))
            if (scale > 0) & (peak > float("-inf")):
                floor = tl.full((), _LOWEST, tl.int64)
                if top_k > 0:
                    floor = _floor_of_best(row, top_k, rank, VOCABULARY, RUN)
                total = _mass(row, floor, peak, scale, min_p, VOCABULARY, RUN)
                # Top-p needs no sort. A token is in the nucleus when those before it weigh less than top_p.
                # When the winner is not, the nucleus lies among them, and they race again.
                nucleus = total * top_p
                while (total > 0) & (total >= nucleus):
                    rank = _race(row, keys + 2 * index, floor, peak, scale, min_p, VOCABULARY, RUN)
                    floor, total = rank, tl.zeros((), tl.float64)
                    if top_p < 1:
                        total = _mass(row, floor, peak, scale, min_p, VOCABULARY, RUN)
            token = _token(rank)
        tl.store(tokens + index * WIDTH, token)
        own = tl.load(logits + index * VOCABULARY + token).to(tl.float64) - tl.load(scores + index * WIDTH)
        tl.store(scores + index * WIDTH, own)


def _changes(draws: Sequence[Draw], vocabulary: int) -> dict[int, list[float]]:
    """A penalty and a bias for each place, so that no two lanes change one logit."""
    changes: defaultdict[int, list[float]] = defaultdict(lambda: [1.0, 0.0])
    for index, draw in enumerate(draws):
        for token in draw.repeated:
            changes[index * vocabulary + token][0] = draw.repetition_penalty
        for token, bias in zip(draw.biased, draw.biases, strict=True):
            changes[index * vocabulary + token][1] += bias
    return changes


def sample(device: Device, logits: Tensor, draws: Sequence[Draw]) -> list[Pick | None]:
    rows, vocabulary, width = len(draws), logits.shape[1], 32  # the token, and then its alternatives
    mask_bytes = -(-vocabulary // 8)
    masks, wanted, filters = [bytes(mask_bytes)], [], []
    for draw in draws:
        masks += [draw.allowed[:mask_bytes]] if draw.allowed else []
        wanted.append((
            -1 if draw.logprobs is None else min(draw.logprobs, vocabulary, width - 1),
            len(masks) - 1 if draw.allowed else -1,
            -1 if draw.forced is None else draw.forced,
            draw.top_k if draw.top_k < vocabulary else 0,
        ))  # fmt: skip
        filters.append(
            (min(_LOG2E / draw.temperature, 1e30) if draw.temperature else 0, draw.min_p, draw.top_p)
        )

    def sent(values: object, dtype: str) -> Tensor:
        return torch.from_numpy(np.array(values, dtype)).to(device.place, non_blocking=True)

    sizes = {"VOCABULARY": vocabulary, "RUN": min(_RUN, triton.next_power_of_2(vocabulary)), "WIDTH": width}
    settings, adjusted = sent(wanted, "int32"), logits.new_empty((rows, vocabulary))
    tokens, scores = settings.new_zeros((rows, width)), logits.new_zeros((rows, width), dtype=torch.float64)
    bitmap = sent(np.frombuffer(b"".join(masks), np.uint8), "uint8")
    device.launch(_score, (rows,), logits, settings, bitmap, adjusted, tokens, scores, **sizes)
    if changes := _changes(draws, vocabulary):
        listed = sent(list(changes), "int64"), sent(list(changes.values()), "float32")
        device.launch(_adjust, (triton.cdiv(len(changes), _RUN),), adjusted, *listed, len(changes), RUN=_RUN)
    keys = sent([reference.noise_keys(draw.key) for draw in draws], "int64")
    device.launch(
        _draw, (rows,), logits, adjusted, settings, sent(filters, "float32"), keys, tokens, scores, **sizes
    )

    chosen = tokens[:, :1].clamp(min=0).long()
    own, earlier = logits[:rows].gather(1, chosen), torch.arange(vocabulary, device=chosen.device) < chosen
    ranks = 1 + torch.where(earlier, logits[:rows] >= own, logits[:rows] > own).sum(1)

    picks: list[Pick | None] = []
    results = zip(draws, tokens.tolist(), scores.float().tolist(), ranks.tolist(), strict=True)
    for row, (draw, ids, logprobs, rank) in enumerate(results):
        if ids[0] < 0:
            picks.append(None)
        elif draw.logprobs is None:
            picks.append(Pick(ids[0], 0.0, ()))
        elif draw.logprobs >= width or draw.processed or not draw.normalized:
            picks.append(reference.report(logits[row].cpu(), draw, ids[0]))  # rare, and row by row
        else:
            top = zip(ids[1 : min(draw.logprobs, vocabulary) + 1], logprobs[1:], strict=False)
            picks.append(Pick(ids[0], logprobs[0], tuple(top), rank))
    return picks
