"""The quantized types of GGUF files. A row is a run of records (ggml's blocks) of scales and codes.

The IQ1, IQ2 and IQ3 types store a run of 4 or 8 weights as an index into a codebook, which ggml calls a grid.
A grid's entries have only a few distinct values, so each weight is expanded to a code of its own, which
takes more bits than the file does and needs no gather in a kernel.
"""

import functools
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton_kernels.groups import BLOCK, E2M1, Grouping, Groups, for_every_block, powers_of_two, unpacked
from baton_kernels.weights import Floats, Grouped, Stored

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_HALF = "<f2"

_Type = tuple[Grouping, int, np.dtype[Any]]
_Bytes = NDArray[np.uint8]


def _record(fields: dict[str, str | int]) -> np.dtype[Any]:
    """Lay out a record. A field is a NumPy type or a number of bytes."""
    return np.dtype([(name, kind if isinstance(kind, str) else f"{kind}u1") for name, kind in fields.items()])


def _type(grouping: Grouping, weights: int, **fields: str | int) -> _Type:
    """Describe a type whose records hold `weights` weights."""
    return replace(grouping, blocks="float16"), weights, _record(fields)


def _grid_type(levels: tuple[int, ...], size: int, **fields: str | int) -> _Type:
    """Describe a type with a grid. Its block scale is a fraction of d, which float16 might round."""
    return Grouping(levels, size, "int8", blocks="float32"), BLOCK, _record(fields)


def _signed(*magnitudes: int) -> tuple[int, ...]:
    return tuple(level for magnitude in magnitudes for level in (magnitude, -magnitude))


def _span(first: int, count: int) -> tuple[int, ...]:
    return tuple(range(first, first + count))


_IQ2, _IQ3_XXS = _signed(8, 25, 43), _signed(4, 12, 20, 28, 36, 44, 52, 62)

# d scales the levels, and m the offsets. low has the lowest bits of each code or index, and high the rest.
TYPES = MappingProxyType({
    "Q4_0": _type(Grouping(_span(-8, 16), 32, "float16"), 32, d=_HALF, low=16),
    "Q4_1": _type(Grouping(_span(0, 16), 32, "float16", "float16"), 32, d=_HALF, m=_HALF, low=16),
    "Q5_0": _type(Grouping(_span(-16, 32), 32, "float16"), 32, d=_HALF, high=4, low=16),
    "Q5_1": _type(Grouping(_span(0, 32), 32, "float16", "float16"), 32, d=_HALF, m=_HALF, high=4, low=16),
    "Q8_0": _type(Grouping(_span(-128, 256), 32, "float16"), 32, d=_HALF, signed=32),
    "Q2_K": _type(Grouping(_span(0, 4), 16, "uint4", "uint4"), 256, scales=16, low=64, d=_HALF, m=_HALF),
    "Q3_K": _type(Grouping(_span(-4, 8), 16, "int8"), 256, high=32, low=64, scales=12, d=_HALF),
    "Q4_K": _type(Grouping(_span(0, 16), 32, "int8", "int8"), 256, d=_HALF, m=_HALF, scales=12, low=128),
    "Q5_K": _type(
        Grouping(_span(0, 32), 32, "int8", "int8"), 256, d=_HALF, m=_HALF, scales=12, high=32, low=128
    ),
    "Q6_K": _type(Grouping(_span(-32, 64), 16, "int8"), 256, low=128, high=64, scales="16i1", d=_HALF),
    # IQ1 shifts a grid's -1, 0 and 1 up or down by an eighth, so its levels count eighths.
    "IQ1_S": _grid_type((-7, 1, 9), 32, d=_HALF, low=32, words="(8,)<u2"),
    "IQ1_M": _grid_type((-7, -9, 1, -1, 9, 7), 16, low=32, high=16, words="(4,)<u2"),
    "IQ2_XXS": _grid_type(_IQ2, 32, d=_HALF, words="(16,)<u4"),
    "IQ2_XS": _grid_type(_IQ2, 16, d=_HALF, words="(32,)<u2", scales=8),
    "IQ2_S": _grid_type(_IQ2, 16, d=_HALF, low=32, signs=32, high=8, scales=8),
    "IQ3_XXS": _grid_type(_IQ3_XXS, 32, d=_HALF, low=64, words="(8,)<u4"),
    "IQ3_S": _grid_type(_signed(*range(1, 16, 2)), 32, d=_HALF, low=64, high=8, signs=32, scales=4),
    "IQ4_NL": _type(Grouping(_IQ4, 32, "float16"), 32, d=_HALF, low=16),
    "IQ4_XS": _type(Grouping(_IQ4, 32, "int8"), 256, d=_HALF, scales_high=2, scales_low=4, low=128),
    "MXFP4": _type(Grouping(E2M1, 32, "bfloat16"), 32, exponent="u1", low=16),
})  # fmt: skip

