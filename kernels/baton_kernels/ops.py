"""The ops that a model is written against.

A value is one float32 row for each token of the step. What differs between steps (tokens, positions, blocks,
rope regimes) never passes through the model, so a back end may record the ops once and replay them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Floats = NDArray[np.float32]

GROUP = 64  # inputs of an int8 matrix that are spread together, and share a scale for each output


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor that is read only when a back end asks. A matrix is [outputs, inputs]."""

    name: str
    shape: tuple[int, ...]
    rows: Callable[[int, int], Floats]  # [start, stop) along the first axis

    def __len__(self) -> int:
        return self.shape[0]

    def read(self) -> Floats:
        return self.rows(0, len(self))

    def part(self, start: int, stop: int) -> "Weight":
        shape = (stop - start, *self.shape[1:])
        return Weight(f"{self.name}[{start}:{stop}]", shape, lambda a, b: self.rows(start + a, start + b))


def stack(*parts: Weight) -> Weight:
    """Join along the first axis, so that one product serves several projections."""

    def rows(start: int, stop: int) -> Floats:
        pieces = []
        for part in parts:
            if start < len(part) and stop > 0:
                pieces.append(part.rows(max(start, 0), min(stop, len(part))))
            start, stop = start - len(part), stop - len(part)
        return np.concatenate(pieces)

    return Weight("+".join(part.name for part in parts), (sum(map(len, parts)), *parts[0].shape[1:]), rows)


@dataclass(frozen=True)
class Norm:
    """RMS norm, over each run of `len(weight)` values."""

    weight: Weight
    eps: float


@dataclass(frozen=True)
class FeedForward:
    gate: Weight
    up: Weight
    down: Weight


@dataclass(frozen=True)
class Mixture:
    """Experts chosen by sigmoid score plus bias, and weighted by their scores alone, which sum to 1."""

    router: Weight
    selection_bias: Weight
    experts: tuple[FeedForward, ...]
    chosen: int


@dataclass(frozen=True)
class Attention:
    layer: int
    window: int | None = None  # keys that a query sees, its own included
    query_norm: Norm | None = None
    key_norm: Norm | None = None


class Ops(Protocol[T]):
    def embed(self, table: Weight) -> T: ...

    def linear(
        self,
        x: T,
        weight: Weight,
        *,
        norm: Norm | None = None,
        bias: Weight | None = None,
        residual: T | None = None,
    ) -> T:
        """residual + norm(x) @ weight.T + bias"""

    def gated_linear(self, x: T, gate: Weight, up: Weight, *, norm: Norm) -> T:
        """silu(norm(x) @ gate.T) * (norm(x) @ up.T)"""

    def experts(self, x: T, mixture: Mixture, *, norm: Norm) -> T:
        """x + mixture(norm(x))"""

    def attention(self, qkv: T, attention: Attention) -> T:
        """Norm and rotate q and k, write k and v to the cache, and attend to what the cache then holds."""

    def logits(self, x: T, weight: Weight, *, norm: Norm | None = None) -> T:
        """Like `linear`, for the step's output rows only. A model ends with it."""


class Model(Protocol):
    def __call__(self, ops: Ops[T]) -> T: ...
