"""Drops the rows that need no logits as early in the graph as possible, which changes no bit."""

from dataclasses import replace
from functools import cache
from typing import Any

from baton_kernels import ops
from baton_kernels.graph import Graph
from baton_kernels.ops import Node

# These ops depend on a row's token or position, or on other rows.
_NEED_EVERY_ROW = (
    ops.Embed, ops.ReplacedEmbeddings, ops.Splice, ops.Rope, ops.MulByPosition, ops.CacheWrite, ops.Attention,
    ops.Conv, ops.Scan,
)  # fmt: skip


def select_outputs_early(graph: Graph) -> Graph:
    """Move `Outputs` ahead of the last layer's MLP, and of every other trailing row-wise op."""
    every_row: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in every_row or isinstance(node, _NEED_EVERY_ROW):
            every_row.update((node, *node.inputs.values()))
    selected = cache(ops.Outputs)

    def rewrite(old: Node, node: Node) -> Node:
        if old in every_row:
            return node
        inputs: dict[str, Any] = {
            name: selected(source) if old.inputs[name] in every_row else source
            for name, source in node.inputs.items()
        }
        return inputs["x"] if isinstance(old, ops.Outputs) else replace(node, **inputs)

    return graph.rewritten(rewrite)
