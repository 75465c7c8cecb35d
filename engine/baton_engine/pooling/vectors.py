"""The arithmetic that finishes a pooling model's results, with the same bits on every host and in any batch.

A product of two float32 values is exact in float64, and sums run in ascending order. No libm or BLAS is used.
"""

import decimal

import numpy as np
from numpy.typing import NDArray

from baton_kernels.weights import Floats

_SMALLEST_LENGTH = 1e-12  # as in torch's `normalize`, so that a zero vector stays zero


def _sums_of_products(left: Floats, right: Floats) -> NDArray[np.float64]:
    # `sum` may add in any order, but a running sum has only one.
    return (left.astype(np.float64) * right).cumsum(-1)[..., -1]


def _lengths(vectors: Floats) -> NDArray[np.float64]:
    return np.maximum(np.sqrt(_sums_of_products(vectors, vectors)), _SMALLEST_LENGTH)


def normalize(vectors: Floats) -> Floats:
    """Scale each vector along the last axis to a length of 1."""
    return (vectors / _lengths(vectors)[..., None]).astype(np.float32)


def dot(left: Floats, right: Floats) -> float:
    return float(_sums_of_products(left, right).astype(np.float32))


def cosine(left: Floats, right: Floats) -> float:
    return float(np.float32(_sums_of_products(left, right) / (_lengths(left) * _lengths(right))))


def sigmoid(logit: float) -> float:
    context = decimal.Context(24, traps=[])
    return float(np.float32(1 / (1 + float(context.exp(decimal.Decimal(-logit))))))
