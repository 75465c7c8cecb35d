"""The Triton kernels against the card's bandwidth, cuBLAS and torch's attention, in Llama-3.2-1B's shape.

It needs no network and no checkpoint: the weights are seeded.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from baton_engine.config import Dimensions, Fields
from baton_engine.models import FAMILIES
from baton_kernels.backend import BackendError, Blueprint, Rotation
from baton_kernels.cache import CacheShape
from baton_kernels.ops import Weight
from baton_kernels.step import Chunk, Draw
from baton_kernels.triton import attention, products
from baton_kernels.triton.batch import QUERY_ROWS, Size
from baton_kernels.triton.cache import Pool
from baton_kernels.triton.device import DTYPES, Device
from baton_kernels.triton.runner import TritonRunner

_LLAMA = Fields({
    "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "tie_word_embeddings": True,
})  # fmt: skip
_BLOCK = 16


class Bench:
    def __init__(self, device: Device, config: Fields, dtype: str, tokens: int, repeats: int) -> None:
        self._device, self._config, self._dtype, self._tokens, self._repeats = (
            device,
            config,
            dtype,
            tokens,
            repeats,
        )
        self._size = size = Dimensions.read(config)
        self._cache = CacheShape(dtype, _BLOCK, size.layers, size.kv_heads, size.head_size)
        self._blocks = list(range(tokens // _BLOCK))
        self._group = size.heads // size.kv_heads

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self._device.place).to(DTYPES[self._dtype])

    def _seconds(self, *works: Callable[[], object]) -> list[float]:
        """Medians over alternating rounds, after one that warms up."""
        rounds = []
        for _ in range(4):
            moments = [time.perf_counter()]
            for work in works:
                for _ in range(self._repeats):
                    work()
                if self._device.is_card:
                    torch.cuda.synchronize()
                moments.append(time.perf_counter())
            rounds.append(np.diff(moments) / self._repeats)
        return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]

    def decode(self) -> Iterator[str]:
        sizes: list[int] = []

        def seeded(name: str, /, *shape: int) -> Weight:
            generator = np.random.default_rng(len(sizes))
            sizes.append(math.prod(shape) * DTYPES[self._dtype].itemsize)
            return Weight(
                name, shape, lambda a, b: (generator.random((b - a, *shape[1:]), np.float32) - 0.5) / 8
            )

        model, context = FAMILIES["llama"].build(self._config, self._size, seeded), self._tokens // 8
        rotations = (Rotation(tuple(0.5**pair for pair in range(self._size.head_size // 2))),)
        runner = TritonRunner(
            Blueprint(
                model,
                "",
                self._dtype,
                self._cache,
                len(self._blocks),
                rotations,
                context,
                1,
                Path(),
                group=self._group,
            ),
            self._device,
        )
        runner.run([Chunk(list(range(context)), 0, self._blocks)], [])
        read = sum(sizes) + context * self._cache.block_bytes // _BLOCK
        source, target = (
            torch.empty(read // 2, dtype=torch.uint8, device=self._device.place) for _ in range(2)
        )
        step, copy = self._seconds(
            partial(runner.run, [Chunk([1], context, self._blocks, 0, 1)], [Draw()]),
            partial(target.copy_, source),
        )
        bandwidth = f"{read / copy / 1e9:,.0f} GB/s"  # a copy reads half the bytes, and writes as many
        yield f"Decode of one stream: {1 / step:,.0f} tokens/s, {copy / step:.0%} of {bandwidth}"

    def products(self) -> Iterator[str]:
        size = self._size
        for outputs, inputs in (
            (size.hidden, size.hidden),
            (size.intermediate, size.hidden),
            (size.hidden, size.intermediate),
        ):
            x, weight = self._random(self._tokens, inputs), self._random(outputs, inputs)
            ours, theirs = self._seconds(
                partial(products.product, self._device, x, weight), partial(linear, x, weight)
            )
            yield f"Product of {tuple(x.shape)} to {outputs:,} outputs: {theirs / ours:.0%} of cuBLAS"

    def attention(self) -> Iterator[str]:
        size, tokens, tiling = self._size, self._tokens, (QUERY_ROWS // self._group, _BLOCK)
        pool, chunks = (
            Pool(self._device, self._cache, len(self._blocks)),
            [Chunk([0] * tokens, 0, self._blocks)],
        )
        pool.data.normal_()
        step = Size.of(chunks, *tiling, padded=False)
        batch = step.view(step.lay_out(chunks, *tiling).to(self._device.place))
        q, k, v = (
            self._random(1, heads, tokens, size.head_size)
            for heads in (size.heads, size.kv_heads, size.kv_heads)
        )
        ours, theirs = self._seconds(
            partial(attention.attend, self._device, pool, batch, 0, q.reshape(tokens, -1), None),
            partial(scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True),
        )
        yield f"Attention over {tokens:,} tokens: {theirs / ours:.0%} of torch's fused attention"

    def lines(self) -> Iterator[str]:
        for measure in (self.decode, self.products, self.attention):
            yield from measure()


def main() -> None:
    try:
        device = Device.find()
        print(f"{device.name}. Targets on an H100: decode 70%, products 85%, attention 80%.")
        for line in Bench(device, _LLAMA, "bfloat16", tokens=4096, repeats=50).lines():
            print(line, flush=True)
    except BackendError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
