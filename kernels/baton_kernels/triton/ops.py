"""Lowers the graph's nodes to kernel launches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from baton_kernels import ops
from baton_kernels.backend import Ranks
from baton_kernels.graph import Graph
from baton_kernels.ops import Activation, Node, Projection, RMSNorm, RopeTable
from baton_kernels.triton import attention, cache_write, experts, matrices, recurrent
from baton_kernels.triton.batch import DeviceBatch
from baton_kernels.triton.cache import DevicePool
from baton_kernels.triton.device import Device
from baton_kernels.triton.elementwise import LOG2E, contiguous, elementwise
from baton_kernels.triton.embedding import embed
from baton_kernels.triton.matmul import Projections, Routing, matmul
from baton_kernels.triton.matrices import Stack
from baton_kernels.triton.norm import rms_norm
from baton_kernels.triton.tiles import choose_tile
from baton_kernels.weights import Weight, constant


def _output_types(graph: Graph, dtype: torch.dtype) -> dict[Node, torch.dtype]:
    """Choose each node's output type: a matmul's input type if only such matmuls read it, or float32."""
    wanted = defaultdict[Node, set[torch.dtype]](set)
    for node in graph.nodes:
        for name, source in node.inputs.items():
            if isinstance(node, ops.Linear) and name == "x" and node.norm is None:
                wanted[source].add(matrices.product_type(node.projection.weight, dtype))
            else:
                wanted[source].add(torch.float32)
    return {node: wanted[node].pop() if len(wanted[node]) == 1 else torch.float32 for node in graph.nodes}


class DeviceModel:
    """A fused graph on a device. Each weight is copied to the device when it is first used."""

    def __init__(
        self, device: Device, graph: Graph, dtype: torch.dtype, pool: DevicePool, ranks: Ranks | None
    ) -> None:
        self.ranks = ranks
        self.device = device
        self.graph = graph
        self.dtype = dtype
        self.pool = pool
        self.output_types = _output_types(graph, dtype)
        self.tiling = attention.tiling(
            device, [node for node in graph.nodes if isinstance(node, ops.Attention)], dtype
        )
        self.rope_tables = {
            table: torch.tensor(
                [(*regime.frequencies, regime.factor) for regime in table.rotations], device=device.place
            )
            for table in graph.rope_tables
        }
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
                self._projections[node] = [self._stacked(gate, up), self._stacked(down)]
        return self._projections[node]


class StepLauncher:
    def __init__(self, device: Device, model: DeviceModel, batch: DeviceBatch) -> None:
        self._model = model
        self._device = device.for_step(batch.size.rows)
        self._batch = batch
        self._angles: dict[RopeTable | None, Tensor | None] = {None: None} | {
            table: cache_write.angles(self._device, batch, rotations)
            for table, rotations in model.rope_tables.items()
        }

    def _normed(self, x: Tensor, norm: RMSNorm | None, dtype: torch.dtype = torch.float32) -> Tensor:
        return x if norm is None else rms_norm(self._device, x, norm, self._model.tensor(norm.weight), dtype)

    def _matmul(
        self, x: Tensor, weights: Projections, dtype: torch.dtype, activation: Activation | None = None,
        residual: Tensor | None = None, routing: Routing | None = None,
    ) -> Tensor:  # fmt: skip
        rows = 1 if self._batch.size.one_tile else routing.mean_rows if routing else len(x)
        tile = choose_tile(self._device, weights.stack, rows)
        return matmul(
            self._device, x, weights, tile, dtype, activation=activation, residual=residual, routing=routing,
            owners=self._batch.owners,
        )  # fmt: skip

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

    def compute(self, node: Node, values: Mapping[Node, Tensor]) -> Tensor:
        model, device, batch = self._model, self._device, self._batch
        dtype, place = model.output_types[node], model.graph.cache_layers

        def given(optional: Node | None) -> Tensor | None:
            return None if optional is None else values[optional]

        match node:
            case ops.Embed(table):
                return embed(device, batch.tokens, model.stack([table]))
            case ops.Norm(x, norm):
                return self._normed(values[x], norm, dtype)
            case ops.Linear(x, _, norm, _, activation, residual):
                (linear,) = model.projections(node)
                normed = self._normed(values[x], norm, linear.stack.dtype)
                return self._matmul(normed, linear, dtype, activation, given(residual))
            case ops.HeadLinear(x, heads):
                return self._matmul(values[x], Projections(model.stack(heads)), dtype)
            case ops.Glu(x, y, activation):
                return elementwise(device, "glu", values[x], values[y], setting=activation, dtype=dtype)
            case ops.Add(x, y):
                return elementwise(device, "add", values[x], values[y])
            case ops.Mul(x):
                return elementwise(device, "mul", values[x], number=model.factors[node])
            case ops.MulByPosition(x, beta, period):
                return elementwise(
                    device, "by_position", values[x], batch.positions, number=beta, setting=period
                )
            case ops.Softcap(x, cap):
                return elementwise(device, "softcap", values[x], number=cap)
            case ops.Slice(x, start, stop):
                return values[x][:, start:stop]
            case ops.Concat(x, y, heads):
                return torch.cat(
                    [torch.unflatten(values[half], 1, (heads, -1)) for half in (x, y)], 2
                ).flatten(1)
            case ops.Rope(x, rope, head_size):
                return cache_write.rope(device, values[x], self._angles[rope], head_size, torch.float32)
            case ops.CacheWrite(k, v, _, norm, rope):
                layer, keys = model.pool.layer(*place[node]), self._normed(values[k], norm)
                cache_write.write(device, layer, batch, keys, values[v], self._angles[rope])
                return batch.broken  # a placeholder, since attention finds the cache by the node
            case ops.Attention(x, kv, scale, window, sinks, norm, rope):
                layer = model.pool.layer(*place[kv])
                queries = cache_write.rope(
                    device, self._normed(values[x], norm), self._angles[rope], kv.head_size, model.dtype,
                    hadamard=layer.slabs.scaled, scale=scale * LOG2E,
                )  # fmt: skip
                return attention.attend(
                    device, layer, batch, model.tiling, queries, window, model.optional(sinks), dtype
                )
            case ops.Conv(x, weight, bias, silu):
                state = model.pool.state_layer(*place[node])
                return recurrent.conv(
                    device, state, batch, values[x], model.tensor(weight), model.optional(bias), silu
                )
            case ops.Scan(x, q, k, _, dt, dt_bias, rates, gate, skip):
                return recurrent.scan(
                    device, model.pool.state_layer(*place[node]), batch, node, values[x], values[q],
                    values[k], values[dt], given(gate), model.tensor(dt_bias), model.tensor(rates),
                    model.optional(skip),
                )  # fmt: skip
            case ops.Route(x):
                vectors = map(model.optional, (node.selection_bias, node.scales))
                return experts.route(device, node, contiguous(device, values[x]), *vectors)
            case ops.Experts(x, route, _, _, onto):
                return self._experts(node, values[x], values[route], given(onto))
            case ops.AllGather(x, shares):
                return self._all_gather(values[x], shares)
            case ops.Outputs(x):
                rows = contiguous(device, values[x])
                return embed(device, batch.outputs, Stack(rows[None], len(rows), x.width, rows.dtype))
        raise NotImplementedError(type(node))
