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
from baton_kernels.triton.elementwise import LOG2E, contiguous
from baton_kernels.triton.embedding import embed
from baton_kernels.triton.matmul import Routing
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
        self.adapters = lora.AdapterSlots(device, graph, dtype, adapter_slots)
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

    def _experts(self, node: ops.Experts, x: Tensor, routes: Tensor, onto: Tensor | None) -> Tensor:
        device, (gate_up, down) = self._device, self._model.projections(node)
        owners = None if node in self._model.graph.per_output else self._batch.owners
        routing, dtype = experts.gather(device, routes, owners, len(node.experts)), down.stack.dtype
        hidden = self._matmul(x, gate_up, dtype, node.activation, routing=routing)
        if node.hidden_shares:
            hidden = self._all_gather(hidden, node.hidden_shares)
        outputs = self._matmul(hidden, down, torch.float32, routing=routing._replace(slots_per_input=1))
        return experts.combine(device, outputs, routes, None if onto is None else contiguous(device, onto))

    def _lora(self, node: ops.Lora, x: Tensor, onto: Tensor) -> Tensor:
        adapters, batch, per_output = self._model.adapters, self._batch, node in self._model.graph.per_output
        if per_output not in self._adapter_routings:
            slots = batch.adapters[batch.outputs] if per_output else batch.adapters
            self._adapter_routings[per_output] = adapters.routing(self._device, slots)
        routing, (a, b) = self._adapter_routings[per_output], adapters.matrices[node]
        low = self._matmul(x, a, self._model.dtype, routing=routing)
        return self._matmul(low, b, self._model.output_types[node], residual=onto, routing=routing)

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
            case ops.AllGather(x, shares):
                return self._all_gather(values[x], shares)
            case ops.Outputs(x):
                rows = contiguous(device, values[x])
                return embed(device, batch.outputs, Stack(rows[None], len(rows), x.width, rows.dtype))
        return super().compute(node, values)
