"""Lowers to kernel launches the nodes that only language models have: the cache, experts, adapters, ranks."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton_kernels import ops
from baton_kernels.backend import Ranks
from baton_kernels.graph import Graph
from baton_kernels.ops import Node, RopeTable
from baton_kernels.triton import attention, cache_write, experts, lora, recurrent
from baton_kernels.triton.batch import DeviceBatch, padded
from baton_kernels.triton.cache import DevicePool
from baton_kernels.triton.device import Device
from baton_kernels.triton.elementwise import LOG2E, contiguous, elementwise
from baton_kernels.triton.embedding import embed
from baton_kernels.triton.matmul import Projections, Routing
from baton_kernels.triton.matrices import Stack
from baton_kernels.triton.model import DeviceModel
from baton_kernels.triton.ops import Launcher, given


class DecoderModel(DeviceModel):
    """A language model on a device, with its KV pool and its slots for adapters."""

    def __init__(
        self, device: Device, graph: Graph, dtype: torch.dtype, pool: DevicePool, ranks: Ranks | None = None,
        adapter_slots: int = 0, max_rows: int = 0,
    ) -> None:  # fmt: skip
        super().__init__(device, graph, dtype)
        self.pool = pool
        self.ranks = ranks
        self.adapters = lora.TritonAdapterSlots(device, graph, dtype, adapter_slots)
        # An image's embeddings wait here, each in its row of the step, where a CUDA graph can find them.
        self.image_rows = torch.zeros((padded(max_rows), graph.image_width), device=device.place)
        self.tiling = attention.tiling(
            device, [node for node in graph.nodes if isinstance(node, ops.Attention)], dtype
        )


class DecoderLauncher(Launcher):
    def __init__(self, device: Device, model: DecoderModel, batch: DeviceBatch) -> None:
        rows = batch.positions, batch.rotations, batch.owners, batch.axis_positions
        super().__init__(device, model, batch.size, batch.tokens[None], *rows)
        self._model = model
        self._batch = batch
        self._adapter_routings: dict[bool, Routing] = {}  # keyed by whether only the output rows are left

    def _angles_of(self, rope: RopeTable | None) -> Tensor | None:
        return None if rope is None else self._angles[rope]

    def _all_gather(self, shard: Tensor, shares: Sequence[int]) -> Tensor:
        assert self._model.ranks
        parts = self._model.ranks.stack(pad(shard, (0, max(shares) - shard.shape[1])).contiguous())
        return torch.cat([part[:, :share] for part, share in zip(parts, shares, strict=True)], 1)

    def _slots(self, node: Node) -> Tensor:
        """Return the adapter's slot for each of a node's rows."""
        batch = self._batch
        return batch.adapters[batch.outputs] if node in self._model.graph.per_output else batch.adapters

    def _experts(self, node: ops.Experts, x: Tensor, routes: Tensor, onto: Tensor | None) -> Tensor:
        device, (gate_up, down) = self._device, self._model.projections(node)
        owners = None if node in self._model.graph.per_output else self._batch.owners
        routing, dtype = experts.gather(device, routes, owners, len(node.experts)), down.stack.dtype
        if loras := self._model.adapters.stacks.get(node):
            slots, count = self._slots(node), len(node.experts)
            by_slot = self._model.adapters.expert_routing(device, slots, routes, owners, count)
            # The adapter comes before the activation, which therefore cannot be fused.
            ungated = gate_up._replace(stack=gate_up.stack._replace(gated=False))
            both = self._add_lora(
                x, loras[0], by_slot, self._matmul(x, ungated, torch.float32, routing=routing)
            )
            gate, up = (both if gate_up.is_self_gated else both[:, at::2].contiguous() for at in (0, 1))
            hidden = elementwise(device, "glu", gate, up, setting=node.activation, dtype=torch.float32)
        else:
            hidden = self._matmul(x, gate_up, dtype, node.activation, routing=routing)
        if node.hidden_shares:
            hidden = self._all_gather(hidden, node.hidden_shares)
        outputs = self._matmul(hidden, down, torch.float32, routing=routing._replace(slots_per_input=1))
        if loras:
            outputs = self._add_lora(hidden, loras[1], by_slot._replace(slots_per_input=1), outputs)
        return experts.combine(device, outputs, routes, None if onto is None else contiguous(device, onto))

    def _add_lora(
        self, x: Tensor, stacks: lora.LoraStacks, routing: Routing, onto: Tensor,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:  # fmt: skip
        low = self._matmul(x, stacks.a, self._model.dtype, routing=routing)
        return self._matmul(low, stacks.b, dtype, residual=onto, routing=routing._replace(slots_per_input=1))

    def _lora(self, node: ops.Lora, x: Tensor, onto: Tensor) -> Tensor:
        adapters, per_output = self._model.adapters, node in self._model.graph.per_output
        if per_output not in self._adapter_routings:
            self._adapter_routings[per_output] = adapters.routing(self._device, self._slots(node))
        (stacks,), routing = adapters.stacks[node], self._adapter_routings[per_output]
        return self._add_lora(x, stacks, routing, onto, self._model.output_types[node])

    def _replaced(self, node: ops.Replaced, values: Mapping[Node, Tensor]) -> Tensor:
        device, adapters, x, slots = self._device, self._model.adapters, values[node.x], self._slots(node)
        rows = adapters.replaced[node]
        match node:
            case ops.ReplacedScale(weight=weight):
                return rows.scale(x, slots, self._model.tensor(weight))
            case ops.ReplacedLogits(onto=onto):
                routing = adapters.routing(device, rows.used_slots[slots])
                own_logits = self._matmul(x, Projections(rows.stack), torch.float32, routing=routing)
                return rows.logits(device, values[onto], slots, own_logits)
        return rows.embeddings(device, x, slots, self._batch.tokens)

    def compute(self, node: Node, values: Mapping[Node, Tensor]) -> Tensor:
        model, device, batch = self._model, self._device, self._batch
        dtype, place = model.output_types[node], model.graph.cache_layers
        match node:
            case ops.Splice(x):
                is_image = batch.image_rows_left[:, None] > 0
                return torch.where(is_image, model.image_rows[: batch.size.rows], values[x])
            case ops.CacheWrite(k, v, _, norm, rope):
                layer, keys = model.pool.layer(*place[node]), self._normed(values[k], norm)
                cache_write.write(device, layer, batch, keys, values[v], self._angles_of(rope))
                return batch.broken  # a placeholder, since attention finds the cache by the node
            case ops.Attention(x, kv, scale, window, sinks, sees_whole_images, norm, rope):
                layer = model.pool.layer(*place[kv])
                queries = cache_write.rope(
                    device, self._normed(values[x], norm), self._angles_of(rope), kv.head_size, model.dtype,
                    hadamard=layer.slabs.scaled, scale=scale * LOG2E,
                )  # fmt: skip
                return attention.attend(
                    device, layer, batch, model.tiling, queries, window, model.optional(sinks), dtype,
                    sees_whole_images,
                )  # fmt: skip
            case ops.Conv(x, weight, bias, silu):
                state = model.pool.state_layer(*place[node])
                return recurrent.conv(
                    device, state, batch, values[x], model.tensor(weight), model.optional(bias), silu
                )
            case ops.Scan(x, q, k, _, dt, dt_bias, rates, gate, skip):
                return recurrent.scan(
                    device, model.pool.state_layer(*place[node]), batch, node, values[x], values[q],
                    values[k], values[dt], given(values, gate), model.tensor(dt_bias),
                    model.tensor(rates), model.optional(skip),
                )  # fmt: skip
            case ops.Route(x):
                vectors = map(model.optional, (node.selection_bias, node.scales))
                return experts.route(device, node, contiguous(device, values[x]), *vectors)
            case ops.Experts(x, route, _, _, onto):
                return self._experts(node, values[x], values[route], given(values, onto))
            case ops.Lora(x, onto):
                return self._lora(node, values[x], values[onto])
            case ops.Replaced():
                return self._replaced(node, values)
            case ops.AllGather(x, shares):
                return self._all_gather(values[x], shares)
            case ops.Outputs(x):
                rows = contiguous(device, values[x])
                return embed(device, batch.outputs, Stack(rows[None], len(rows), x.width, rows.dtype))
        return super().compute(node, values)
