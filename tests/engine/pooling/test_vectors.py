"""The host's arithmetic equals that of plain Python floats, which is the same everywhere."""

import math

import numpy as np
import pytest

from baton_engine.pooling import vectors
from benchmarks.testbed.checkpoints import noise


def sum_of_products(left, right):
    total = 0.0
    for one, other in zip(left.tolist(), right.tolist(), strict=True):
        total += one * other
    return total


def test_sums_run_in_ascending_order_in_any_batch():
    rows = noise("rows", (5, 777)) * noise("sizes", (777,)) ** 9
    lengths = [math.sqrt(sum_of_products(row, row)) for row in rows]
    expected = [[value / length for value in row.tolist()] for row, length in zip(rows, lengths, strict=True)]
    assert np.array_equal(vectors.normalize(rows), np.float32(expected))
    assert np.array_equal(vectors.normalize(rows[3]), np.float32(expected[3]))
    assert vectors.cosine(*rows[:2]) == np.float32(sum_of_products(*rows[:2]) / (lengths[0] * lengths[1]))
    # In any other order, a 1 would be added to 2 ** 60 and lost, or the other one would be kept.
    assert vectors.dot(np.float32([1, 2**60, -(2**60), 1] + [0] * 60), np.ones(64, np.float32)) == 1


def test_extremes_stay_finite():
    zeros = np.zeros(4, np.float32)
    assert not vectors.normalize(zeros).any()
    assert vectors.cosine(zeros, zeros) == 0
    assert [vectors.sigmoid(logit) for logit in (-3e38, 0.0, 3e38)] == [0, 0.5, 1]
    assert vectors.sigmoid(-2.5) == pytest.approx(1 / (1 + math.exp(2.5)), rel=1e-7)
