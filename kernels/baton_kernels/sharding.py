"""Tensor parallelism. Every matmul is column-parallel: a rank computes some outputs, and they are gathered.

No sum crosses ranks, so any number of ranks gives the same bits. Attention is split by KV head, or by query
head if ranks outnumber KV heads. The embedding, small matrices and recurrent layers are replicated.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from baton_kernels import ops
from baton_kernels.cache import CacheShape, FullAttentionSpec
from baton_kernels.graph import Graph
from baton_kernels.ops import Node

# Each rank's columns of a value. A rank may have none.
Cuts = tuple[range, ...]

_UNIT = 32  # columns, so that few panels are part-filled
_SMALLEST_DIVIDED = 2**16  # weights; gathering a smaller product would take longer than computing it


def _even(count: int, ranks: int, unit: int = 1) -> Cuts:
    units = -(-count // unit)
    return tuple(
        range(*ends)
        for ends in pairwise(min(count, -(-at * units // ranks) * unit) for at in range(ranks + 1))
    )


def _scaled(cuts: Cuts, times: int, over: int = 1) -> Cuts:
    return tuple(range(own.start * times // over, own.stop * times // over) for own in cuts)


def _nonempty(cuts: Cuts, unit: int) -> Cuts:
    """Give a redundant unit of columns to each rank that has none, so that all ranks run the same ops."""
    return tuple(own or range(max(0, own.start - unit), max(own.start, unit)) for own in cuts)


def kv_heads(heads: int, ranks: int) -> Cuts:
    if heads >= ranks:
        return _even(heads, ranks)
    return tuple(range(rank * heads // ranks, rank * heads // ranks + 1) for rank in range(ranks))


def _query_heads(node: ops.Attention, ranks: int) -> Cuts:
    held, cuts = kv_heads(node.kv.heads, ranks), list[range]()
    for own in dict.fromkeys(held):
        queries = range(own.start * node.gqa, own.stop * node.gqa)
        cuts += [queries[part.start : part.stop] for part in _even(len(queries), held.count(own))]
    return tuple(cuts)


def cache_shape(whole: CacheShape, rank: int, ranks: int) -> CacheShape:
    """Return one rank's cache shape. It keeps the whole model's tables, so all ranks share block ids."""
    groups = (
        replace(group, heads=len(kv_heads(group.heads, ranks)[rank]))
        if isinstance(group, FullAttentionSpec)
        else group
        for group in whole.groups
    )
    return replace(whole, groups=tuple(groups))


def shard(graph: Graph, rank: int, ranks: int) -> Graph:
    sharder = _Sharder(rank, ranks)
    for node in graph.nodes:  # in order, so that no call recurses beyond a layer
        if isinstance(node, ops.Linear | ops.Experts):
            sharder.whole(node.x)
    return Graph({name: sharder.whole(node) for name, node in graph.outputs.items()})


class _Sharder:
    """Builds one rank's graph. Every decision looks at all ranks' cuts, so that their all-gathers match."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._wholes: dict[Node, Node] = {}
        self._parts: dict[tuple[Node, Cuts], Node] = {}
        self._writes: dict[ops.CacheWrite, ops.CacheWrite] = {}

    def whole(self, node: Node) -> Node:
        """Return a node that gives this rank every column of `node`."""
        if node not in self._wholes:
            if (division := self._division(node)) is not None:
                cuts, unit = division
                part = self._part(node, _nonempty(cuts, unit))
                self._wholes[node] = ops.AllGather(part, tuple(map(len, cuts)))
            elif isinstance(node, ops.Slice) and isinstance(node.x, ops.Linear | ops.Lora):
                self._wholes[node] = self._part(node, (range(node.width),) * self._ranks)
            else:
                inputs: dict[str, Any] = {name: self.whole(source) for name, source in node.inputs.items()}
                self._wholes[node] = replace(node, **inputs)
        return self._wholes[node]

    def _division(self, node: Node) -> tuple[Cuts, int] | None:
        """Return a node's cuts and the smallest part that a rank can compute, or None to replicate it."""
        match node:
            case ops.Attention(kv=kv):
                return _scaled(_query_heads(node, self._ranks), kv.value_size), kv.value_size
            case ops.HeadLinear(x, weights) if found := self._division(x):
                return _scaled(found[0], node.width, x.width), len(weights[0])
            case ops.Glu(up=inner) | ops.Lora(onto=inner) | ops.ReplacedLogits(onto=inner) if (
                inner not in self._wholes
            ):
                return self._division(inner)
            case ops.Linear(x) | ops.Slice(ops.Linear(x) | ops.Lora(x)) if (
                x.width * node.width >= _SMALLEST_DIVIDED
            ):
                return _even(node.width, self._ranks, _UNIT), min(_UNIT, node.width)
            case ops.Experts():
                return _even(node.width, self._ranks, _UNIT), min(_UNIT, node.width)
        return None

    def _part(self, node: Node, cuts: Cuts) -> Node:
        if (node, cuts) not in self._parts:
            own = cuts[self._rank]
            found = None if node in self._wholes else self._compute_part(node, cuts)
            self._parts[node, cuts] = found or ops.Slice(self.whole(node), own.start, own.stop)
        return self._parts[node, cuts]

    def _compute_part(self, node: Node, cuts: Cuts) -> Node | None:
        """Return a node that computes only this rank's columns, or None if they depend on other columns."""
        own = slice(cuts[self._rank].start, cuts[self._rank].stop)

        def aligned_to(size: int) -> bool:
            return not any(end % size for each in cuts for end in (each.start, each.stop))

        def part_of(x: Node) -> Node:
            return self._part(x, _scaled(cuts, x.width, node.width))

        match node:
            case ops.Linear(x, projection):
                return ops.Linear(self.whole(x), projection[own])
            case ops.Lora(x, onto) | ops.ReplacedLogits(x, onto=onto):
                return replace(node, x=self.whole(x), onto=part_of(onto), first_output=own.start)
            case ops.Slice(x, start) if isinstance(x, ops.Linear | ops.Lora):
                return self._part(x, tuple(range(start + each.start, start + each.stop) for each in cuts))
            case ops.Glu(gate, up):
                own_gate = part_of(gate) if gate.width > 1 else self.whole(gate)
                return replace(node, x=own_gate, up=part_of(up))
            case ops.Mul(x) | ops.MulByPosition(x):
                return replace(node, x=part_of(x))
            case ops.Norm(x, norm) if norm.groups == 1 and aligned_to(norm.size):
                return replace(node, x=part_of(x))
            case ops.ReplacedScale(x, _, weight) if aligned_to(len(weight)):
                return replace(node, x=part_of(x))
            case ops.Rope(x, _, head_size) if aligned_to(head_size):
                return replace(node, x=part_of(x))
            case ops.Concat(x, y, heads) if aligned_to(node.width // heads):
                return ops.Concat(part_of(x), part_of(y), len(cuts[self._rank]) * heads // node.width)
            case ops.HeadLinear(x, weights) if aligned_to(size := len(weights[0])):
                return ops.HeadLinear(part_of(x), weights[own.start // size : own.stop // size])
            case ops.Attention(x, kv) if (found := self._division(node)) and cuts == _nonempty(*found):
                sinks = node.sinks and node.sinks[own.start // kv.value_size : own.stop // kv.value_size]
                return replace(node, x=part_of(x), kv=self._cache_write(kv), sinks=sinks)
            case ops.Experts():
                return self._experts(node, cuts)
        return None

    def _cache_write(self, node: ops.CacheWrite) -> ops.CacheWrite:
        if node not in self._writes:
            heads = kv_heads(node.heads, self._ranks)
            k, v = (self._part(x, _scaled(heads, x.width // node.heads)) for x in (node.k, node.v))
            self._writes[node] = replace(node, k=k, v=v, all_heads=node.heads)
        return self._writes[node]

    def _experts(self, node: ops.Experts, cuts: Cuts) -> Node:
        width = len(node.experts[0].gate.weight)
        shares = _even(width, self._ranks, _UNIT)
        hidden, own = (
            slice(each.start, each.stop)
            for each in (_nonempty(shares, min(_UNIT, width))[self._rank], cuts[self._rank])
        )
        experts = (ops.Expert(e.gate[hidden], e.up and e.up[hidden], e.down[own]) for e in node.experts)
        route, onto = self.whole(node.route), node.onto and self._part(node.onto, cuts)
        assert isinstance(route, ops.Route)
        return ops.Experts(
            self.whole(node.x), route, tuple(experts), node.activation, onto, tuple(map(len, shares))
        )
