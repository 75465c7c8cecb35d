"""Matrices in the panel layout of kernels/csrc/ops.h."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from baton_kernels.backend import BackendError
from baton_kernels.groups import Grouping
from baton_kernels.weights import INT8_GROUP, Floats, Weight

PANEL = 16
SMALLEST_BFLOAT16 = 2.0**-63  # as in kernels/csrc/simd.h
_SLICE_VALUES = 1 << 19  # packed at a time, so that memory stays small whatever the model


@dataclass(frozen=True)
class Packing:
    """One matrix, or a gate and an up matrix whose panels alternate."""

    weights: tuple[Weight, ...]

    @property
    def encoding(self) -> str:
        if isinstance(encoding := self.weights[0].encoding or "float32", Grouping):
            raise BackendError("The cpu back end has no weights that are quantized in groups.")
        return encoding

    @property
    def gated(self) -> bool:
        return len(self.weights) == 2

    @property
    def outputs(self) -> int:
        return self.weights[0].shape[0]

    @property
    def inputs(self) -> int:
        return self.weights[0].shape[1]

    @property
    def size(self) -> int:
        return len(self.weights) * self._padded_outputs * self._steps * 4

    @property
    def _padded_outputs(self) -> int:
        unit = PANEL if self.gated else 2 * PANEL
        return -(-self.outputs // unit) * unit

    @property
    def _padded_inputs(self) -> int:
        unit = {"float32": 1, "bfloat16": 2, "int8": INT8_GROUP}[self.encoding]
        return -(-self.inputs // unit) * unit

    @property
    def _steps(self) -> int:
        """Words of 32 bits for each output."""
        if self.encoding == "int8":
            return self._padded_inputs // INT8_GROUP * (INT8_GROUP // 4 + 1)
        return self._padded_inputs // (2 if self.encoding == "bfloat16" else 1)

    def pieces(self) -> Iterator[NDArray[np.uint32]]:
        """The packed matrix, a few panels at a time."""
        height = max(1, _SLICE_VALUES // self.inputs // (2 * PANEL)) * 2 * PANEL
        for start in range(0, self._padded_outputs, height):
            stop = min(start + height, self._padded_outputs)
            words = [
                self._words(weight, start, stop).reshape(-1, PANEL, self._steps) for weight in self.weights
            ]
            yield np.ascontiguousarray(
                np.stack(words, axis=1).swapaxes(2, 3)
            )  # [panel, weight, step, output]

    def _words(self, weight: Weight, start: int, stop: int) -> NDArray[np.uint32]:
        values = np.zeros((stop - start, self._padded_inputs), np.float32)
        values[: self.outputs - start, : self.inputs] = weight.read(start, min(stop, self.outputs))
        if self.encoding == "int8":
            return _int8(values)
        return (_bfloat16(values) if self.encoding == "bfloat16" else values).view(np.uint32)


def _int8(values: Floats) -> NDArray[np.uint32]:
    """Each group's codes and then its scale. No BLAS is used, since its bits depend on the host."""
    groups = np.ascontiguousarray(values.reshape(-1, INT8_GROUP).T) * np.float32(1 / math.sqrt(INT8_GROUP))
    with np.errstate(invalid="ignore", over="ignore"):  # a weight that is not finite shows in its scale
        for level in range(INT8_GROUP.bit_length() - 1):  # the Hadamard transform
            low, high = groups.reshape(-1, 2, groups.shape[1] << level).swapaxes(0, 1)
            low[:], high[:] = low + high, low - high
        scales = np.maximum(np.abs(groups).max(axis=0) / np.float32(127), np.float32(1e-30))
        codes = np.nan_to_num(np.rint(groups / scales)) + 128
    words = np.ascontiguousarray(codes.astype(np.uint8).T).view(np.uint32)
    return np.column_stack([words, scales.view(np.uint32)]).reshape(len(values), -1)


def _bfloat16(values: Floats) -> NDArray[np.uint16]:
    bits = values.view(np.uint32)
    if (bits & 0xFFFF).any():
        bits = np.where(np.isnan(values), np.uint32(0x7FC00000), bits + 0x7FFF + (bits >> 16 & 1))
    return np.where(np.abs(values) < SMALLEST_BFLOAT16, 0, bits >> 16).astype(np.uint16)
