"""The nodes of one step, as launches. What only feeds a matmul is kept in the weights' type."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from baton_kernels import ops
from baton_kernels.graph import Graph
from baton_kernels.ops import Node, RMSNorm, RopeTable
from baton_kernels.triton import attention, cache_write, elementwise, experts, matmul
from baton_kernels.triton.batch import Batch
from baton_kernels.triton.cache import Pool
from baton_kernels.triton.device import DTYPES, Device
from baton_kernels.weights import Weight

_SLICE_VALUES = 1 << 24  # copied at a time, so that the host needs little memory whatever the model


class Model:
    """A fused graph on a device. Each weight is copied there when it is first asked for."""

    def __init__(self, device: Device, graph: Graph, dtype: torch.dtype, pool: Pool) -> None:
        self.device = device
        self.graph = graph
        self.dtype = dtype
        self.pool = pool
        self.rope_tables = {
            table: torch.tensor(
                [(*each.frequencies, each.factor) for each in table.rotations], device=device.place
            )
            for table in graph.rope_tables
        }
        self.factors = {
            node: node.factor.read().item() if isinstance(node.factor, Weight) else node.factor
            for node in graph.nodes
            if isinstance(node, ops.Mul)
        }
        self._stacks: dict[tuple[Weight, ...], Tensor] = {}

    def stack(self, weights: Sequence[Weight]) -> Tensor:
        key = tuple(weights)
        if (stack := self._stacks.get(key)) is None:
            dtype, height = (
                DTYPES[str(key[0].encoding or "float32")],
                max(1, _SLICE_VALUES // key[0].shape[-1]),
            )
            stack = torch.empty((len(key), *key[0].shape), dtype=dtype, device=self.device.place)
            for tensor, weight in zip(stack, key, strict=True):
                for start in range(0, len(weight), height):
                    tensor[start : start + height] = torch.tensor(weight.read(start, start + height))
            self._stacks[key] = stack
        return stack

    def tensor(self, weight: Weight) -> Tensor:
        return self.stack([weight])[0]

    def optional(self, weight: Weight | None) -> Tensor | None:
        return None if weight is None else self.tensor(weight)


class Step:
    def __init__(self, model: Model, batch: Batch) -> None:
        self._model = model
        self._device = model.device
        self._batch = batch
        self._angles: dict[RopeTable | None, Tensor | None] = {None: None} | {
            table: cache_write.angles(model.device, batch, rotations)
            for table, rotations in model.rope_tables.items()
        }

    def _normed(self, x: Tensor, norm: RMSNorm | None, dtype: torch.dtype = torch.float32) -> Tensor:
        if norm is None:
            return x if x.dtype == dtype else matmul.rms_norm(self._device, x, None, 0.0, dtype)
        return matmul.rms_norm(self._device, x, self._model.tensor(norm.weight), norm.eps, dtype)

    def compute(self, node: Node, values: Mapping[Node, Tensor]) -> Tensor:
        model, device, batch = self._model, self._device, self._batch
        match node:
            case ops.Embed(table):
                return matmul.embed(device, batch.tokens, model.tensor(table))
            case ops.Norm(x, norm):
                return self._normed(values[x], norm)
            case ops.Linear(x, projection, norm, up, _, residual):
                weight = model.tensor(projection.weight)
                return matmul.matmul(
                    device,
                    self._normed(values[x], norm, weight.dtype).contiguous(),
                    weight,
                    up=None if up is None else model.tensor(up.weight),
                    bias=model.optional(projection.bias),
                    residual=None if residual is None else values[residual].contiguous(),
                )
            case ops.Add(x, y):
                return elementwise.scale_add(device, values[x], 1.0, values[y])
            case ops.Mul(x):
                return elementwise.scale_add(device, values[x], model.factors[node], None)
            case ops.Slice(x, start, stop):
                return values[x][:, start:stop]
            case ops.Rope(x, rope, head_size):
                return cache_write.rope(device, values[x], self._angles[rope], head_size, torch.float32)
            case ops.CacheWrite(k, v, _, norm, rope):
                layer = model.pool.layer(*model.graph.cache_layers[node])
                cache_write.write(
                    device, layer, batch, self._normed(values[k], norm), values[v], self._angles[rope]
                )
                return values[v]  # never read: attention finds the layer by its node
            case ops.Attention(x, kv, scale, window, _, norm, rope):
                layer = model.pool.layer(*model.graph.cache_layers[kv])
                queries = cache_write.rope(
                    device, self._normed(values[x], norm), self._angles[rope], kv.head_size, model.dtype,
                    spread=layer.shape.scaled, scale=scale * attention.LOG2E,
                )  # fmt: skip
                return attention.attend(device, layer, batch, queries, window)
            case ops.Route(x, top_k, scoring, normalize, selection_bias):
                bias = model.optional(selection_bias)
                return experts.route(device, values[x], top_k, bias, scoring == "sigmoid", normalize)
            case ops.Experts(x, route, each, _, onto):
                stacks = [
                    model.stack([getattr(one, name).weight for one in each])
                    for name in ("gate", "up", "down")
                ]
                inputs = self._normed(values[x], None, stacks[0].dtype).contiguous()
                return experts.mix(
                    device, inputs, values[route], stacks, None if onto is None else values[onto]
                )
            case ops.Outputs(x):
                return matmul.rms_norm(device, values[x], None, 0.0, torch.float32, batch.outputs)
        raise NotImplementedError(type(node))
