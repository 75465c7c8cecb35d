"""The memory that holds adapters, packed as `Lora` and `Replaced` in kernels/csrc/ops.h describe."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from baton_kernels import ops
from baton_kernels.adapter_parts import LoraSite, lora_sites, replacement_for, room_of
from baton_kernels.backend import AdapterPart, LowRank, Replacement
from baton_kernels.cache import ELEMENT_BYTES, Bytes
from baton_kernels.cpu import memory
from baton_kernels.cpu.grouped_panels import PANEL
from baton_kernels.cpu.packing import dense_panels
from baton_kernels.graph import Graph
from baton_kernels.weights import Dtype

_PRODUCT_BYTES, _STEP_BYTES, _CACHE_LINE = 12, 4 * PANEL, 64


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


@dataclass(frozen=True)
class LoraPart:
    """The part of a slot that holds one matmul's matrices."""

    site: LoraSite

    @property
    def rank(self) -> int:
        """The most rows of A. Each projection has an even number, so that its pairs of terms stay pairs."""
        return sum(_round_up(each.rank, 2) for each in self.site.targets if each)

    @property
    def _panels(self) -> int:
        return _round_up(len(self.site.targets) * -(-self.site.outputs // PANEL), 2)

    @property
    def _header_bytes(self) -> int:
        return _round_up(_PRODUCT_BYTES * (1 + self._panels), _CACHE_LINE)

    def largest_bytes(self, dtype: Dtype) -> int:
        a = _round_up(self.rank, PANEL) * _round_up(self.site.inputs, 2)
        return (
            self._header_bytes + (a + _round_up(self.site.outputs, PANEL) * self.rank) * ELEMENT_BYTES[dtype]
        )

    def packed(self, share: list[LowRank | None], dtype: Dtype) -> Bytes:
        rank = sum(_round_up(len(own.a), 2) for own in share if own)
        a = np.zeros((rank, self.site.inputs), np.float32)
        b, start = np.zeros((self._panels // len(share), len(share), PANEL, rank), np.float32), 0
        for index, own in enumerate(share):
            if own:
                rows = slice(start, start + len(own.a))
                padded = np.pad(own.b, ((0, len(b) * PANEL - self.site.outputs), (0, 0)))
                a[rows], b[:, index, :, rows] = own.a, padded.reshape(len(b), PANEL, -1)
                start += _round_up(len(own.a), 2)
        is_used = b.any(axis=2).reshape(self._panels, rank)
        firsts = is_used.argmax(axis=1) // 2 * 2
        stops = np.where(is_used.any(axis=1), rank - is_used[:, ::-1].argmax(axis=1), 0)
        terms = np.arange(0, rank, 4 // ELEMENT_BYTES[dtype])  # the first of each step
        is_kept = (firsts[:, None] <= terms) & (terms < stops[:, None])
        packed_a = dense_panels(a, dtype).ravel()
        packed_b = dense_panels(b.reshape(-1, rank), dtype).reshape(self._panels, -1, _STEP_BYTES)[is_kept]
        offsets = np.cumsum([self._header_bytes, len(packed_a), *is_kept.sum(axis=1)[:-1] * _STEP_BYTES])
        products = np.column_stack([offsets, [0, *firsts], [rank, *stops - firsts]]).astype(np.int32)
        header = np.pad(products.view(np.uint8).ravel(), (0, self._header_bytes - products.nbytes))
        return np.concatenate([header, packed_a, packed_b.ravel()])


def rows_offset(node: ops.Replaced) -> int:
    """Return where a replacement's rows begin in its part, after their count and their ids."""
    return _round_up(4 * (1 + room_of(node)[0]), _CACHE_LINE)


def _replaced_bytes(node: ops.Replaced, dtype: Dtype) -> int:
    capacity, width = room_of(node)
    if isinstance(node, ops.ReplacedScale):
        return rows_offset(node) + _round_up(4 * width, _CACHE_LINE)
    return rows_offset(node) + _round_up(capacity, 2 * PANEL) * _round_up(width, 2) * ELEMENT_BYTES[dtype]


def _write_replacement(part: Bytes, node: ops.Replaced, own: Replacement | None, dtype: Dtype) -> None:
    header, rows = part[: rows_offset(node)].view(np.int32), part[rows_offset(node) :]
    header[0] = len(own.ids) if own else 0
    if own:
        header[1 : 1 + len(own.ids)] = own.ids
        is_scale = isinstance(node, ops.ReplacedScale)
        packed = np.array(own.rows, np.float32).view(np.uint8) if is_scale else dense_panels(own.rows, dtype)
        rows[: packed.size] = packed.ravel()


class CpuAdapterSlots:
    """A slot has a part for each op that takes an adapter. A part that begins with zeros changes nothing."""

    def __init__(self, graph: Graph, dtype: Dtype, slots: int) -> None:
        self._dtype = dtype
        self._slots = slots
        self._loras = [LoraPart(site) for node in graph.nodes for site in lora_sites(node)]
        self._replaced = [node for node in graph.nodes if isinstance(node, ops.Replaced)]
        sizes: dict[LoraPart | ops.Replaced, int] = {part: part.largest_bytes(dtype) for part in self._loras}
        sizes |= {node: _replaced_bytes(node, dtype) for node in self._replaced}
        whole = memory.zeros(slots * sum(sizes.values())).reshape(slots, sum(sizes.values()))
        ends = zip(sizes, accumulate(sizes.values()), strict=True)
        self.parts = {key: whole[:, end - sizes[key] : end] for key, end in ends}  # each [slot - 1, byte]

    def load(self, slot: int, adapter: Mapping[int, AdapterPart]) -> None:
        """Overwrite a slot. An adapter that does not fit raises a ValueError, and changes nothing."""
        if not 1 <= slot <= self._slots:
            raise ValueError(
                f"There is no adapter slot {slot}: the runner has {self._slots}, counted from 1."
            )
        shares = {part: part.site.share(adapter) for part in self._loras}
        replacements = {node: replacement_for(adapter, node) for node in self._replaced}
        for part, share in shares.items():
            packed = part.packed(share, self._dtype) if any(share) else np.zeros(_PRODUCT_BYTES, np.uint8)
            self.parts[part][slot - 1, : len(packed)] = packed
        for node, own in replacements.items():
            _write_replacement(self.parts[node][slot - 1], node, own, self._dtype)
