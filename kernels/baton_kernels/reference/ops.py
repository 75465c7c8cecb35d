"""The definition of each op, in torch. Matmul operands and KV are rounded as the real kernels round them."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, pad, silu, softplus

from baton_kernels import ops
from baton_kernels.adapter_parts import low_rank_for, replacement_for
from baton_kernels.backend import AdapterPart
from baton_kernels.encoder import EncoderInputs
from baton_kernels.graph import Graph, find_fields
from baton_kernels.groups import Grouping
from baton_kernels.ops import Activation, Node, Projection
from baton_kernels.reference.cache import DTYPES, KVLayerView, StateLayerView, hadamard, quantize
from baton_kernels.step import ROPE_AXES, Chunk
from baton_kernels.weights import INT8_GROUP, Dtype, Floats, Weight

_GATES: Mapping[str, Callable[[Tensor], Tensor]] = MappingProxyType(
    {"silu": silu, "gelu": gelu, "relu": torch.relu, "sigmoid": torch.sigmoid, "identity": torch.clone}
)
_POOLS: Mapping[str, Callable[[Tensor], Tensor]] = MappingProxyType(
    {
        "first": lambda rows: rows[0],
        "last": lambda rows: rows[-1],
        "mean": lambda rows: rows.mean(0),
        "max": lambda rows: rows.amax(0),
        "concat": torch.flatten,
    }
)


def _hadamard_groups(x: Tensor) -> Tensor:
    return hadamard(torch.unflatten(pad(x, (0, -x.shape[1] % INT8_GROUP)), 1, (-1, INT8_GROUP)))


def _as_int8(x: Tensor, *, power_of_two: bool = False) -> Tensor:
    """Round each vector along the last axis to int8, with a scale of its own."""
    scales = (x.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    if power_of_two:
        scales = ((scales.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
    return (x * scales.reciprocal()).round() * scales


def _as_int8_activations(x: Tensor) -> Tensor:
    """Simulate W8A8's activations: a Hadamard transform, then int8 with one scale for each row."""
    return _as_int8(_hadamard_groups(x).flatten(1))


def _as_int8_strips(x: Tensor, grouping: Grouping) -> Tensor:
    """Simulate the activations of group-quantized weights: int8 with one scale for each 32 values."""
    strips = torch.unflatten(pad(x, (0, -x.shape[1] % 32)), 1, (-1, 32))
    return _as_int8(strips, power_of_two=grouping.scales in ("int8", "uint4")).flatten(1)[:, : x.shape[1]]


def _rounded(weight: Weight) -> Tensor:
    values = torch.tensor(weight.read()).contiguous()  # or a transposed source would be summed otherwise
    if isinstance(weight.encoding, Grouping):
        return values
    if weight.encoding != "int8":
        return values.to(DTYPES[weight.encoding or "float32"]).float()
    codes, scales = quantize(_hadamard_groups(values), torch.int8)
    return (codes * scales[..., None]).flatten(1)


class Weights(dict[Weight, Tensor]):
    @classmethod
    def of(cls, graph: Graph) -> "Weights":
        return cls({each: _rounded(each) for node in graph.nodes for each in find_fields(Weight, node)})

    def project(self, x: Tensor, projection: Projection) -> Tensor:
        encoding = projection.weight.encoding or "float32"
        if isinstance(encoding, Grouping):
            x = _as_int8_strips(x, encoding)
        else:
            x = _as_int8_activations(x) if encoding == "int8" else x.to(DTYPES[encoding]).float()
        y = x @ self[projection.weight].T
        return y if projection.bias is None else y + self[projection.bias]


