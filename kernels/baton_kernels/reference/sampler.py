"""The definition of sampling, which every back end's sampler is tested against.

It is Gumbel-max sampling in its exponential form: the token with the largest probability / noise wins, where
the noise is a hash of the row's key and the token's id. So a draft model and its target mostly sample the
same token from one key, and a filter that removes other tokens never changes the winner.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton_kernels.step import SampledToken, SamplingRow


def _ranked(logits: Tensor) -> Tensor:
    return logits.sort(descending=True, stable=True).indices  # ties go to the lowest id


def _penalized(logits: Tensor, row: SamplingRow) -> Tensor:
    logits = logits.clone()
    for token in row.repeated:
        logits[token] *= 1 / row.repetition_penalty if logits[token] > 0 else row.repetition_penalty
    for token, bias in zip(row.biased, row.biases, strict=True):
        logits[token] += bias
    if row.allowed:
        bits = torch.tensor(list(row.allowed))[:, None] >> torch.arange(8) & 1
        logits[bits.flatten()[: len(logits)] == 0] = -torch.inf
    return logits


def distribution(logits: Tensor, row: SamplingRow) -> Tensor:
    """Return each token's probability after penalties, temperature and filters."""
    logits = _penalized(logits, row)
    order = _ranked(logits)[: 1 if row.temperature == 0 else row.top_k or None]
    weights = ((logits[order] - logits.max()).double() / (row.temperature or 1)).exp()
    weights[weights < row.min_p] = 0
    before = weights.cumsum(0) - weights
    weights[(before > 0) & (before >= row.top_p * weights.sum())] = 0
    return torch.zeros(len(logits), dtype=torch.float64).scatter(0, order, weights / weights.sum())


def noise_keys(key: int) -> tuple[int, int]:
    """Mix a key with SplitMix64's finalizer, so that near keys give unrelated noise. Return both halves."""
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
    high, low = divmod(key ^ key >> 31, 2**32)
    return low, high


def _exponential_noise(key: int, vocabulary: int) -> Tensor:
    low, high = noise_keys(key)
    noise: NDArray[Any] = np.arange(vocabulary, dtype=np.uint32) + low
    noise = (noise ^ noise >> 16) * 0x7FEB352D ^ high
    noise = (noise ^ noise >> 15) * 0x846CA68B
    noise = (noise ^ noise >> 16) * 0x9E3779B1
    return -(1 - (torch.tensor((noise ^ noise >> 15).astype(np.float64)) + 0.5) / 2**32).log()


def sample(logits: Tensor, row: SamplingRow) -> SampledToken | None:
    if not logits.isfinite().all():
        return None
    token = row.forced
    if token is None:
        token = int((distribution(logits, row) / _exponential_noise(row.key, len(logits))).argmax())
    return report(logits, row, token)


def report(logits: Tensor, row: SamplingRow, token: int) -> SampledToken:
    if row.logprobs is None:
        return SampledToken(token, 0.0, ())
    scores = _penalized(logits, row) / (row.temperature or 1) if row.processed else logits
    if row.processed and row.temperature and (row.min_p > 0 or row.top_k > 0 or row.top_p < 1):
        scores[distribution(logits, row) == 0] = -torch.inf
    order = _ranked(scores)
    scores, top = scores.log_softmax(0) if row.normalized else scores, order[: row.logprobs]
    rank = int((order == token).nonzero()) + 1
    return SampledToken(
        token, float(scores[token]), tuple(zip(top.tolist(), scores[top].tolist(), strict=True)), rank
    )
