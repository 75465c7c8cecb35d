"""How weights are laid out on a GPU, and the memory that they take. It imports neither torch nor Triton."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from baton_kernels import ops
from baton_kernels.adapter_parts import LoraSite, lora_sites, room_of
from baton_kernels.graph import Graph, find_fields
from baton_kernels.groups import Grouping
from baton_kernels.weights import BlockScaled, Dtype, Joined, Sliced, View, Weight, bits

STRIP, CHUNK = 8, 128  # a quantized matrix is padded to whole strips of rows, and whole chunks of inputs
BYTE_GROUP = 32  # inputs that share a scale, in int8 and fp8
LARGEST_UNPACKED = 512 << 20  # the most bytes to which a large step may dequantize a whole matrix


@dataclass(frozen=True)
class WeightPacking:
    """A quantized matrix's layout (see packing.py), as a compile-time constant of the kernels."""

    chunks: int
    factor_words: int  # the int32 words that four scales take, which is also the bytes that one takes
    bits: int = 8  # per code
    group: int = BYTE_GROUP
    has_offsets: bool = False
    is_fp8: bool = False
    # The table for non-uniform levels, with a byte for each. 16 levels, as in FP4, are sorted and stored as
    # magnitudes in four words. Up to 8 keep their order, and are stored plus 64 in two words.
    levels: tuple[int, ...] | None = None

    @classmethod
    def of(cls, grouping: Grouping | None, inputs: int, itemsize: int, is_fp8: bool = False) -> Self:
        """Lay out a grouped format, or else int8 or fp8. `itemsize` is that of the model's dtype."""
        chunks = -(-inputs // CHUNK)
        if grouping is None:
            return cls(chunks, itemsize, is_fp8=is_fp8)
        ordered, levels = sorted(grouping.levels), None
        if grouping.levels != tuple(range(ordered[0], ordered[-1] + 1)):
            if grouping.code_bits == 4:
                assert ordered[0] > -128 and ordered[7] <= 0 <= ordered[8], ordered
                table = np.abs(ordered)
            else:
                assert ordered[0] >= -64 and ordered[-1] < 64, ordered
                table = np.resize(grouping.levels, 8) + 64
            levels = tuple(table.astype(np.uint8).view("<i4").tolist())
        has_offsets = grouping.offsets != "none"
        return cls(chunks, itemsize, grouping.code_bits, grouping.size, has_offsets, levels=levels)

    @property
    def has_small_levels(self) -> bool:
        """Whether all the levels in a table of 16 lie within 63 of zero."""
        return not any(sizes & 0x40404040 for sizes in self.levels or ())

    @property
    def factor_planes(self) -> int:
        """The planes of scales and then of offsets: one for each group that shares a word of codes."""
        return 32 // self.group * (1 + self.has_offsets)

    @property
    def row_words(self) -> int:
        return self.chunks * (4 * self.bits + self.factor_planes * self.factor_words)


def _is_fp8(view: View) -> bool:
    """Whether a matrix is stored in fp8 with blocks that the GPU's groups can represent."""
    match view:
        case BlockScaled(block=(_, columns)):
            return columns % BYTE_GROUP == 0 or columns >= view.shape[1]
        case Sliced(whole):  # judge the whole matrix, so that every rank stores its shard in the same way
            return _is_fp8(whole)
        case Joined(parts):
            return all(map(_is_fp8, parts))
    return False


def packing_of(weights: Sequence[Weight], itemsize: int) -> WeightPacking | None:
    """Return the layout of a stack of weights with one encoding, or None if they stay plain floats."""
    encoding, inputs = weights[0].encoding, weights[0].shape[-1]
    if isinstance(encoding, Grouping):
        return WeightPacking.of(encoding, inputs, itemsize)
    is_fp8 = encoding in ("bfloat16", "float16") and all(_is_fp8(weight.view) for weight in weights)
    return WeightPacking.of(None, inputs, itemsize, is_fp8) if is_fp8 or encoding == "int8" else None


def padded_rank(site: LoraSite) -> int:
    """Round a matmul's rank up to the terms that one tensor-core instruction adds."""
    return -(-sum(each.rank for each in site.targets if each) // 16) * 16


def adapter_bytes(graph: Graph, dtype: Dtype, slots: int) -> int:
    """Count the bytes of so many slots for adapters, each of which has room for the largest."""
    sites = (site for node in graph.nodes for site in lora_sites(node))
    values = sum(padded_rank(site) * (site.inputs + len(site.targets) * site.outputs) for site in sites)
    values += sum(math.prod(room_of(node)) for node in graph.nodes if isinstance(node, ops.Replaced))
    return slots * values * int(bits(dtype)) // 8


def weight_bytes(graph: Graph, dtype: Dtype) -> int:
    """Count the bytes that an encoded graph's weights take on a GPU. A shared weight counts once."""

    def size(weight: Weight) -> float:
        if packing := packing_of([weight], int(bits(dtype)) // 8):
            return 4 * packing.row_words * (len(weight) + -len(weight) % STRIP)
        return math.prod(weight.shape) * bits(weight.encoding or "float32") / 8

    return round(sum(map(size, {weight for node in graph.nodes for weight in find_fields(Weight, node)})))


def scratch_bytes(graph: Graph, dtype: Dtype) -> int:
    """Bound the memory that a step needs to dequantize one whole matrix, or a gate and its up matrix."""
    linears = (node.projection.weight for node in graph.nodes if isinstance(node, ops.Linear))
    itemsize = int(bits(dtype)) // 8
    sizes = [math.prod(weight.shape) * itemsize for weight in linears if packing_of([weight], itemsize)]
    return min(2 * max(sizes, default=0), LARGEST_UNPACKED)
