"""The stages that time kernels by themselves, and compare their bits."""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from baton_engine.model_spec import ModelSpec
from baton_engine.settings import EngineSettings
from baton_kernels.ops import Attention
from baton_kernels.step import Chunk, Draw
from baton_kernels.triton import attention as kernel
from baton_kernels.triton import matmul, sampler
from baton_kernels.triton.batch import Layout, Size, Tiling, padded
from baton_kernels.triton.cache import Layer, Pool
from baton_kernels.triton.matrices import Stack
from benchmarks.gpu.setting import Setting, verdict

_BLOCK = 16


def rates(setting: Setting) -> Iterator[str]:
    yield f"A copy moves {setting.bandwidth() / 1e9:,.0f} GB/s"
    square = setting.random(*[setting.size(8192, 32)] * 2)
    (seconds,) = setting.seconds(partial(linear, square, square))
    yield f"torch multiplies at {2 * len(square) ** 3 / seconds / 1e12:,.0f} TFLOP/s"


def tiles(setting: Setting) -> Iterator[str]:
    sizes, device = setting.sizes, setting.device
    hidden, inner = sizes["hidden_size"], sizes["intermediate_size"]
    keys = sizes["num_key_value_heads"] * sizes["head_dim"]
    shapes = (keys, hidden), (hidden, hidden), (inner, hidden), (hidden, inner), (sizes["vocab_size"], hidden)
    choices = matmul.TILES if device.has_large_tiles and setting.is_card else matmul.TILES[2:]
    yield f"Speed as a share of torch's. * marks the tile in use. Tiles: {[each[:2] for each in choices]}"
    for outputs, inputs in shapes[: setting.size(5, 1)]:
        weight, x, shared = (
            setting.random(outputs, inputs),
            setting.random(setting.size(2048, 32), inputs),
            [],
        )
        own = matmul.Projections(Stack(weight[None], inputs))
        for rows in (16, 256, 2048) if setting.is_card else (16, 32):
            works = [partial(matmul.matmul, device, x[:rows], own, tile, torch.float32) for tile in choices]
            theirs, *ours = setting.seconds(partial(linear, x[:rows], weight), *works)
            used = matmul.choose_tile(device, own.stack, rows, False)
            shares = (
                f"{theirs / t:.0%}{'*' * (tile == used)}" for tile, t in zip(choices, ours, strict=True)
            )
            yield f"{rows} x {inputs} to {outputs}: {' '.join(shares)}"
            shared += [work()[:16].clone() for work in works]
        yield verdict("All have the same bits", all(torch.equal(each, shared[0]) for each in shared))


def attention(setting: Setting) -> Iterator[str]:
    device, sizes = setting.device, setting.sizes
    outline = ModelSpec.read(setting.model(), EngineSettings(hf_overrides={"num_hidden_layers": 1})).traced
    usual = kernel.tiling(
        device, [node for node in outline.nodes if isinstance(node, Attention)], setting.half
    )
    unsplit = Tiling(usual.narrow, usual.wide, 1)
    longest, prompt, short = setting.size(131_072, 320), setting.size(2048, 32), setting.size(255, 3)
    blocks, width = list(range(longest // _BLOCK)), sizes["num_attention_heads"] * sizes["head_dim"]
    queries = setting.random(prompt, width) / 16

    def work(layer: Layer, tiling: Tiling, chunks: list[Chunk]) -> "partial[Tensor]":
        layout, rows = Layout(tiling, []), padded(sum(len(chunk.tokens) for chunk in chunks))
        size = Size(rows, padded(len(chunks)))
        batch = layout.view(size, device.send(layout.words(size, chunks)))
        return partial(kernel.attend, device, layer, batch, tiling, queries[:rows], None, None, setting.half)

    for kv in (str(setting.half).removeprefix("torch."), "fp8_e4m3"):
        layer = Pool(device, outline.cache_shape(kv, _BLOCK), len(blocks)).layer(0, 0)
        # These bytes are finite codes, and four of them are a scale near 0.01.
        layer.data.random_(56, 61) if layer.slabs.scaled else layer.data.normal_()
        last, others = Chunk([0], longest - 1, blocks), [Chunk([0], longest // 128, blocks)] * short
        works = [
            work(layer, usual, [last]),
            work(layer, unsplit, [last]),
            work(layer, usual, [last, *others]),
        ]
        times = (f"{1e6 * each:,.0f}" for each in setting.seconds(*works, work(layer, usual, others)))
        yield f"{kv} KV, µs for {longest:,} keys split, unsplit, beside {short} short ones, and those alone:"
        yield ", ".join(times)
        first, *rest = (each()[0].clone() for each in works)
        yield verdict("All have the same bits", all(torch.equal(each, first) for each in rest))
        q, k = (
            setting.random(1, sizes[f"num_{n}_heads"], prompt, sizes["head_dim"])
            for n in ("attention", "key_value")
        )
        ours, theirs = setting.seconds(
            work(layer, usual, [Chunk([0] * prompt, 0, blocks)]),
            partial(scaled_dot_product_attention, q, k, k, is_causal=True, enable_gqa=True),
        )
        yield f"A prompt of {prompt:,} tokens: {theirs / ours:.0%} of the speed of torch's fused attention"


def sampling(setting: Setting) -> Iterator[str]:
    logits = 3 * setting.random(setting.size(256, 2), setting.sizes["vocab_size"]).float()
    kinds = {
        "Greedy": Draw(),
        "Top-p": Draw(temperature=1, top_p=0.9),
        "Top-k, with log-probabilities": Draw(temperature=1, top_k=50, logprobs=5),
    }
    for name, kind in kinds.items():
        times, firsts = [], []
        for rows in (1, len(logits)) * setting.size(3, 1):
            began, draws = time.perf_counter(), [kind._replace(key=row) for row in range(rows)]
            results = setting.device.fetch(sampler.draw(setting.device, logits[:rows], draws)).wait(10)
            times.append(1000 * (time.perf_counter() - began))
            firsts.append(sampler.picks(draws, *results)[0])
        alone, together = np.reshape(times, (-1, 2)).min(0)
        yield verdict(
            f"{name}: {alone:.2f} ms alone, {together:.2f} ms for {len(logits)}. Same bits",
            len(set(firsts)) == 1,
        )
