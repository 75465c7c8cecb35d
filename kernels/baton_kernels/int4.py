"""`--quantization int4`: 4 to 6 bits in groups of 32, with searched scales and no calibration data."""

from dataclasses import dataclass, replace

import numpy as np

from baton_kernels import ops
from baton_kernels.graph import Graph
from baton_kernels.groups import BLOCK, Grouping, Groups
from baton_kernels.ops import Node, Projection
from baton_kernels.weights import Grouped, View, Weight, quantized

# Levels within 16 of zero let AVX2 sum a whole group in 16 bits. The 4-bit levels are denser near zero.
FOUR_BITS = Grouping(
    (-16, -13, -10, -8, -6, -4, -2, -1, 0, 1, 3, 5, 7, 9, 11, 14), 32, "int8", blocks="bfloat16"
)
FIVE_BITS = replace(FOUR_BITS, levels=tuple(range(-16, 16)))
SIX_BITS = replace(FOUR_BITS, levels=tuple(range(-32, 32)))


@dataclass(frozen=True)
class Searched(Grouped):
    """A matrix that is quantized as it is read, by kernels/csrc/search.h."""

    matrix: View
    into: Grouping
    norm: View | None  # the preceding norm's weights: an input's error counts more where they are large

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    @property
    def grouping(self) -> Grouping:
        return self.into

    def groups(self, rows: range) -> Groups:
        from baton_kernels.cpu import _native  # here, so that a graph can be sized without compiled kernels

        values, inputs = np.ascontiguousarray(self.matrix.read(rows)), self.shape[1]
        importance = np.ones(inputs, np.float32)
        if self.norm is not None and (sizes := np.abs(self.norm.read(range(inputs)))).any():
            importance = np.square(sizes / sizes.max()) + np.float32(2**-20)
        scales = (np.empty((len(rows), -(-inputs // size)), np.float32) for size in (self.into.size, BLOCK))
        found = Groups(np.empty(values.shape, np.uint8), *scales)
        _native.search(_native.instruction_sets()[0], values, importance, self.into.levels, *found[:3])
        return found


def quantize(graph: Graph) -> Graph:
    """Quantize each matrix that has no encoding yet and divides into groups. Tied embeddings stay tied."""
    graph = _split_off_values(graph)
    wider = _wider_groupings(graph)
    found: dict[Weight, Weight] = {}

    def matrix(weight: Weight, grouping: Grouping, x: Node | None = None) -> Weight:
        if weight.encoding or weight.shape[1] % grouping.size:
            return weight
        norm = x.norm.weight.view if isinstance(x, ops.Norm) and len(x.norm.weight) == x.width else None
        return found.setdefault(weight, quantized(Searched(weight.view, grouping, norm)))

    def projection(own: Projection, grouping: Grouping, x: Node | None = None) -> Projection:
        return replace(own, weight=matrix(own.weight, grouping, x))

    def expert(own: ops.Expert, x: Node) -> ops.Expert:
        up = own.up and projection(own.up, FOUR_BITS, x)
        return ops.Expert(projection(own.gate, FOUR_BITS, x), up, projection(own.down, FIVE_BITS))

    def rewrite(old: Node, node: Node) -> Node:
        match node:
            case ops.Embed(table):
                return replace(node, table=matrix(table, FOUR_BITS))
            case ops.Linear(x, own):
                return replace(node, projection=projection(own, wider.get(old, FOUR_BITS), x))
            case ops.Experts(x, _, experts):
                return replace(node, experts=tuple(expert(each, x) for each in experts))
        return node

    for head in graph.per_output:  # first, so that a tied embedding takes the LM head's precision
        if isinstance(head, ops.Linear):
            rewrite(head, head)
    return graph.rewritten(rewrite)


def _split_off_values(graph: Graph) -> Graph:
    """Split V off each fused QKV projection, so that it can have more bits than Q and K."""
    values: dict[Node, ops.Slice] = {
        v.x: v
        for v in (node.v for node in graph.nodes if isinstance(node, ops.CacheWrite))
        if isinstance(v, ops.Slice) and isinstance(v.x, ops.Linear) and 0 < v.start < v.stop == v.x.width
        if not v.x.projection.weight.encoding
    }

    def rewrite(old: Node, node: Node) -> Node:
        match old, node:
            case _, ops.Linear(x, joint) if old in values:
                return ops.Linear(x, joint[: values[old].start])
            case ops.Slice(ops.Linear(_, joint), start), ops.Slice(ops.Linear(x)) if values.get(old.x) is old:
                return ops.Linear(x, joint[start:])
        return node

    return graph.rewritten(rewrite)


def _wider_groupings(graph: Graph) -> dict[Node, Grouping]:
    """Give more bits to the matmuls whose errors cost most. Early MLPs produce the massive activations."""

    def after(op: type[Node]) -> list[Node]:
        return [node for node in graph.nodes if isinstance(node, ops.Linear) and isinstance(node.x, op)]

    downs, values = after(ops.Glu), [node.v for node in graph.nodes if isinstance(node, ops.CacheWrite)]
    five = dict.fromkeys([*downs, *after(ops.Attention)], FIVE_BITS)
    return five | dict.fromkeys([*downs[: len(downs) // 3], *values, *graph.per_output], SIX_BITS)
