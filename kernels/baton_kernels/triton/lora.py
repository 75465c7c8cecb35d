"""LoRA adapters on a GPU. They run on the matmul of experts: a row is routed to the slot of its adapter.

Slot 0 holds zeros, as does the rest of a matrix beyond an adapter's rank. Adding zeros changes no bit.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from baton_kernels import ops
from baton_kernels.adapter_parts import LoraSite, lora_sites
from baton_kernels.backend import AdapterPart
from baton_kernels.graph import Graph
from baton_kernels.triton import experts
from baton_kernels.triton.device import Device
from baton_kernels.triton.matmul import Projections, Routing
from baton_kernels.triton.matrices import Stack
from baton_kernels.triton.replaced import ReplacedRows
from baton_kernels.triton.sizes import padded_rank


class LoraStacks:
    """A matmul's A and B for every slot, and within a slot for each of its experts, if it has any.

    A gate's rows of A are above the up projection's, and their rows of B alternate, as in their matmul.
    """

    def __init__(self, device: Device, sites: Sequence[LoraSite], dtype: torch.dtype, slots: int) -> None:
        def zeros(rows: int, inputs: int) -> Projections:
            data = torch.zeros(((1 + slots) * len(sites), rows, inputs), dtype=dtype, device=device.place)
            return Projections(Stack(data, rows, inputs, dtype))

        self._sites, site = sites, sites[0]
        self.a = zeros(padded_rank(site), site.inputs)
        self.b = zeros(len(site.targets) * site.outputs, padded_rank(site))

    def load(self, slot: int, adapter: Mapping[int, AdapterPart]) -> None:
        count = len(self._sites)
        places = [each.stack.data[slot * count : (slot + 1) * count] for each in (self.a, self.b)]
        a, b = (np.zeros(place.shape, np.float32) for place in places)
        for expert, site in enumerate(self._sites):
            start = 0
            for index, own in enumerate(site.share(adapter)):
                if own:
                    rows = slice(start, start := start + len(own.a))
                    a[expert, rows], b[expert, index :: len(site.targets), rows] = own
        for place, values in zip(places, (a, b), strict=True):
            place.copy_(torch.from_numpy(values))


class TritonAdapterSlots:
    def __init__(self, device: Device, graph: Graph, dtype: torch.dtype, slots: int) -> None:
        self._slots = slots
        self.stacks: dict[ops.Node, list[LoraStacks]] = {}  # for each of a node's matmuls
        for node in graph.nodes:
            if sites := lora_sites(node):
                matmuls = [sites[::2], sites[1::2]] if isinstance(node, ops.Experts) else [sites]
                self.stacks[node] = [LoraStacks(device, own, dtype, slots) for own in matmuls]
        self.replaced = {
            node: ReplacedRows(device, node, dtype, slots)
            for node in graph.nodes
            if isinstance(node, ops.Replaced)
        }

    def load(self, slot: int, adapter: Mapping[int, AdapterPart]) -> None:
        """Overwrite a slot. The copies queue behind the steps that still read its old adapter."""
        for stacks in self.stacks.values():
            for each in stacks:
                each.load(slot, adapter)
        for rows in self.replaced.values():
            rows.load(slot, adapter)

    def routing(self, device: Device, slots: Tensor) -> Routing:
        """Group a step's rows by their slots. A row whose slot is negative is in no group."""
        routes = torch.stack([slots, torch.ones_like(slots)], 1)  # one choice, and its weight
        return experts.gather(device, routes, None, 1 + self._slots)._replace(is_balanced=False)

    def expert_routing(
        self, device: Device, slots: Tensor, routes: Tensor, owners: Tensor | None, count: int
    ) -> Routing:
        """Group the choices in `routes` by their row's slot, and then by which of `count` experts."""
        return experts.gather(device, routes + count * slots[:, None], owners, (1 + self._slots) * count)
