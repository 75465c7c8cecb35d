"""A row of logits, and the settings that every sampler is tested with."""

import numpy as np
import pytest
import torch

from baton_kernels.reference import sampler as reference
from baton_kernels.step import SamplingRow

VOCABULARY = 1003
LOGITS = np.round(3 * np.random.default_rng(0).standard_normal(VOCABULARY, np.float32) * 2) / 2  # many ties
BEST = np.argsort(-LOGITS, kind="stable")[:3].tolist()

SETTINGS = {
    "plain": SamplingRow(temperature=1),
    "cold": SamplingRow(temperature=0.3),
    "top_k through a tie": SamplingRow(temperature=2, top_k=9),
    "top_p": SamplingRow(temperature=1.5, top_p=0.6),
    "top_p of 0": SamplingRow(temperature=1, top_p=0),
    "min_p": SamplingRow(temperature=1, min_p=0.1),
    "all filters": SamplingRow(temperature=3, min_p=0.05, top_k=40, top_p=0.8),
    "penalties": SamplingRow(
        temperature=1, repeated=BEST, repetition_penalty=1.5, biased=[7, 7], biases=[4.0, 5.0]
    ),
    "mask": SamplingRow(temperature=1, allowed=bytes([0b101] * 4 + [0] * 122)),
    "greedy": SamplingRow(biased=BEST[:1], biases=[-100.0]),
}

REPORTS = [
    {"logprobs": 0},
    {"logprobs": 2 * VOCABULARY},
    {"logprobs": 50, "processed": True},
    {"logprobs": 5, "processed": True, "normalized": False},
    {"logprobs": 5, "normalized": False},
]


def check_reports(sample, mode):
    sampling = [params._replace(**mode) for params in SETTINGS.values()]
    results = sample(LOGITS, sampling)
    assert [result.token for result in results] == [
        result.token for result in sample(LOGITS, list(SETTINGS.values()))
    ]
    assert (
        sample(LOGITS, [params._replace(forced=p.token) for params, p in zip(sampling, results, strict=True)])
        == results
    )
    for params, result in zip(sampling, results, strict=True):
        expected = reference.report(torch.tensor(LOGITS), params, result.token)
        assert (result.rank, list(dict(result.top))) == (expected.rank, list(dict(expected.top)))
        assert result.logprob == pytest.approx(expected.logprob, abs=1e-5)
        assert dict(result.top) == pytest.approx(dict(expected.top), abs=1e-5)
