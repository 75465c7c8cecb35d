"""The fingerprint, and the metadata that goes with KV blocks. Field names are on the wire and on disk."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

PROTOCOL = 2

Regime = Literal["short", "long", "fixed"]


def digest(value: Any) -> str:
    """Hash JSON-like data, with the same result in every process."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class RopeFormat:
    policy: str
    boundary: int | None  # the longest `short` sequence, where the regime depends on length
    frequencies: str  # digest of every regime's resolved frequencies and attention factor


@dataclass(frozen=True, slots=True)
class GroupFormat:
    """The shape of one cache group: the layers that share a kind of KV."""

    kind: str  # full, window or state
    layers: int
    heads: int  # for recurrent state, the number of pieces
    head_size: int  # for recurrent state, the floats in a piece
    value_size: int = 0
    window: int | None = None


@dataclass(frozen=True, slots=True)
class KVFormat:
    dtype: str
    scales: str
    block_size: int
    layout: str
    layers: int  # this and the next two describe the first group
    heads: int
    head_size: int
    groups: tuple[GroupFormat, ...] = ()


@dataclass(frozen=True, slots=True)
class Numerics:
    dtype: str
    quantization: str
    backend: str
    device: str  # the class of devices that give the same bits: any CPU, or one kind of GPU
    revision: int  # raised whenever the kernels or the sampler change a bit


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """Everything that the bits of an answer depend on, apart from the request."""

    model: str
    rope: RopeFormat
    kv_format: KVFormat
    numerics: Numerics

    @property
    def digest(self) -> str:
        return digest(dataclasses.asdict(self))


@dataclass(frozen=True, slots=True)
class Position:
    transfer: str
    start: int
    end: int
    tokens: str  # the chained hash of tokens [0, end)
    group: str = "full"  # or "window" and the group's number, or "state"


@dataclass(frozen=True, slots=True)
class BlockMetadata:
    protocol: int
    fingerprint: Fingerprint
    regime: Regime
    position: Position
    checksum: str  # of the payload, data and scales; empty in an offer
    adapter: str = ""  # the digest of the LoRA adapter that computed the blocks, if any
    images: tuple[str, ...] = ()  # the digests of the images that have tokens in these blocks


@dataclass(frozen=True, slots=True)
class Mismatch:
    field: str  # dotted, such as `kv_format.dtype`
    offered: str
    expected: str

    @property
    def reason(self) -> str:
        """The top-level field, under which `/status` counts this mismatch."""
        return self.field.partition(".")[0]

    def __str__(self) -> str:
        return f"{self.field} is {self.offered} at prefill and {self.expected} at decode"


def differences(offered: Any, expected: Any, field: str = "") -> Iterator[Mismatch]:
    """Yield each leaf field in which two nested dataclasses differ, in the order of declaration."""
    if offered == expected:
        return
    if not dataclasses.is_dataclass(expected):
        yield Mismatch(field, str(offered), str(expected))
        return
    for part in dataclasses.fields(expected):
        name = f"{field}.{part.name}" if field else part.name
        yield from differences(getattr(offered, part.name), getattr(expected, part.name), name)
