"""Matrices in the panel layout of kernels/csrc/ops.h."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from baton_kernels.ops import Floats, Weight

LAYOUT = "panels-1"
PANEL = 16
_SLICE_VALUES = 1 << 19  # packed at a time, so that memory stays small whatever the model


@dataclass(frozen=True)
class Packing:
    """One matrix, or a gate and an up matrix whose panels alternate."""

    weights: tuple[Weight, ...]
    dtype: str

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
    def _depth(self) -> int:
        return 2 if self.dtype == "bfloat16" else 1

    @property
    def _steps(self) -> int:
        return -(-self.inputs // self._depth)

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
        values = np.zeros((stop - start, self._steps * self._depth), np.float32)
        values[: self.outputs - start, : self.inputs] = weight.rows(start, min(stop, self.outputs))
        return (_bfloat16(values) if self.dtype == "bfloat16" else values).view(np.uint32)


def _bfloat16(values: Floats) -> NDArray[np.uint16]:
    bits = values.view(np.uint32)
    if (bits & 0xFFFF).any():
        bits = np.where(np.isnan(values), np.uint32(0x7FC00000), bits + 0x7FFF + (bits >> 16 & 1))
    return (bits >> 16).astype(np.uint16)
