"""The quantized formats of safetensors checkpoints: FP4, GPTQ, AWQ and so on. Low bits come first in all."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from baton_kernels.groups import E2M1, Grouping, Groups, for_every_block, powers_of_two, unpacked
from baton_kernels.weights import Grouped, Stored

_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # where AWQ puts eight consecutive outputs in a word


@dataclass(frozen=True)
class Fp4(Grouped):
    """4-bit floats: MXFP4, with a power of two for each 32, or NVFP4, with an fp8 scale for each 16."""

    codes: Stored  # [rows, ...]
    scales: Stored  # [rows, groups]
    factor: float = 1.0
    divisor: float = 1.0

    @property
    def grouping(self) -> Grouping:
        if self.scales.dtype == "U8":
            return Grouping(E2M1, 32, "bfloat16")
        return Grouping(E2M1, 16, "float16" if self.divisor == 1 else "float32")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape[0], self.scales.shape[1] * self.grouping.size

    def groups(self, rows: range) -> Groups:
        codes = unpacked(self.codes.raw(rows), 4)
        scales = powers_of_two(self.scales.raw(rows)) if self.scales.dtype == "U8" else self.scales.read(rows)
        return Groups(codes, scales / np.float32(self.divisor), for_every_block(self.factor / 2, codes))


@dataclass(frozen=True)
class Integers(Grouped):
    """Integer weights, `scale * (code - zero point)`. Without zero points, the middle code is zero.

    layout   codes                    scales              zero points
    rows     [outputs, input words]   [outputs, groups]   [output words, groups]
    signed   [outputs, inputs], int8  [outputs, groups]
    gptq     [input words, outputs]   [groups, outputs]   [groups, output words]
    awq      [inputs, output words]   [groups, outputs]   [groups, output words]
    """

    layout: Literal["rows", "signed", "gptq", "awq"]
    bits: int
    size: tuple[int, int]  # outputs and inputs
    codes: Stored
    scales: Stored
    zero_points: Stored | None = None
    zero_point_bias: int = 0  # GPTQ v1 stores each zero point minus 1

    @property
    def grouping(self) -> Grouping:
        count, dtype = 1 << self.bits, self.scales.dtype
        first = 0 if self.zero_points else -count // 2
        groups = self.scales.shape[0 if self._is_input_major else 1]
        return Grouping(
            tuple(range(first, first + count)),
            16 if self.size[1] // groups % 32 else 32,
            "float16" if dtype == "F16" else "bfloat16" if dtype == "BF16" else "float32",
            "zero_point" if self.zero_points else "none",
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size

    @property
    def _is_input_major(self) -> bool:
        return self.layout in ("gptq", "awq")

    def groups(self, rows: range) -> Groups:
        if self.layout == "awq":
            codes = self._unpack_outputs(self.codes, rows)
        else:
            whole = range(self.codes.shape[0])
            words = self.codes.raw(whole, rows).T if self._is_input_major else self.codes.raw(rows)
            codes = unpacked(np.ascontiguousarray(words).view(np.uint8), self.bits)
        if self.layout == "signed":
            codes ^= 0x80
        whole = range(self.scales.shape[0])
        scales = self.scales.read(whole, rows).T if self._is_input_major else self.scales.read(rows)
        times, offsets = self.size[1] // self.grouping.size // scales.shape[1], None
        if self.zero_points:
            points = self._unpack_outputs(self.zero_points, rows) + self.zero_point_bias
            offsets = (points & (1 << self.bits) - 1).astype(np.float32).repeat(times, axis=1)
        return Groups(codes, scales.repeat(times, axis=1), for_every_block(1, codes), offsets)

    def _unpack_outputs(self, stored: Stored, rows: range) -> NDArray[np.uint8]:
        """Unpack `rows` from a tensor whose int32 words each pack several outputs."""
        words = stored.raw(range(stored.shape[0]))
        word, place = np.divmod(np.array(rows), 32 // self.bits)
        shifts = (_AWQ_PLACES[place] if self.layout == "awq" else place).astype(np.int32) * self.bits
        chosen = (words.T if self._is_input_major else words)[word]
        fields: NDArray[np.uint8] = (chosen >> shifts[:, None] & (1 << self.bits) - 1).astype(np.uint8, "C")
        return fields
