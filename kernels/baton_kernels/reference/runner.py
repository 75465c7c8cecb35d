"""The ops in torch. Weights and the cache are rounded to their types, and all arithmetic is float32."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from baton_kernels.backend import Blueprint
from baton_kernels.cache import Bytes
from baton_kernels.ops import GROUP, Attention, Floats, Mixture, Norm, Weight
from baton_kernels.reference import sampler
from baton_kernels.reference.cache import DTYPES, Cache, quantize, spread
from baton_kernels.step import Chunk, Draw, StepResult


def _as_int8(x: Tensor, *, per_row: bool) -> Tensor:
    """Spread in groups and rounded. Activations have a scale for each row, and weights for each group."""
    groups = spread(torch.unflatten(pad(x, (0, -x.shape[1] % GROUP)), 1, (-1, GROUP)))
    codes, scales = quantize(groups.flatten(1) if per_row else groups, torch.int8)
    return (codes * scales[..., None]).flatten(1)


class _Weights(dict[Weight, Tensor]):
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __missing__(self, weight: Weight) -> Tensor:
        values = torch.tensor(weight.read())
        return self.setdefault(weight, values.to(self._dtype).float() if values.dim() == 2 else values)


class _Step:
    def __init__(
        self, blueprint: Blueprint, weights: _Weights, cache: Cache, chunks: Sequence[Chunk]
    ) -> None:
        self._rotations = blueprint.rotations
        self._quantized = blueprint.quantized
        self._weights = weights
        self._cache = cache
        self._chunks = chunks
        self._lengths = [len(chunk.tokens) for chunk in chunks]
        self.broken = [False] * len(chunks)

    def _norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return x
        runs = torch.unflatten(x, -1, (-1, len(norm.weight)))
        runs = runs * (runs.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
        return (runs * self._weights[norm.weight]).flatten(-2)

    def embed(self, table: Weight) -> Tensor:
        return self._weights[table][[token for chunk in self._chunks for token in chunk.tokens]]

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        *,
        norm: Norm | None = None,
        bias: Weight | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = self._norm(x, norm)
        if self._quantized:
            y = _as_int8(x, per_row=True) @ _as_int8(torch.tensor(weight.read()), per_row=False).T
        else:
            y = x @ self._weights[weight].T
        y = y if bias is None else y + self._weights[bias]
        return y if residual is None else y + residual

    def gated_linear(self, x: Tensor, gate: Weight, up: Weight, *, norm: Norm) -> Tensor:
        return silu(self.linear(x, gate, norm=norm)) * self.linear(x, up, norm=norm)

    def experts(self, x: Tensor, mixture: Mixture, *, norm: Norm) -> Tensor:
        scores = (self._norm(x, norm) @ torch.tensor(mixture.router.read()).T).sigmoid()  # [row, expert]
        ranked = (scores + self._weights[mixture.selection_bias]).sort(descending=True, stable=True).indices
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(1, ranked[:, : mixture.chosen], True)
        shares = scores / (scores * chosen).sum(-1, keepdim=True)
        out = x.clone()
        for expert, rows, share in zip(mixture.experts, chosen.T, shares.T, strict=True):
            hidden = self.gated_linear(x[rows], expert.gate, expert.up, norm=norm)
            out[rows] += self.linear(hidden, expert.down) * share[rows, None]
        return out

    def attention(self, qkv: Tensor, attention: Attention) -> Tensor:
        parts = enumerate(torch.split(qkv, self._lengths))
        return torch.cat([self._attend(index, part, attention) for index, part in parts])

    def _attend(self, index: int, qkv: Tensor, attention: Attention) -> Tensor:
        chunk, shape = self._chunks[index], self._cache.shape
        width = shape.heads * shape.head_size
        q, k, v = torch.split(qkv, [qkv.shape[1] - 2 * width, width, width], dim=1)
        q, k = self._norm(q, attention.query_norm), self._norm(k, attention.key_norm)
        q, k, v = (
            torch.unflatten(x, 1, (-1, shape.head_size)) for x in (q, k, v)
        )  # [token, head, head size]
        keys = torch.arange(chunk.position + len(qkv))
        positions = keys[chunk.position :]
        written = torch.stack([self._rotate(k, positions, chunk), v], dim=2)
        self.broken[index] |= not written.isfinite().all()
        self._cache.write(attention.layer, chunk.blocks, positions, written)

        k, v = self._cache.read(attention.layer, chunk.blocks, keys).unbind(2)
        q = torch.unflatten(self._rotate(q, positions, chunk), 1, (shape.heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", q, k) * shape.head_size**-0.5
        age = positions[:, None] - keys
        scores.masked_fill_((age < 0) | (age >= (attention.window or len(keys))), -torch.inf)
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).flatten(1)

    def _rotate(self, x: Tensor, positions: Tensor, chunk: Chunk) -> Tensor:
        rotation = self._rotations[chunk.rotation]
        angles = positions[:, None, None].float() * torch.tensor(rotation.frequencies)
        cos, sin, pairs = angles.cos() * rotation.factor, angles.sin() * rotation.factor, angles.shape[-1]
        a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
        x = torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)
        return spread(x) if self._cache.shape.scaled else x

    def logits(self, x: Tensor, weight: Weight, *, norm: Norm | None = None) -> Tensor:
        parts = zip(torch.split(x, self._lengths), self._chunks, strict=True)
        return self.linear(torch.cat([part[len(part) - c.outputs :] for part, c in parts]), weight, norm=norm)


class ReferenceRunner:
    device = "torch"
    layout = "rows-1"
    balanced_rows = 8

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._weights = _Weights(DTYPES[blueprint.dtype])
        self._cache = Cache(blueprint.cache, blueprint.blocks)
        self._logits = torch.empty(0)
        if blueprint.threads:
            torch.set_num_threads(blueprint.threads)

    def run(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> StepResult:
        step = _Step(self._blueprint, self._weights, self._cache, chunks)
        self._logits = self._blueprint.model(step)
        return StepResult(
            [sampler.pick(self._logits[row], draw) for row, draw in enumerate(draws)], step.broken
        )

    def logits(self, rows: int) -> Floats:
        return self._logits[:rows].numpy()

    def read_blocks(self, blocks: Sequence[int]) -> Bytes:
        return self._cache.pool[list(blocks)].numpy()

    def write_blocks(self, blocks: Sequence[int], data: Bytes) -> None:
        self._cache.pool[list(blocks)] = torch.tensor(data)

    def prepare_blocks(self, unused: int) -> bool:
        return False

    def rest(self) -> None:
        """Torch's threads go to sleep by themselves."""

    def contended(self) -> bool:
        return False
