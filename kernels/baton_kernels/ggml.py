"""The quantized types of GGUF files. A row is a run of records (ggml's blocks) of scales and codes."""

from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton_kernels.groups import E2M1, Grouping, Groups, for_every_block, powers_of_two, unpacked
from baton_kernels.weights import Floats, Grouped, Stored

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_HALF = "<f2"


def _type(grouping: Grouping, weights: int, **fields: str | int) -> tuple[Grouping, int, np.dtype[Any]]:
    """Describe a type whose records hold `weights` weights. A field is a NumPy type or a number of bytes."""
    record = [(name, kind if isinstance(kind, str) else f"{kind}u1") for name, kind in fields.items()]
    return replace(grouping, blocks="float16"), weights, np.dtype(record)


def _span(first: int, count: int) -> tuple[int, ...]:
    return tuple(range(first, first + count))


# d scales the levels, and m the offsets. low has each code's lowest four bits, and high the rest.
TYPES = MappingProxyType({
    "Q4_0": _type(Grouping(_span(-8, 16), 32, "float16"), 32, d=_HALF, low=16),
    "Q4_1": _type(Grouping(_span(0, 16), 32, "float16", "float16"), 32, d=_HALF, m=_HALF, low=16),
    "Q5_0": _type(Grouping(_span(-16, 32), 32, "float16"), 32, d=_HALF, high=4, low=16),
    "Q5_1": _type(Grouping(_span(0, 32), 32, "float16", "float16"), 32, d=_HALF, m=_HALF, high=4, low=16),
    "Q8_0": _type(Grouping(_span(-128, 256), 32, "float16"), 32, d=_HALF, signed=32),
    "Q4_K": _type(Grouping(_span(0, 16), 32, "int8", "int8"), 256, d=_HALF, m=_HALF, scales=12, low=128),
    "Q5_K": _type(
        Grouping(_span(0, 32), 32, "int8", "int8"), 256, d=_HALF, m=_HALF, scales=12, high=32, low=128
    ),
    "Q6_K": _type(Grouping(_span(-32, 64), 16, "int8"), 256, low=128, high=64, scales="16i1", d=_HALF),
    "IQ4_NL": _type(Grouping(_IQ4, 32, "float16"), 32, d=_HALF, low=16),
    "IQ4_XS": _type(Grouping(_IQ4, 32, "int8"), 256, d=_HALF, scales_high=2, scales_low=4, low=128),
    "MXFP4": _type(Grouping(E2M1, 32, "bfloat16"), 32, exponent="u1", low=16),
})  # fmt: skip


@dataclass(frozen=True)
class Ggml(Grouped):
    type: str
    data: Stored  # [rows, bytes]

    @property
    def grouping(self) -> Grouping:
        return TYPES[self.type][0]

    @property
    def shape(self) -> tuple[int, ...]:
        _, weights, record = TYPES[self.type]
        return self.data.shape[0], self.data.shape[1] // record.itemsize * weights

    def groups(self, rows: range) -> Groups:
        records = self.data.raw(rows).view(TYPES[self.type][2])

        def field(name: str) -> NDArray[Any]:
            return records[name].reshape(len(rows), -1)

        def floats(name: str) -> Floats:
            return field(name).astype(np.float32)

        if self.type == "Q8_0":
            codes = field("signed") ^ np.uint8(0x80)
        else:
            codes = unpacked(field("low"), 4, {"Q4_K": 32, "Q5_K": 32, "Q6_K": 64}.get(self.type, 16))
        if high := {"Q5_0": (1, 1), "Q5_1": (1, 1), "Q5_K": (1, 32), "Q6_K": (2, 32)}.get(self.type):
            codes |= unpacked(field("high"), *high) << 4

        match self.type:
            case "Q4_K" | "Q5_K":
                scales, offsets = _unpack_k_scales(records["scales"])
                return Groups(codes, scales, floats("d"), offsets, -floats("m"))
            case "Q6_K":
                return Groups(codes, floats("scales"), floats("d"))
            case "IQ4_XS":
                biased = unpacked(field("scales_low"), 4) | unpacked(field("scales_high"), 2) << 4
                return Groups(codes, biased.astype(np.float32) - 32, floats("d"))
            case "MXFP4":
                return Groups(codes, powers_of_two(field("exponent")), for_every_block(0.5, codes))
            case "Q4_1" | "Q5_1":
                ones = for_every_block(1, codes)
                return Groups(codes, floats("d"), ones, floats("m"), ones)
        return Groups(codes, floats("d"), for_every_block(1, codes))


def _unpack_k_scales(packed: NDArray[np.uint8]) -> tuple[Floats, Floats]:
    """Unpack a K-quant's 8 scales and 8 offsets. The last four keep their top bits in the first's bytes."""

    def eight(first: NDArray[np.uint8], low: NDArray[Any]) -> Floats:
        numbers = np.concatenate([first & 63, first >> 6 << 4 | low], axis=-1)
        return numbers.reshape(len(packed), -1).astype(np.float32)

    scales, offsets, lows = np.split(packed, 3, axis=-1)
    return eight(scales, lows & 15), eight(offsets, lows >> 4)
