"""The Triton kernels against the card's bandwidth, cuBLAS and torch's attention, in Llama-3.2-1B's shape.

It needs no network and no checkpoint: the weights are seeded.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from baton_engine import models
from baton_engine.checkpoint import Placeholders
from baton_engine.config import Config
from baton_kernels.backend import BackendError, Blueprint
from baton_kernels.step import Chunk, Draw
from baton_kernels.triton import attention, matmul
from baton_kernels.triton.batch import Size
from baton_kernels.triton.cache import Pool
from baton_kernels.triton.device import DTYPES, Device
from baton_kernels.triton.runner import TritonRunner
from baton_kernels.triton.support import QUERY_ROWS
from baton_kernels.weights import Dtype, Source, Stored, Weight

_LLAMA = Config({
    "model_type": "llama", "max_position_embeddings": 131_072,
    "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "tie_word_embeddings": True,
})  # fmt: skip
_BLOCK = 16


class _Seeded(Placeholders):
    def weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        def fetch(offset: int, size: int) -> bytes:
            generator = np.random.default_rng([offset, *name.encode()])
            return ((generator.random(size // 4, np.float32) - 0.5) / 8).tobytes()

        return Weight(Stored("F32", shape, Source(fetch, lambda: name)))


class Bench:
    def __init__(self, device: Device, config: Config, dtype: Dtype, tokens: int, repeats: int) -> None:
        self._device = device
        self._config = config
        self._dtype = dtype
        self._tokens = tokens
        self._repeats = repeats
        self._graph = models.trace(config, _Seeded()).encoded(dtype, dtype)
        self._cache = self._graph.cache_shape(dtype, _BLOCK)
        self._blocks = list(range(tokens // _BLOCK))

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
        context, blocks = self._tokens // 8, len(self._blocks)
        blueprint = Blueprint(self._graph, self._dtype, self._cache, blocks, context, 1, Path())
        runner = TritonRunner(blueprint, self._device)
        runner.run([Chunk(list(range(context)), 0, self._blocks)], [])
        read = self._graph.weight_bytes() + context * self._cache.block_bytes // _BLOCK
        source, target = (
            torch.empty(read // 2, dtype=torch.uint8, device=self._device.place) for _ in range(2)
        )
        step, copy = self._seconds(
            partial(runner.run, [Chunk([1], context, self._blocks, 0, 1)], [Draw()]),
            partial(target.copy_, source),
        )
        bandwidth = f"{read / copy / 1e9:,.0f} GB/s"  # a copy reads half the bytes, and writes as many
        yield f"Decode of one stream: {1 / step:,.0f} tokens/s, {copy / step:.0%} of {bandwidth}"

    def matmuls(self) -> Iterator[str]:
        narrow, wide = self._config.count("hidden_size"), self._config.count("intermediate_size")
        for outputs, inputs in ((narrow, narrow), (wide, narrow), (narrow, wide)):
            x, weight = self._random(self._tokens, inputs), self._random(outputs, inputs)
            ours, theirs = self._seconds(
                partial(matmul.matmul, self._device, x, weight), partial(linear, x, weight)
            )
            yield f"Matmul of {tuple(x.shape)} to {outputs:,} outputs: {theirs / ours:.0%} of cuBLAS"

    def attention(self) -> Iterator[str]:
        config, tokens = self._config, self._tokens
        tiling, chunks = (
            (QUERY_ROWS * config.kv_heads // config.heads, _BLOCK),
            [Chunk([0] * tokens, 0, self._blocks)],
        )
        layer = Pool(self._device, self._cache, len(self._blocks)).layer(0, 0)
        layer.data.normal_()
        step = Size.of(chunks, *tiling, padded=False)
        batch = step.view(step.lay_out(chunks, *tiling).to(self._device.place))
        q, k, v = (
            self._random(1, heads, tokens, config.head_size)
            for heads in (config.heads, config.kv_heads, config.kv_heads)
        )
        ours, theirs = self._seconds(
            partial(attention.attend, self._device, layer, batch, q.reshape(tokens, -1), None),
            partial(scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True),
        )
        yield f"Attention over {tokens:,} tokens: {theirs / ours:.0%} of torch's fused attention"

    def lines(self) -> Iterator[str]:
        for measure in (self.decode, self.matmuls, self.attention):
            yield from measure()


def main() -> None:
    try:
        device = Device.find()
        print(device.name)
        for line in Bench(device, _LLAMA, "bfloat16", tokens=4096, repeats=50).lines():
            print(line, flush=True)
    except BackendError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
