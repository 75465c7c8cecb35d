"""Picks from an adapter what one op of one rank uses, and checks its shapes, which the kernels trust."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from baton_kernels import ops
from baton_kernels.backend import AdapterPart, LowRank, Replacement


def low_rank_for(
    adapter: Mapping[int, AdapterPart], lora: ops.LoraTarget | None, inputs: int, outputs: int
) -> LowRank | None:
    """Return A, and the rows of B that these outputs use, or None if the adapter leaves them alone."""
    if lora is None or (whole := adapter.get(lora.target)) is None:
        return None
    assert isinstance(whole, LowRank)
    a, b = whole.a, whole.b[lora.first_output :][:outputs]
    if not 0 < len(a) <= lora.rank or a.shape[1:] != (inputs,) or b.shape != (outputs, len(a)):
        raise ValueError(
            f"The matrices for target {lora.target} have the shapes {a.shape} and {whole.b.shape}, "
            f"but it takes {inputs} inputs, {outputs} outputs and a rank from 1 to {lora.rank}."
        )
    return LowRank(a, b)


class LoraSite(NamedTuple):
    """A matmul that takes LoRA matrices: a projection, or a gate and its up projection."""

    targets: tuple[ops.LoraTarget | None, ...]
    inputs: int
    outputs: int  # of each projection

    @classmethod
    def of(cls, first: ops.Projection, up: ops.Projection | None = None) -> Self:
        return cls((first.lora, up.lora) if up else (first.lora,), first.weight.shape[1], len(first.weight))

    def share(self, adapter: Mapping[int, AdapterPart]) -> list[LowRank | None]:
        return [low_rank_for(adapter, each, self.inputs, self.outputs) for each in self.targets]


def lora_sites(node: ops.Node) -> list[LoraSite]:
    """List a node's matmuls that take LoRA matrices. Each expert has two, and down is the second."""
    sites = []
    match node:
        case ops.Lora():
            sites = [LoraSite((node.lora,), node.x.width, node.width)]
        case ops.Linear():
            sites = [LoraSite.of(node.projection, node.up)]
        case ops.Experts() if node.experts[0].down.lora:
            for expert in node.experts:
                sites += LoraSite.of(expert.gate, expert.up), LoraSite.of(expert.down)
    return [site for site in sites if any(site.targets)]


def room_of(node: ops.Replaced) -> tuple[int, int]:
    """Return the most rows that an op holds for one adapter, and their width."""
    match node:
        case ops.ReplacedEmbeddings(x, _, capacity):
            return capacity, x.width
        case ops.ReplacedLogits(x, _, onto, capacity):
            return min(capacity, onto.width), x.width
    assert isinstance(node, ops.ReplacedScale)
    return 1, len(node.weight)


def replacement_for(adapter: Mapping[int, AdapterPart], node: ops.Replaced) -> Replacement | None:
    """Return the rows that an op uses, if any. The ids of logits count from the op's first column."""
    if (whole := adapter.get(node.target)) is None:
        return None
    assert isinstance(whole, Replacement)
    (ids, rows), (capacity, width) = whole, room_of(node)
    is_ordered = len(ids) == len(rows) and bool((np.diff(ids, prepend=-1) > 0).all())
    if isinstance(node, ops.ReplacedLogits):
        own = slice(*np.searchsorted(ids, [node.first_output, node.first_output + node.width]))
        ids, rows = ids[own] - node.first_output, rows[own]
    if not is_ordered or len(ids) > capacity or rows.shape[1:] != (width,):
        raise ValueError(
            f"The rows for target {node.target} have the shape {whole.rows.shape}, but it takes up to "
            f"{capacity} rows of {width} values, each with an id, in ascending order."
        )
    return Replacement(ids, rows) if len(ids) else None
