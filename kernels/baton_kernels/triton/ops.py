"""The ops of one step, as launches. What only feeds a product is kept in the weights' type."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton_kernels.ops import Attention, Mixture, Norm, Weight
from baton_kernels.triton import attention as paged
from baton_kernels.triton import cache_write, experts, products
from baton_kernels.triton.batch import Batch
from baton_kernels.triton.cache import Pool
from baton_kernels.triton.device import Device

_SLICE_VALUES = 1 << 24  # copied at a time, so that the host needs little memory whatever the model


class Weights:
    """Each is copied to the device when it is first asked for."""

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._place = device.place
        self._loaded: dict[tuple[Weight, ...], Tensor] = {}

    def stack(self, weights: Sequence[Weight], dtype: torch.dtype | None = None) -> Tensor:
        key = tuple(weights)
        if key not in self._loaded:
            stack = torch.empty((len(key), *key[0].shape), dtype=dtype or self.dtype, device=self._place)
            height = max(1, _SLICE_VALUES // key[0].shape[-1])
            for tensor, weight in zip(stack, key, strict=True):
                for start in range(0, len(weight), height):
                    stop = min(start + height, len(weight))
                    tensor[start:stop] = torch.tensor(weight.rows(start, stop))
            self._loaded[key] = stack
        return self._loaded[key]

    def matrix(self, weight: Weight) -> Tensor:
        return self.stack([weight])[0]

    def exact(self, weight: Weight) -> Tensor:
        return self.stack([weight], torch.float32)[0]


class Step:
    def __init__(self, device: Device, weights: Weights, pool: Pool, rotations: Tensor, batch: Batch) -> None:
        self._device = device
        self._weights = weights
        self._pool = pool
        self._batch = batch
        self._angles = cache_write.angles(device, batch, rotations)

    def _normed(
        self, x: Tensor, norm: Norm | None, dtype: torch.dtype, picked: Tensor | None = None
    ) -> Tensor:
        if norm is None and picked is None and x.dtype == dtype:
            return x
        weight, eps = (self._weights.exact(norm.weight), norm.eps) if norm else (None, 0.0)
        return products.norm(self._device, x, weight, eps, dtype, picked)

    def embed(self, table: Weight) -> Tensor:
        return products.embed(self._device, self._batch.tokens, self._weights.matrix(table))

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        *,
        norm: Norm | None = None,
        bias: Weight | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x, added = self._normed(x, norm, self._weights.dtype), self._weights.exact(bias) if bias else None
        return products.product(self._device, x, self._weights.matrix(weight), bias=added, residual=residual)

    def gated_linear(self, x: Tensor, gate: Weight, up: Weight, *, norm: Norm) -> Tensor:
        x = self._normed(x, norm, self._weights.dtype)
        return products.product(self._device, x, self._weights.matrix(gate), up=self._weights.matrix(up))

    def experts(self, x: Tensor, mixture: Mixture, *, norm: Norm) -> Tensor:
        weights = self._weights
        # In float32, because a rounding here swaps whole experts.
        logits = products.product(
            self._device, self._normed(x, norm, torch.float32), weights.exact(mixture.router)
        )
        stacks = [
            weights.stack([getattr(each, name) for each in mixture.experts])
            for name in ("gate", "up", "down")
        ]
        normed, bias = self._normed(x, norm, weights.dtype), weights.exact(mixture.selection_bias)
        return experts.mix(self._device, x, normed, logits, bias, stacks, mixture.chosen)

    def attention(self, qkv: Tensor, attention: Attention) -> Tensor:
        width = self._pool.shape.heads * self._pool.shape.head_size
        q, k, v = torch.split(qkv, [qkv.shape[1] - 2 * width, width, width], dim=1)
        q, k = self._normed(q, attention.query_norm, q.dtype), self._normed(k, attention.key_norm, k.dtype)
        where = self._device, self._pool, self._batch, attention.layer
        queries = cache_write.write(*where, [q, k, v], self._angles, self._weights.dtype)
        return paged.attend(*where, queries, attention.window)

    def logits(self, x: Tensor, weight: Weight, *, norm: Norm | None = None) -> Tensor:
        if not len(self._batch.outputs):
            return x.new_empty((0, len(weight)))
        x = self._normed(x, norm, self._weights.dtype, self._batch.outputs)
        return products.product(self._device, x, self._weights.matrix(weight))
