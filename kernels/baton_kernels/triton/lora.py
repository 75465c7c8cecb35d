"""LoRA adapters on a GPU. They run on the matmul of experts: a row is routed to the slot of its adapter.

Slot 0 holds zeros, as does the rest of a matrix beyond an adapter's rank. Adding zeros changes no bit.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from baton_kernels import ops
from baton_kernels.backend import LowRank
from baton_kernels.graph import Graph
from baton_kernels.triton import experts
from baton_kernels.triton.device import Device
from baton_kernels.triton.matmul import Projections, Routing
from baton_kernels.triton.matrices import Stack
from baton_kernels.triton.sizes import padded_rank


class AdapterSlots:
    def __init__(self, device: Device, graph: Graph, dtype: torch.dtype, slots: int) -> None:
        def zeros(rows: int, inputs: int) -> Projections:
            data = torch.zeros((1 + slots, rows, inputs), dtype=dtype, device=device.place)
            return Projections(Stack(data, rows, inputs, dtype))

        self._slots = slots
        self.matrices = {
            node: (zeros(padded_rank(node), node.x.width), zeros(node.width, padded_rank(node)))
            for node in graph.nodes
            if isinstance(node, ops.Lora)
        }

    def load(self, slot: int, adapter: Mapping[int, LowRank]) -> None:
        """Overwrite a slot. The copies queue behind the steps that still read its old adapter."""
        for node, stacks in self.matrices.items():
            a, b = (each.stack.data[slot].zero_() for each in stacks)
            if own := adapter.get(node.target):
                a[: len(own.a)] = torch.tensor(own.a)
                b[:, : len(own.a)] = torch.tensor(own.b[node.first_output :][: node.width])

    def routing(self, device: Device, slots: Tensor) -> Routing:
        """Group a step's rows by their slots."""
        routes = torch.stack([slots, torch.ones_like(slots)], 1)  # one choice, and its weight
        return experts.gather(device, routes, None, 1 + self._slots)._replace(is_balanced=False)
