"""What a `Draw` means."""

import torch
from torch import Tensor

from baton_kernels.step import Draw, Pick


def _ranked(logits: Tensor) -> Tensor:
    return logits.sort(descending=True, stable=True).indices  # ties go to the lowest id


def _adjusted(logits: Tensor, draw: Draw) -> Tensor:
    logits = logits.clone()
    for token in draw.repeated:
        logits[token] *= 1 / draw.repetition_penalty if logits[token] > 0 else draw.repetition_penalty
    for token, bias in zip(draw.biased, draw.biases, strict=True):
        logits[token] += bias
    if draw.allowed:
        bits = torch.tensor(list(draw.allowed))[:, None] >> torch.arange(8) & 1
        logits[bits.flatten()[: len(logits)] == 0] = -torch.inf
    return logits


def distribution(logits: Tensor, draw: Draw) -> Tensor:
    """The probability with which each token is drawn."""
    logits = _adjusted(logits, draw)
    order = _ranked(logits)[: 1 if draw.temperature == 0 else draw.top_k or None]
    weights = ((logits[order] - logits.max()).double() / (draw.temperature or 1)).exp()
    weights[weights < draw.min_p] = 0
    before = weights.cumsum(0) - weights
    weights[(before > 0) & (before >= draw.top_p * weights.sum())] = 0
    return torch.zeros(len(logits), dtype=torch.float64).scatter(0, order, weights / weights.sum())


def pick(logits: Tensor, draw: Draw) -> Pick | None:
    if not logits.isfinite().all():
        return None
    token = draw.forced
    if token is None:
        token = int(
            distribution(logits, draw).multinomial(1, generator=torch.Generator().manual_seed(draw.key))
        )
    return report(logits, draw, token)


def report(logits: Tensor, draw: Draw, token: int) -> Pick:
    if draw.logprobs is None:
        return Pick(token, 0.0, ())
    scores = _adjusted(logits, draw) / (draw.temperature or 1) if draw.processed else logits
    if draw.processed and draw.temperature and (draw.min_p > 0 or draw.top_k > 0 or draw.top_p < 1):
        scores[distribution(logits, draw) == 0] = -torch.inf
    order = _ranked(scores)
    scores, top = scores.log_softmax(0) if draw.normalized else scores, order[: draw.logprobs]
    rank = int((order == token).nonzero()) + 1
    return Pick(
        token, float(scores[token]), tuple(zip(top.tolist(), scores[top].tolist(), strict=True)), rank
    )
