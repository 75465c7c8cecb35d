"""Packs matrices into the GEMM panel layout of kernels/csrc/ops.h."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from baton_kernels.cache import Bytes
from baton_kernels.cpu import grouped_panels
from baton_kernels.cpu.grouped_panels import PANEL
from baton_kernels.groups import Grouping
from baton_kernels.weights import INT8_GROUP, Dtype, Encoding, Floats, Weight, bits

SMALLEST_BFLOAT16 = 2.0**-63  # as in kernels/csrc/simd.h
_SLICE_VALUES = 1 << 19  # packed at a time, so that memory stays small whatever the model


@dataclass(frozen=True)
class Packing:
    """A matrix to be packed, or a gate and an up matrix whose panels are interleaved."""

    weights: tuple[Weight, ...]

    @property
    def encoding(self) -> Encoding:
        return self.weights[0].encoding or "float32"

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
        return len(self.weights) * self._padded_outputs // PANEL * self._panel_bytes

    @property
    def _padded_outputs(self) -> int:
        unit = PANEL if self.gated else 2 * PANEL
        return -(-self.outputs // unit) * unit

    @property
    def _panel_bytes(self) -> int:
        if isinstance(self.encoding, Grouping):
            return grouped_panels.panel_bytes(self.encoding, self.inputs)
        return round(PANEL * _padded_inputs(self.inputs, self.encoding) * bits(self.encoding) / 8)

    def pieces(self) -> Iterator[Callable[[], Bytes]]:
        """Yield independent jobs, each of which packs the next few panels."""
        height = max(1, _SLICE_VALUES // self.inputs // (2 * PANEL)) * 2 * PANEL
        for start in range(0, self._padded_outputs, height):
            yield partial(self._piece, start, min(start + height, self._padded_outputs))

    def _piece(self, start: int, stop: int) -> Bytes:
        return np.stack([self._panels(weight, start, stop) for weight in self.weights], axis=1).ravel()

    def _panels(self, weight: Weight, start: int, stop: int) -> Bytes:
        """Pack the outputs from `start` to `stop` as [panel, byte]."""
        if isinstance(self.encoding, Grouping):
            return grouped_panels.panels(weight.groups(start, stop), self.encoding, stop - start)
        values = np.zeros((stop - start, self.inputs), np.float32)
        values[: self.outputs - start] = weight.read(start, stop)
        return dense_panels(values, self.encoding)


def _padded_inputs(inputs: int, dtype: Dtype) -> int:
    unit = INT8_GROUP if dtype == "int8" else 2 if dtype == "bfloat16" else 1
    return -(-inputs // unit) * unit


def dense_panels(values: Floats, dtype: Dtype) -> Bytes:
    """Pack a matrix as [panel, byte]. Zeros fill its last panel, and each panel's last step."""
    outputs, inputs = values.shape
    if (shape := (outputs + -outputs % PANEL, _padded_inputs(inputs, dtype))) != values.shape:
        values = np.pad(values, ((0, shape[0] - outputs), (0, shape[1] - inputs)))
    values = np.ascontiguousarray(values, np.float32)
    if dtype == "int8":
        words = _int8(values)
    else:
        words = (_bfloat16(values) if dtype == "bfloat16" else values).view(np.uint32)
    by_step = np.ascontiguousarray(words.reshape(-1, PANEL, words.shape[1]).swapaxes(1, 2))
    return by_step.reshape(len(by_step), -1).view(np.uint8)


def _int8(values: Floats) -> NDArray[np.uint32]:
    """Quantize each group to its codes followed by its scale, without BLAS, whose bits depend on the host."""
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
    words = values.view(np.uint32)
    if (words & 0xFFFF).any():
        words = np.where(np.isnan(values), np.uint32(0x7FC00000), words + 0x7FFF + (words >> 16 & 1))
    halves = (words >> 16).astype(np.uint16)
    halves[np.abs(values) < SMALLEST_BFLOAT16] = 0
    return halves
