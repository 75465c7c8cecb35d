"""What a `SamplingRow` means.

A token is drawn by a race (the Gumbel-max trick): each waits for an exponential time that follows from the
key and its id alone, divided by its probability, and the first wins. So two models that are given one key
mostly draw one token, and a filter that removes other tokens never changes the winner.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton_kernels.step import SampledToken, SamplingRow


def _ranked(logits: Tensor) -> Tensor:
    return logits.sort(descending=True, stable=True).indices  # ties go to the lowest id


def _adjusted(logits: Tensor, draw: SamplingRow) -> Tensor:
    logits = logits.clone()
    for token in draw.repeated:
        logits[token] *= 1 / draw.repetition_penalty if logits[token] > 0 else draw.repetition_penalty
    for token, bias in zip(draw.biased, draw.biases, strict=True):
        logits[token] += bias
    if draw.allowed:
        bits = torch.tensor(list(draw.allowed))[:, None] >> torch.arange(8) & 1
        logits[bits.flatten()[: len(logits)] == 0] = -torch.inf
    return logits


def distribution(logits: Tensor, draw: SamplingRow) -> Tensor:
    """The probability with which each token is drawn."""
    logits = _adjusted(logits, draw)
    order = _ranked(logits)[: 1 if draw.temperature == 0 else draw.top_k or None]
    weights = ((logits[order] - logits.max()).double() / (draw.temperature or 1)).exp()
    weights[weights < draw.min_p] = 0
    before = weights.cumsum(0) - weights
    weights[(before > 0) & (before >= draw.top_p * weights.sum())] = 0
    return torch.zeros(len(logits), dtype=torch.float64).scatter(0, order, weights / weights.sum())


def noise_keys(key: int) -> tuple[int, int]:
    """The halves of the key after SplitMix64's finalizer, so that near keys give unrelated noise."""
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
    high, low = divmod(key ^ key >> 31, 2**32)
    return low, high


def waits(key: int, vocabulary: int) -> Tensor:
    low, high = noise_keys(key)
    noise: NDArray[Any] = np.arange(vocabulary, dtype=np.uint32) + low
    noise = (noise ^ noise >> 16) * 0x7FEB352D ^ high
    noise = (noise ^ noise >> 15) * 0x846CA68B
    noise = (noise ^ noise >> 16) * 0x9E3779B1
    return -(1 - (torch.tensor((noise ^ noise >> 15).astype(np.float64)) + 0.5) / 2**32).log()


def pick(logits: Tensor, draw: SamplingRow) -> SampledToken | None:
    if not logits.isfinite().all():
        return None
    token = draw.forced
    if token is None:
        token = int((distribution(logits, draw) / waits(draw.key, len(logits))).argmax())
    return report(logits, draw, token)


def report(logits: Tensor, draw: SamplingRow, token: int) -> SampledToken:
    if draw.logprobs is None:
        return SampledToken(token, 0.0, ())
    scores = _adjusted(logits, draw) / (draw.temperature or 1) if draw.processed else logits
    if draw.processed and draw.temperature and (draw.min_p > 0 or draw.top_k > 0 or draw.top_p < 1):
        scores[distribution(logits, draw) == 0] = -torch.inf
    order = _ranked(scores)
    scores, top = scores.log_softmax(0) if draw.normalized else scores, order[: draw.logprobs]
    rank = int((order == token).nonzero()) + 1
    return SampledToken(
        token, float(scores[token]), tuple(zip(top.tolist(), scores[top].tolist(), strict=True)), rank
    )
