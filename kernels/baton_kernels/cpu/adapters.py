"""The memory that holds LoRA adapters, packed as `Lora` in kernels/csrc/ops.h describes."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np

from baton_kernels import ops
from baton_kernels.backend import LowRank
from baton_kernels.cache import ELEMENT_BYTES, Bytes
from baton_kernels.cpu import memory
from baton_kernels.cpu.grouped_panels import PANEL
from baton_kernels.cpu.packing import dense_panels
from baton_kernels.graph import Graph
from baton_kernels.weights import Dtype, Floats

_STRIP = 4 * PANEL  # outputs of B
_PRODUCT_BYTES, _CACHE_LINE = 12, 64


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _header_bytes(outputs: int) -> int:
    return _round_up(_PRODUCT_BYTES * (1 + -(-outputs // _STRIP)), _CACHE_LINE)


def _largest_bytes(node: ops.Lora, dtype: Dtype) -> int:
    a = _round_up(node.rank, PANEL) * _round_up(node.x.width, 2)
    b = _round_up(node.width, PANEL) * _round_up(node.rank, 2)
    return _header_bytes(node.width) + (a + b) * ELEMENT_BYTES[dtype]


def _packed(a: Floats, b: Floats, dtype: Dtype) -> Bytes:
    """Pack one op's part of a slot."""
    header = np.zeros(_header_bytes(len(b)), np.uint8)
    pieces, ranges = [header, dense_panels(a, dtype).ravel()], [(0, len(a))]
    panels, terms_in_step = dense_panels(b, dtype), 4 // ELEMENT_BYTES[dtype]
    steps = panels.reshape(len(panels), -1, 4 * PANEL)
    for start in range(0, len(b), _STRIP):
        used = np.flatnonzero(b[start : start + _STRIP].any(axis=0))
        first, stop = (used[0] // 2 * 2, used[-1] + 1) if len(used) else (0, 0)
        strip = steps[start // PANEL : (start + _STRIP) // PANEL]
        pieces.append(strip[:, first // terms_in_step : -(-stop // terms_in_step)].ravel())
        ranges.append((first, stop - first))
    products = [(offset, *own) for offset, own in zip(accumulate(map(len, pieces)), ranges, strict=False)]
    header[: _PRODUCT_BYTES * len(products)] = np.array(products, np.int32).view(np.uint8).ravel()
    return np.concatenate(pieces)


def _share_of(node: ops.Lora, matrices: LowRank) -> LowRank:
    """Return A, and the rows of B that this op uses. The kernel trusts their shapes."""
    a, b = matrices.a, matrices.b[node.first_output :][: node.width]
    if not 0 < len(a) <= node.rank or a.shape[1:] != (node.x.width,) or b.shape != (node.width, len(a)):
        raise ValueError(
            f"The matrices for target {node.target} have the shapes {a.shape} and {matrices.b.shape}, "
            f"but it takes {node.x.width} inputs, {node.width} outputs and a rank from 1 to {node.rank}."
        )
    return LowRank(a, b)


class AdapterSlots:
    """A slot has a part for each `Lora` op, in the order that they run. A part of zeros adds nothing."""

    def __init__(self, graph: Graph, dtype: Dtype, slots: int) -> None:
        self._dtype = dtype
        self._slots = slots
        sizes = {node: _largest_bytes(node, dtype) for node in graph.nodes if isinstance(node, ops.Lora)}
        whole = memory.zeros(slots * sum(sizes.values())).reshape(slots, sum(sizes.values()))
        ends = zip(sizes, accumulate(sizes.values()), strict=True)
        self.parts = {node: whole[:, end - sizes[node] : end] for node, end in ends}  # each [slot - 1, byte]

    def load(self, slot: int, adapter: Mapping[int, LowRank]) -> None:
        """Overwrite a slot. An adapter that does not fit raises a ValueError, and changes nothing."""
        if not 1 <= slot <= self._slots:
            raise ValueError(
                f"There is no adapter slot {slot}: the runner has {self._slots}, counted from 1."
            )
        shares = {
            node: _share_of(node, adapter[node.target]) for node in self.parts if node.target in adapter
        }
        for node, part in self.parts.items():
            packed = _packed(*shares[node], self._dtype) if node in shares else np.zeros(_PRODUCT_BYTES)
            part[slot - 1, : len(packed)] = packed