# How the codes' bits lie in `low` and `high`: the width of a field and the length of a run (see `unpacked`).
_LOW_FIELDS = MappingProxyType(
    {"Q2_K": (2, 32), "Q3_K": (2, 32), "Q4_K": (4, 32), "Q5_K": (4, 32), "Q6_K": (4, 64)}
)
_HIGH_FIELDS = MappingProxyType(
    {"Q3_K": (1, 32), "Q5_0": (1, 1), "Q5_1": (1, 1), "Q5_K": (1, 32), "Q6_K": (2, 32)}
)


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
        records = _Records(self.data.raw(rows).view(TYPES[self.type][2]))
        if self.type.startswith("IQ1"):
            return _decode_iq1(self.type, records)
        if self.type.startswith(("IQ2", "IQ3")):
            return _decode_iq2_or_iq3(self.type, records)
        return _decode_plain_codes(self.type, records)


@dataclass(frozen=True)
class _Records:
    array: NDArray[Any]  # [rows, records]

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Return one field of all the records, as [rows, values]."""
        return self.array[name].reshape(len(self.array), -1)

    def floats(self, name: str) -> Floats:
        return self[name].astype(np.float32)


def _decode_plain_codes(kind: str, records: _Records) -> Groups:
    """Decode a type that stores a code for each weight."""
    if kind == "Q8_0":
        codes = records["signed"] ^ np.uint8(0x80)
    else:
        low_bits, run = _LOW_FIELDS.get(kind, (4, 16))
        codes = unpacked(records["low"], low_bits, run)
        if kind in _HIGH_FIELDS:
            codes |= unpacked(records["high"], *_HIGH_FIELDS[kind]) * np.uint8(1 << low_bits)

    floats = records.floats
    match kind:
        case "Q2_K":
            both = records["scales"]
            scales, offsets = (both & 15).astype(np.float32), (both >> 4).astype(np.float32)
            return Groups(codes, scales, floats("d"), offsets, -floats("m"))
        case "Q3_K":
            low, high = np.split(records.array["scales"], [8], axis=-1)
            biased = unpacked(low, 4, 8) | unpacked(high, 2, 4) << 4
            return Groups(codes, biased.astype(np.float32) - 32, floats("d"))
        case "Q4_K" | "Q5_K":
            scales, offsets = _unpack_k_scales(records.array["scales"])
            return Groups(codes, scales, floats("d"), offsets, -floats("m"))
        case "Q6_K":
            return Groups(codes, floats("scales"), floats("d"))
        case "IQ4_XS":
            biased = unpacked(records["scales_low"], 4) | unpacked(records["scales_high"], 2) << 4
            return Groups(codes, biased.astype(np.float32) - 32, floats("d"))
        case "MXFP4":
            return Groups(codes, powers_of_two(records["exponent"]), for_every_block(0.5, codes))
        case "Q4_1" | "Q5_1":
            ones = for_every_block(1, codes)
            return Groups(codes, floats("d"), ones, floats("m"), ones)
    return Groups(codes, floats("d"), for_every_block(1, codes))


def _unpack_k_scales(packed: _Bytes) -> tuple[Floats, Floats]:
    """Unpack a K-quant's 8 scales and 8 offsets. The last four keep their top bits in the first's bytes."""

    def eight(first: _Bytes, low: NDArray[Any]) -> Floats:
        numbers = np.concatenate([first & 63, first >> 6 << 4 | low], axis=-1)
        return numbers.reshape(len(packed), -1).astype(np.float32)

    scales, offsets, lows = np.split(packed, 3, axis=-1)
    return eight(scales, lows & 15), eight(offsets, lows >> 4)


def _decode_iq2_or_iq3(kind: str, records: _Records) -> Groups:
    """Decode a type whose grid holds magnitudes. A code is twice its magnitude's rank, plus its sign bit."""
    match kind:
        case "IQ2_XXS" | "IQ3_XXS":  # a group has one word with four 7-bit sets of signs, and then its scale
            if kind == "IQ2_XXS":  # where a word of four indices precedes each of those
                indices, words = records["words"][:, ::2].copy().view(np.uint8), records["words"][:, 1::2]
            else:
                indices, words = records["low"], records["words"]
            signs, scales = _with_parity(_four_fields(words, 7)), words >> 28
        case "IQ2_XS":
            indices, signs = records["words"] & 511, _with_parity(records["words"] >> 9)
            scales = unpacked(records["scales"], 4)
        case _:
            indices = _joined(records["low"], unpacked(records["high"], 2 if kind == "IQ2_S" else 1))
            signs, scales = records["signs"], unpacked(records["scales"], 4)
    codes = _ranks(kind, indices) * np.uint8(2)
    codes |= np.unpackbits(signs, axis=1, bitorder="little")
    divisor = {"IQ3_S": 1, "IQ3_XXS": 4}.get(kind, 8)
    return Groups(codes, _odd(scales), records.floats("d") / np.float32(divisor))


