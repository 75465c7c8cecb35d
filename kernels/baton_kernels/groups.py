"""The common form of group-quantized weights. Every supported format converts to it without rounding.

A row's inputs fall into groups of 16 or 32, and into blocks of 256. A weight's value is

    block_scale * scale * levels[code] + block_offset * offset

or, where the offsets are zero points, `block_scale * scale * (levels[code] - offset)`.
"""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK = 256
E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the values of a 4-bit float

_BITS = MappingProxyType(
    {"none": 0, "uint4": 4, "int8": 8, "zero_point": 8, "float16": 16, "bfloat16": 16, "float32": 32}
)


@dataclass(frozen=True)
class Grouping:
    levels: tuple[int, ...]  # int8 values: any 3 to 16, or an ascending range of 32, 64 or 256
    size: int  # inputs in a group
    scales: Literal["uint4", "int8", "float16", "bfloat16", "float32"]  # uint4 needs groups of 16
    offsets: Literal["none", "uint4", "int8", "float16", "zero_point"] = "none"
    blocks: Literal["float16", "bfloat16", "float32"] = "float32"  # the type of a block's scale and offset

    @property
    def code_bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def has_block_offsets(self) -> bool:
        return self.offsets not in ("none", "zero_point")

    @property
    def group_bits(self) -> int:
        return _BITS[self.scales] + _BITS[self.offsets]

    @property
    def block_bits(self) -> int:
        return _BITS[self.blocks] * (1 + self.has_block_offsets)

    @property
    def bits(self) -> float:
        """Bits per weight, including the scales and offsets."""
        return self.code_bits + self.group_bits / self.size + self.block_bits / BLOCK


class Groups(NamedTuple):
    """Some rows of a quantized matrix. Scales and offsets are exact in the types that `Grouping` names."""

    codes: NDArray[np.uint8]  # [rows, inputs]
    scales: NDArray[np.float32]  # [rows, inputs / size]
    block_scales: NDArray[np.float32]  # [rows, ceil(inputs / BLOCK)]
    offsets: NDArray[np.float32] | None = None  # like scales; a zero point is an integer in 0..255
    block_offsets: NDArray[np.float32] | None = None  # like block_scales; None beside zero points

    def values(self, grouping: Grouping) -> NDArray[np.float32]:
        def per_group(own: NDArray[np.float32], block_factors: NDArray[np.float32]) -> NDArray[np.float32]:
            return (block_factors.repeat(BLOCK // grouping.size, axis=1)[:, : own.shape[1]] * own)[..., None]

        levels = np.array(grouping.levels, np.float32)[self.codes].reshape(*self.scales.shape, grouping.size)
        if self.offsets is not None and self.block_offsets is None:
            levels -= self.offsets[..., None]
        levels *= per_group(self.scales, self.block_scales)
        if self.offsets is not None and self.block_offsets is not None:
            levels += per_group(self.offsets, self.block_offsets)
        return levels.reshape(self.codes.shape)


def for_every_block(value: float, codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.full((len(codes), -(-codes.shape[1] // BLOCK)), value, np.float32)


def powers_of_two(exponents: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Decode E8M0, the type of MXFP4's scales."""
    powers: NDArray[np.float32] = np.ldexp(np.float32(1), exponents.astype(np.int32) - 127)
    return powers


def unpacked(data: NDArray[np.uint8], bits: int, run: int = 1) -> NDArray[np.uint8]:
    """Unpack `bits`-wide fields. Each `run` bytes yield all their lowest fields, then the next, and so on."""
    runs = data.reshape(len(data), -1, run)
    fields = np.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis=2)
    return fields.reshape(len(data), -1)
