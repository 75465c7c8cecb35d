"""Lazy weights. A `Weight` is a view of stored tensors, and the encoding that a back end should give it.

Nothing is read until a back end asks, and then a few rows at a time. A matrix is [outputs, inputs]. Class
names and the order of fields enter the fingerprint (see `Graph.digest`).
"""

import decimal
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from baton_kernels.groups import Grouping, Groups

Floats = NDArray[np.float32]
Dtype = Literal["float32", "bfloat16", "float16", "int8"]
Encoding = Dtype | Grouping

INT8_GROUP = 64  # inputs of an int8 matrix that share a Hadamard transform and a scale
_BITS = MappingProxyType({"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8 + 32 / INT8_GROUP})
_STORED_AS = MappingProxyType(
    {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E4M3": "u1", "U8": "u1", "I8": "i1", "I32": "<i4"}
)


def bits(encoding: Encoding) -> float:
    """Return the bits per weight, including scales."""
    return encoding.bits if isinstance(encoding, Grouping) else _BITS[encoding]


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


@dataclass(frozen=True, eq=False)
class Source:
    """Where a tensor's bytes come from."""

    fetch: Callable[[int, int], bytes]  # takes an offset and a size
    digest: Callable[[], str]  # hashes the whole tensor


@dataclass(frozen=True)
class Stored:
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    source: Source

    def raw(self, rows: range, *rest: range) -> NDArray[Any]:
        stored = np.dtype(_STORED_AS[self.dtype])
        row_bytes = math.prod(self.shape[1:]) * stored.itemsize
        data = self.source.fetch(rows[0] * row_bytes, (rows[-1] + 1 - rows[0]) * row_bytes)
        return np.frombuffer(data, stored).reshape(-1, *self.shape[1:])[:: rows.step, *map(_as_slice, rest)]

    def read(self, rows: range, *rest: range) -> Floats:
        """Return the float32 values at these indices of the leading axes. Every view has this method."""
        raw = self.raw(rows, *rest)
        if self.dtype == "BF16":
            words: NDArray[np.uint32] = np.left_shift(raw, 16, dtype=np.uint32)
            return words.view(np.float32)
        if self.dtype == "F8_E4M3":  # moved to the top of a float16, a code is its value over 256
            halves = (raw.view(np.int8).astype(np.int16) << 7 & ~0x4000).view(np.float16)
            return np.where(raw & 0x7F == 0x7F, np.float32("nan"), halves.astype(np.float32) * 256)
        return raw.astype(np.float32)


@dataclass(frozen=True)
class BlockScaled:
    """A matrix of fp8 codes, with a scale for each block of rows and columns."""

    codes: Stored
    scales: Stored
    block: tuple[int, int]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def scales_at(self, rows: range, columns: range) -> Floats:
        grid = np.array(rows) // self.block[0], np.array(columns) // self.block[1]
        scales: Floats = self.scales.read(range(self.scales.shape[0]))[np.ix_(*grid)]
        return scales

    def read(self, rows: range, *rest: range) -> Floats:
        values: Floats = self.codes.read(rows) * self.scales_at(rows, range(self.shape[1]))
        return values[:, *map(_as_slice, rest)]


class Grouped(ABC):
    """A group-quantized matrix. Each format is a frozen dataclass."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def grouping(self) -> Grouping: ...

    @abstractmethod
    def groups(self, rows: range) -> Groups: ...

    def read(self, rows: range, *rest: range) -> Floats:
        return self.groups(rows).values(self.grouping)[:, *map(_as_slice, rest)]


@dataclass(frozen=True)
class Sliced:
    whole: "View"
    rows: range

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.whole.shape[1:]

    def read(self, rows: range, *rest: range) -> Floats:
        return self.whole.read(self.rows[_as_slice(rows)], *rest)


@dataclass(frozen=True)
class Transposed:
    matrix: "View"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[::-1]

    def read(self, rows: range, *rest: range) -> Floats:
        return self.matrix.read(rest[0] if rest else range(self.shape[1]), rows).T


@dataclass(frozen=True)
class Shifted:
    view: "View"
    by: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    def read(self, rows: range, *rest: range) -> Floats:
        return self.view.read(rows, *rest) + np.float32(self.by)


@dataclass(frozen=True)
class NegatedExp:
    """-exp(x) of a vector, computed with `decimal` because libm's bits differ between hosts."""

    view: "View"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    def read(self, rows: range, *rest: range) -> Floats:
        context = decimal.Context(24, traps=[])
        powers = [float(context.exp(decimal.Decimal(each))) for each in self.view.read(rows).tolist()]
        return -np.array(powers, np.float32)


@dataclass(frozen=True)
class Joined:
    """Matrices concatenated by rows, so that one matmul serves several projections."""

    parts: tuple["View", ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:]

    def read(self, rows: range, *rest: range) -> Floats:
        return np.concatenate([part.read(own, *rest) for part, own in self.rows_of_parts(rows)])

    def rows_of_parts(self, rows: range) -> Iterator[tuple["View", range]]:
        start = rows.start
        for part in self.parts:
            if own := range(start, part.shape[0], rows.step)[: len(rows)]:
                yield part, own
            start += len(own) * rows.step - part.shape[0]
            rows = rows[len(own) :]
            if not rows:
                break


View = Stored | BlockScaled | Grouped | Sliced | Transposed | Shifted | NegatedExp | Joined


def _groups(view: View, rows: range) -> Groups:
    if isinstance(view, Sliced):
        return _groups(view.whole, view.rows[_as_slice(rows)])
    if isinstance(view, Joined):
        pieces = zip(*(_groups(part, own) for part, own in view.rows_of_parts(rows)), strict=True)
        fields: list[Any] = [None if each[0] is None else np.concatenate(each) for each in pieces]
        return Groups(*fields)
    assert isinstance(view, Grouped)
    return view.groups(rows)


@dataclass(frozen=True)
class Weight:
    view: View
    encoding: Encoding | None = None  # None leaves the choice to the worker's settings

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "Weight":
        return replace(self, view=Sliced(self.view, range(len(self))[rows]))

    def __add__(self, shift: float) -> "Weight":
        return replace(self, view=Shifted(self.view, shift))

    def transposed(self) -> "Weight":
        return replace(self, view=Transposed(self.view))

    def flattened(self) -> "Weight":
        assert isinstance(self.view, Stored)
        return replace(self, view=replace(self.view, shape=(math.prod(self.shape),)))

    def encoded(self, encoding: Encoding) -> "Weight":
        return replace(self, encoding=encoding)

    def read(self, start: int = 0, stop: int | None = None) -> Floats:
        return self.view.read(range(len(self))[start:stop])

    def groups(self, start: int = 0, stop: int | None = None) -> Groups:
        """Return the codes and scales of some rows. The weight must be group-quantized."""
        return _groups(self.view, range(len(self))[start:stop])


def quantized(view: Grouped) -> Weight:
    return Weight(view, view.grouping)


def join(*parts: Weight) -> Weight:
    (encoding,) = {part.encoding for part in parts}
    return Weight(Joined(tuple(part.view for part in parts)), encoding)


def constant(values: Floats) -> Weight:
    """Make a weight from values in memory."""
    data = values.astype("<f4").tobytes()
    source = Source(lambda at, size: data[at : at + size], lambda: hashlib.sha256(data).hexdigest())
    return Weight(Stored("F32", values.shape, source))