def _decode_iq1(kind: str, records: _Records) -> Groups:
    words = records["words"]
    if kind == "IQ1_S":  # a group's word has the high bits of four indices, its scale, and its shift's sign
        ranks = _ranks(kind, _joined(records["low"], _four_fields(words, 3)))
        is_down, scales = words >> 15 == 1, _odd(words >> 12 & 7)
        # Shifting down is the negative of shifting the mirrored entry up, so three levels are enough.
        codes = np.where(is_down.repeat(32, axis=1), 2 - ranks, ranks)
        return Groups(codes, np.where(is_down, -scales, scales), records.floats("d") / np.float32(8))
    # In IQ1_M every index has a shift of its own. A word has four scales, and then one nibble of d.
    high = unpacked(records["high"], 4)
    codes = _ranks(kind, _joined(records["low"], high & 7)) * np.uint8(2)
    codes |= (high >> 3).repeat(8, axis=1)
    d = np.bitwise_or.reduce([words[:, at::4] >> 12 << 4 * at for at in range(4)]).view(np.float16)
    return Groups(codes, _odd(_four_fields(words, 3)), d.astype(np.float32) / np.float32(8))


@functools.cache
def _grid(kind: str) -> _Bytes:
    """Return the gguf package's grid for a type, with each value replaced by its rank among the values."""
    from gguf import quants  # a slow import, which most starts do not need

    decoder = getattr(quants, kind)
    decoder.init_grid()
    ranks: _Bytes = np.searchsorted(decoder.grid_map, decoder.grid[0, 0]).astype(np.uint8)
    return ranks


def _ranks(kind: str, indices: NDArray[Any]) -> _Bytes:
    """Expand each index to its entry of the grid, as one rank for each weight."""
    return _grid(kind).take(indices, axis=0).reshape(len(indices), -1)


def _joined(low: _Bytes, high: NDArray[Any]) -> NDArray[Any]:
    return low | high.astype(np.uint16) << 8


def _four_fields(words: NDArray[Any], bits: int) -> _Bytes:
    """Unpack the lowest four `bits`-wide fields of each word."""
    fields: _Bytes = np.stack([(words >> bits * at).astype(np.uint8) for at in range(4)], axis=-1)
    return fields.reshape(len(words), -1) & np.uint8((1 << bits) - 1)


def _with_parity(signs: NDArray[Any]) -> _Bytes:
    """Add the eighth sign bit to each seven. It makes the number of negative weights even."""
    completed = np.array([seven | seven.bit_count() % 2 << 7 for seven in range(128)], np.uint8)
    return completed.take(signs)


def _odd(scales: NDArray[Any]) -> Floats:
    """Decode the scales of a type with a grid, which stores 2n + 1 as n."""
    return np.asarray(2 * scales + 1, np.float32)
