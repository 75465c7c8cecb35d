"""Spares a step the rows that nothing reads, which changes no bit."""

from dataclasses import replace
from functools import cache
from typing import Any

from baton_kernels import ops
from baton_kernels.graph import Graph
from baton_kernels.ops import Node

# These know a row's token or position, or read other rows.
_NEED_EVERY_ROW = (ops.Embed, ops.Rope, ops.MulByPosition, ops.CacheWrite, ops.Attention, ops.Conv, ops.Scan)


def select_outputs_early(graph: Graph) -> Graph:
    """Move `Outputs` ahead of the last layer's MLP, and of all else that treats each row by itself."""
    whole: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in whole or isinstance(node, _NEED_EVERY_ROW):
            whole.update((node, *node.inputs.values()))
    selected = cache(ops.Outputs)

    def rewrite(old: Node, node: Node) -> Node:
        if old in whole:
            return node
        inputs: dict[str, Any] = {
            name: selected(source) if old.inputs[name] in whole else source
            for name, source in node.inputs.items()
        }
        return inputs["x"] if isinstance(old, ops.Outputs) else replace(node, **inputs)

    return graph.rewritten(rewrite)