def _glu(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation.kind == "clamped":
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * (activation.alpha * gate).sigmoid() * (up + 1)
    if activation.kind == "gelu_tanh":
        return gelu(gate, approximate="tanh") * up
    return _GATES[activation.kind](gate) * up


class StepEvaluator:
    """Computes the nodes of one step, as the callback of `Graph.evaluate`."""

    def __init__(
        self,
        weights: Weights,
        layers: Mapping[Node, KVLayerView],
        states: Mapping[Node, StateLayerView],
        chunks: Sequence[Chunk],
        has_int8_queries: bool = False,
        hidden_states: Sequence[Floats] = (),
        *,
        dtype: Dtype = "float32",
        adapters: Mapping[int, Mapping[int, AdapterPart]] = MappingProxyType({}),
        ids: Tensor | None = None,
    ) -> None:
        """`adapters` has each slot's matrices. `ids` is [column, row], and by default only the tokens."""
        self._dtype = DTYPES[dtype]
        self._adapters = adapters
        self._ids = torch.tensor([[token for own in chunks for token in own.tokens]]) if ids is None else ids
        self._axis_positions = torch.cat(list(map(_axis_positions, chunks)), 1) if ids is None else ids
        self._hidden_states = hidden_states
        self._has_int8_queries = has_int8_queries
        self._states = states
        self._weights = weights
        self._layers = layers
        self._chunks = chunks
        self._positions = [chunk.position + torch.arange(len(chunk.tokens)) for chunk in chunks]
        self.broken = [False] * len(chunks)

    @classmethod
    def for_encoder(cls, weights: Weights, inputs: EncoderInputs, dtype: Dtype) -> Self:
        chunks = [Chunk(range(length), 0, ()) for length in inputs.lengths.tolist()]
        rows = () if inputs.hidden_states is None else list(inputs.hidden_states)
        return cls(weights, {}, {}, chunks, hidden_states=rows, dtype=dtype, ids=torch.tensor(inputs.ids))

    def _rounded(self, x: Tensor) -> Tensor:
        return x.to(self._dtype).float()

    def _by_chunk(self, x: Tensor) -> list[tuple[Chunk, Tensor, Tensor]]:
        """Split a step's rows by chunk, into tuples of the chunk, its positions and its rows."""
        parts = torch.split(x, [len(chunk.tokens) for chunk in self._chunks])
        return list(zip(self._chunks, self._positions, parts, strict=True))

    def compute(self, node: Node, values: Mapping[Node, Tensor]) -> Tensor:
        weights = self._weights
        match node:
            case ops.Embed(table, column):
                return weights[table][self._ids[column]]
            case ops.HiddenStates():
                return torch.stack([torch.tensor(row) for row in self._hidden_states])
            case ops.Splice(x):
                return torch.cat([_spliced(chunk, rows) for chunk, _, rows in self._by_chunk(values[x])])
            case ops.Norm(x, norm):
                runs = torch.unflatten(values[x], 1, (-1, norm.size))
                squares = runs.square().sum(-1, keepdim=True) / norm.size + norm.eps
                rms = squares.double().sqrt().float()  # torch's float32 root may be off by a bit
                weight = weights[norm.weight].repeat(x.width // len(norm.weight))
                return (runs * rms.reciprocal()).flatten(1) * weight
            case ops.LayerNorm(x, scales, bias, eps):
                shifts = None if bias is None else weights[bias]
                return layer_norm(values[x], [x.width], weights[scales], shifts, eps)
            case ops.Linear(x, projection):
                return weights.project(values[x], projection)
            case ops.Lora(x, onto):
                return self._lora(node.lora, values[x], values[onto], self._slots(len(values[x])))
            case ops.Replaced():
                return self._replaced(node, values)
            case ops.HeadLinear(x, matrices):
                heads = zip(values[x].chunk(len(matrices), 1), matrices, strict=True)
                return torch.cat([weights.project(head, Projection(own)) for head, own in heads], 1)
            case ops.Concat(x, y, count):
                parts = [torch.unflatten(values[each], 1, (count, -1)) for each in (x, y)]
                return torch.cat(parts, 2).flatten(1)
            case ops.Conv(x):
                return torch.cat([self._conv(node, c, rows) for c, _, rows in self._by_chunk(values[x])])
            case ops.Scan():
                operands = torch.cat([values[each] for each in node.inputs.values()], 1)
                return torch.cat([self._scan(node, c, rows) for c, _, rows in self._by_chunk(operands)])
            case ops.Glu(x, up, activation):
                return _glu(values[x], values[up], activation)
            case ops.Activate(x, activation):
                return _glu(values[x], torch.ones(()), activation)
            case ops.Clamp(x, low, high):
                return values[x].clamp(low, high)
            case ops.Add(x, y):
                return values[x] + values[y]
            case ops.Mul(x, factor):
                return values[x] * (weights[factor] if isinstance(factor, Weight) else factor)
            case ops.MulByPosition(x, beta, period):
                return values[x] * (1 + beta * (torch.cat(self._positions) // period).log1p())[:, None]
            case ops.Softcap(x, cap):
                return cap * (values[x] / cap).tanh()
            case ops.Slice(x, start, stop):
                return values[x][:, start:stop]
            case ops.Rope(x):
                axes = list(node.table.axes)
                positions = self._axis_positions[axes].T if axes else torch.cat(self._positions)[:, None]
                chunks = zip(self._by_chunk(positions), self._by_chunk(values[x]), strict=True)
                return torch.cat([_rope(node, chunk, own, rows) for (chunk, _, own), (_, _, rows) in chunks])
            case ops.CacheWrite(k, v):
                self._write(node, values[k], values[v])
                return torch.empty(0)
            case ops.Attention(x):
                return torch.cat([self._attend(node, *part) for part in self._by_chunk(values[x])])
            case ops.SelfAttention(x, k, v):
                qkv = self._rounded(torch.cat([values[x], values[k], values[v]], 1))
                return torch.cat([self._self_attend(node, rows) for _, _, rows in self._by_chunk(qkv)])
            case ops.Route(x):
                return self._route(node, values[x])
            case ops.Experts(x, route, _, _, onto):
                return self._experts(node, values[x], values[route], None if onto is None else values[onto])
            case ops.Outputs(x):
                return torch.cat([rows[len(rows) - c.outputs :] for c, _, rows in self._by_chunk(values[x])])
            case ops.Pool(x, kind, size):
                spans = torch.split(values[x], size or [len(chunk.tokens) for chunk in self._chunks])
                return torch.stack([_POOLS[kind](span) for span in spans])
        raise NotImplementedError(type(node))

    def _slots(self, rows: int) -> Tensor:
        """Return the adapter's slot for each of a value's rows."""
        counts = [len(chunk.tokens) for chunk in self._chunks]
        if rows < sum(counts):  # only rows that need logits are left
            counts = [chunk.outputs for chunk in self._chunks]
        slots = torch.tensor([chunk.adapter for chunk in self._chunks])
        return slots.repeat_interleave(torch.tensor(counts))[:rows]

    def _lora(self, lora: ops.LoraTarget | None, x: Tensor, onto: Tensor, slots: Tensor) -> Tensor:
        out = onto.clone()
        for slot, adapter in self._adapters.items():
            if matrices := low_rank_for(adapter, lora, x.shape[1], onto.shape[1]):
                a, b = (self._rounded(torch.tensor(each)) for each in matrices)
                out[slots == slot] += self._rounded(self._rounded(x[slots == slot]) @ a.T) @ b.T
        return out

    def _replaced(self, node: ops.Replaced, values: Mapping[Node, Tensor]) -> Tensor:
        x = values[node.x]
        out, slots = values[node.inputs.get("onto", node.x)].clone(), self._slots(len(x))
        if isinstance(node, ops.ReplacedScale):
            out *= self._weights[node.weight].repeat(node.width // len(node.weight))
        for slot, adapter in self._adapters.items():
            if not (own := replacement_for(adapter, node)):
                continue
            (ids, table), (rows,) = map(torch.tensor, own), torch.where(slots == slot)
            if isinstance(node, ops.ReplacedScale):
                out[rows] = x[rows] * table.repeat(1, node.width // len(node.weight))
            elif isinstance(node, ops.ReplacedLogits):
                out[rows[:, None], ids] = self._rounded(x[rows]) @ self._rounded(table).T
            else:
                found, at = torch.where(self._ids[0, rows, None] == ids)
                out[rows[found]] = self._rounded(table[at])
        return out

    def _self_attend(self, node: ops.SelfAttention, qkv: Tensor) -> Tensor:
        heads = torch.unflatten(qkv, 1, (-1, node.head_size))
        q, k, v = torch.split(heads, [each.width // node.head_size for each in (node.x, node.k, node.v)], 1)
        k, v = (each.repeat_interleave(node.gqa, 1) for each in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * node.scale
        distance = torch.arange(len(qkv)) - torch.arange(len(qkv))[:, None]
        if node.distance_bias is not None:
            reach = node.distance_bias.shape[1] // 2
            scores += self._weights[node.distance_bias][:, reach + distance.clamp(-reach, reach)]
        hidden = (distance.abs() >= (node.window or len(qkv))) | (node.causal & (distance > 0))
        return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v).flatten(1)

    def _write(self, node: ops.CacheWrite, k: Tensor, v: Tensor) -> None:
        layer = self._layers[node]
        k, v = (torch.unflatten(x, 1, (node.heads, -1)) for x in (k, v))
        written = torch.cat([hadamard(k) if layer.shape.scaled else k, v], dim=2)
        for index, (chunk, positions, kv) in enumerate(self._by_chunk(written)):
            self.broken[index] |= not kv.isfinite().all()
            layer.write(chunk, positions, *kv.tensor_split([node.head_size], 2))

    def _conv(self, node: ops.Conv, chunk: Chunk, x: Tensor) -> Tensor:
        layer, weight = self._states[node], self._weights[node.weight]
        taps = weight.shape[1]
        inputs = torch.cat([layer.load(chunk, taps - 1, node.width), x])
        for done, _ in chunk.saves:
            layer.save(chunk, done, inputs[done : done + taps - 1])
        sums = (inputs.unfold(0, taps, 1) * weight).sum(-1)
        sums = sums if node.bias is None else sums + self._weights[node.bias]
        return silu(sums) if node.silu else sums

    def _scan(self, node: ops.Scan, chunk: Chunk, operands: Tensor) -> Tensor:
        layer, weights, heads = self._states[node], self._weights, torch.arange(node.heads)
        state = layer.load(chunk, node.heads, node.key_size, node.width // node.heads)
        key_heads = node.k.width // node.key_size
        shared, rows = heads % key_heads if node.tiled else heads // (node.heads // key_heads), []
        for done, row in enumerate(operands, 1):
            x, q, k, dt, *beta = torch.split(row, [each.width for each in node.inputs.values()])
            x, q, k = x.view(node.heads, 1, -1), *(each.view(key_heads, -1, 1)[shared] for each in (q, k))
            step = softplus(dt + weights[node.dt_bias])
            state = state * (weights[node.rates] * step).exp()[:, None, None]
            new = x - (k * state).sum(1, keepdim=True) if beta else x
            state = state + k * new * (beta[0].sigmoid() if beta else step)[:, None, None]
            layer.save(chunk, done, state)
            out = (q * state).sum(1)
            rows.append(out if node.skip is None else out + weights[node.skip][:, None] * x[:, 0])
        return torch.stack(rows).flatten(1)

    def _attend(self, node: ops.Attention, chunk: Chunk, positions: Tensor, q: Tensor) -> Tensor:
        first = max(0, chunk.position - node.window + 1) if node.window else 0
        layer, keys = self._layers[node.kv], torch.arange(first, chunk.position + len(q))
        k, v = layer.read(chunk, keys)
        q = torch.unflatten(q, 1, (node.kv.heads, node.gqa, -1))
        q = hadamard(q) if layer.shape.scaled else q
        scores = torch.einsum("qhgd,khd->hgqk", _as_int8(q) if self._has_int8_queries else q, k) * node.scale
        age, last_seen = positions[:, None] - keys, positions.clone()
        for at, rows in chunk.images if node.sees_whole_images else ():
            last_seen[at : at + len(rows)] = positions[at + len(rows) - 1]
        scores.masked_fill_((keys > last_seen[:, None]) | (age >= (node.window or len(keys))), -torch.inf)
        if node.sinks is not None:
            sinks = self._weights[node.sinks].view(-1, node.gqa, 1, 1).expand(-1, -1, len(q), 1)
            scores = torch.cat([scores, sinks], dim=-1)
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(keys)], v).flatten(1)

    def _route(self, node: ops.Route, logits: Tensor) -> Tensor:
        scores = logits.sigmoid() if node.scoring == "sigmoid" else logits.softmax(1)
        ranks = scores if node.scoring == "sigmoid" else logits
        ranks = ranks if node.selection_bias is None else ranks + self._weights[node.selection_bias]
        if node.top_groups < node.groups:
            grouped = torch.unflatten(ranks, 1, (node.groups, -1))
            order = grouped.topk(2).values.sum(2).sort(descending=True, stable=True).indices
            excluded = order.argsort() >= node.top_groups
            ranks = grouped.masked_fill(excluded[..., None], -torch.inf).flatten(1)
        chosen = ranks.sort(descending=True, stable=True).indices[:, : node.top_k].sort().values
        shares = scores.gather(1, chosen)
        shares = shares / shares.sum(1, keepdim=True) if node.normalize else shares
        shares = shares if node.scales is None else shares * self._weights[node.scales][chosen]
        return torch.cat([chosen.float(), shares], dim=1)

    def _experts(self, node: ops.Experts, x: Tensor, route: Tensor, onto: Tensor | None) -> Tensor:
        out = torch.zeros_like(x) if onto is None else onto.clone()
        (chosen, shares), slots = route.chunk(2, dim=1), self._slots(len(x))

        def project(inputs: Tensor, projection: Projection, rows: Tensor) -> Tensor:
            return self._lora(projection.lora, inputs, self._weights.project(inputs, projection), slots[rows])

        for index in sorted(set(chosen.int().flatten().tolist())):
            expert, (rows, choices) = node.experts[index], torch.where(chosen == index)
            gate, up = project(x[rows], expert.gate, rows), project(x[rows], expert.up or expert.gate, rows)
            hidden = _glu(gate, up, node.activation)
            out[rows] += project(hidden, expert.down, rows) * shares[rows, choices, None]
        return out


def _spliced(chunk: Chunk, x: Tensor) -> Tensor:
    x = x.clone()
    for at, rows in chunk.images:
        x[at : at + len(rows)] = torch.tensor(rows)
    return x


def _axis_positions(chunk: Chunk) -> Tensor:
    if chunk.rope_positions is not None:
        return torch.tensor(chunk.rope_positions)
    return (chunk.position + chunk.rope_shift + torch.arange(len(chunk.tokens))).expand(ROPE_AXES, -1)


def _rope(node: ops.Rope, chunk: Chunk, positions: Tensor, x: Tensor) -> Tensor:
    """Apply RoPE. The angle is a float32 product, as in transformers, but cos and sin use float64.

    `positions` is [row, pair], or [row, 1] if all pairs share one.
    """
    rotation, pairs = node.table.rotations[chunk.rotation], node.table.pairs
    angles = (positions[:, None].float() * torch.tensor(rotation.frequencies)).double()
    cos, sin = angles.cos().float() * rotation.factor, angles.sin().float() * rotation.factor
    x = torch.unflatten(x, 1, (-1, node.head_size))
    a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).flatten(1)
