"""What a `Draw` means."""

import torch
from torch import Tensor

from baton_kernels.step import Draw, Pick


def _ranked(logits: Tensor) -> Tensor:
    return logits.sort(descending=True, stable=True).indices  # ties go to the lowest id


def distribution(logits: Tensor, draw: Draw) -> Tensor:
    """The probability with which each token is drawn."""
    logits = logits.clone()
    for token in draw.repeated:
        logits[token] *= 1 / draw.repetition_penalty if logits[token] > 0 else draw.repetition_penalty
    for token, bias in zip(draw.biased, draw.biases, strict=True):
        logits[token] += bias
    if draw.allowed:
        bits = torch.tensor(list(draw.allowed))[:, None] >> torch.arange(8) & 1
        logits[bits.flatten()[: len(logits)] == 0] = -torch.inf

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
    logprobs = logits.log_softmax(0)
    top = _ranked(logits)[: draw.logprobs].tolist() if draw.logprobs else []
    return Pick(token, float(logprobs[token]), tuple((id, float(logprobs[id])) for id in top))
