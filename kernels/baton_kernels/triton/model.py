"""A fused graph's weights on the GPU, and the type in which each of its values is stored."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from baton_kernels import ops
from baton_kernels.graph import Graph
from baton_kernels.ops import Node, Projection, RopeTable
from baton_kernels.triton import matrices
from baton_kernels.triton.device import Device
from baton_kernels.triton.matmul import Projections
from baton_kernels.triton.matrices import Stack
from baton_kernels.weights import Weight, constant


def _output_types(graph: Graph, dtype: torch.dtype) -> dict[Node, torch.dtype]:
    """Choose each node's output type: the one that all its readers would round it to, or else float32."""
    wanted = defaultdict[Node, set[torch.dtype]](set)
    wanted.update({node: {torch.float32} for node in graph.outputs.values()})
    for node in reversed(graph.nodes):
        for name, source in node.inputs.items():
            if isinstance(node, ops.Linear) and name == "x" and node.norm is None:
                wanted[source].add(matrices.product_type(node.projection.weight, dtype))
            elif isinstance(node, ops.SelfAttention) or (isinstance(node, ops.Lora) and name == "x"):
                wanted[source].add(dtype)
            elif isinstance(node, ops.Slice):
                wanted[source] |= wanted[node]
            else:
                wanted[source].add(torch.float32)
    return {node: wanted[node].pop() if len(wanted[node]) == 1 else torch.float32 for node in graph.nodes}


def _rope_tensors(table: RopeTable, place: torch.device) -> tuple[Tensor, Tensor | None]:
    """Return each regime's frequencies followed by its factor, and each pair's axis if there are axes."""
    regimes = torch.tensor([(*regime.frequencies, regime.factor) for regime in table.rotations], device=place)
    return regimes, torch.tensor(table.axes, dtype=torch.int32, device=place) if table.axes else None


class DeviceModel:
    """A fused graph on a device. Each weight is copied to the device when it is first used."""

    def __init__(self, device: Device, graph: Graph, dtype: torch.dtype) -> None:
        self.device = device
        self.graph = graph
        self.dtype = dtype
        self.output_types = _output_types(graph, dtype)
        self.rope_tables = {table: _rope_tensors(table, device.place) for table in graph.rope_tables}
        self.factors = {
            node: node.factor.read().item() if isinstance(node.factor, Weight) else node.factor
            for node in graph.nodes
            if isinstance(node, ops.Mul)
        }
        self._stacks: dict[tuple[tuple[Weight, ...], bool], Stack] = {}
        self._projections: dict[Node, list[Projections]] = {}

    def stack(self, weights: Sequence[Weight], *, gated: bool = False) -> Stack:
        key = tuple(weights), gated
        if (stack := self._stacks.get(key)) is None:
            stack = self._stacks[key] = matrices.load(self.device, weights, self.dtype, gated=gated)
        return stack

    def tensor(self, weight: Weight) -> Tensor:
        return self.stack([weight]).data[0]

    def optional(self, weight: Weight | None) -> Tensor | None:
        return None if weight is None else self.tensor(weight)

    def _stacked(self, *kinds: Sequence[Projection | None]) -> Projections:
        """Stack one projection of every expert, or their gate and up projections interleaved."""
        parts = [part for of_expert in zip(*kinds, strict=True) for part in of_expert if part]
        gated = len(parts) > len(kinds[0])
        stack = self.stack([part.weight for part in parts], gated=gated)
        if all(part.bias is None for part in parts):
            return Projections(stack)
        biases = [
            part.bias or constant(np.zeros(len(part.weight), np.float32)).encoded("float32") for part in parts
        ]
        return Projections(stack, self.stack(biases, gated=gated).data)

    def projections(self, node: ops.Linear | ops.Experts) -> list[Projections]:
        """Return the weights of each of a node's matmuls, in order. Gate and up share one matmul."""
        if node not in self._projections:
            if isinstance(node, ops.Linear):
                self._projections[node] = [self._stacked([node.projection], [node.up])]
            else:
                gate, up, down = zip(*((one.gate, one.up, one.down) for one in node.experts), strict=True)
                gate_up = self._stacked(gate, up)._replace(is_self_gated=up[0] is None)
                self._projections[node] = [gate_up, self._stacked(down)]
        return self._projections[node]
