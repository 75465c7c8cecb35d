"""The stages that time kernels by themselves, and compare their bits."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import cycle

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from baton_engine.settings import EngineSettings
from baton_kernels import fusion, ggml, int4, ops
from baton_kernels.groups import E2M1, Grouping
from baton_kernels.step import BlocksAt, Chunk, SamplingRow, StepInputs
from baton_kernels.triton import attention as kernel
from baton_kernels.triton import matmul, sampler
from baton_kernels.triton.batch import BatchLayout, DeviceBatch, StepSize, Tiling, padded
from baton_kernels.triton.cache import DevicePool, KVLayer
from baton_kernels.triton.decoder import DecoderLauncher, DecoderModel
from baton_kernels.triton.device import Device
from baton_kernels.triton.matrices import Stack
from baton_kernels.triton.sizes import WeightPacking
from baton_kernels.triton.tiles import choose_tile
from benchmarks.gpu import shapes
from benchmarks.gpu.setting import Setting, verdict

Work = Callable[[Device], Tensor]

_BLOCK = 16
_MORE_THAN_L2 = 120_000_000  # bytes
_FORMATS: dict[str, Grouping | None] = {
    "int4": int4.FOUR_BITS,
    "AWQ": Grouping(tuple(range(16)), 32, "float16", "zero_point"),
    "NVFP4": Grouping(E2M1, 16, "float16"),
    **{name: ggml.TYPES[name][0] for name in ("MXFP4", "IQ4_XS", "Q4_0", "Q4_K", "Q5_0", "Q5_K", "Q6_K")},
    "int8": None,
    "fp8": None,
}


def _microseconds(seconds: Iterable[float]) -> str:
    return ", ".join(f"{1e6 * each:,.0f}" for each in seconds)


def _batch(setting: Setting, tiling: Tiling, chunks: list[Chunk]) -> DeviceBatch:
    layout = BatchLayout(tiling, [])
    size = StepSize(padded(sum(len(chunk.tokens) for chunk in chunks)), padded(len(chunks)))
    return layout.view(size, setting.device.send(layout.words(size, StepInputs.from_chunks(chunks))))


def rates(setting: Setting) -> Iterator[str]:
    (large,) = _matrix(setting, setting.size(2**17, 16), 4096, "none")
    (seconds,) = setting.seconds(_product(setting.random(16, 4096), [large]))
    yield f"A product of 16 rows reads its weights at {large.data.nbytes / seconds / 1e9:,.0f} GB/s"
    square = setting.random(*[setting.size(8192, 32)] * 2)
    (seconds,) = setting.seconds(lambda _: linear(square, square))
    rate = 2 * len(square) ** 3 / 1e12
    # After a while the card's limit on power lowers its clock.
    (sustained,) = setting.seconds(lambda _: linear(square, square), rounds=200)
    yield f"torch multiplies at {rate / seconds:,.0f} TFLOP/s at first, and then at {rate / sustained:,.0f}"


def _matrix(setting: Setting, outputs: int, inputs: int, name: str) -> list[Stack]:
    """Make enough copies of a random matrix that none is still in the L2 cache at its next use."""
    if name in _FORMATS:
        packing = WeightPacking.of(_FORMATS[name], inputs, setting.half.itemsize, is_fp8=name == "fp8")
        # As codes, any bits will do.
        data = (setting.random(1, outputs, 2 * packing.row_words) / 64).view(torch.int32)
        stack = Stack(data, outputs, inputs, setting.half, packing)
    else:
        stack = Stack(setting.random(1, outputs, inputs) / 64, outputs, inputs, setting.half)
    copies = setting.size(min(8, 1 + _MORE_THAN_L2 // stack.data.nbytes), 1)
    return [stack._replace(data=stack.data.clone()) for _ in range(copies)]


def _product(x: Tensor, stacks: list[Stack]) -> Work:
    turns = cycle(stacks)

    def work(device: Device) -> Tensor:
        tile = choose_tile(device, stack := next(turns), len(x))
        return matmul.matmul(device, x, matmul.Projections(stack), tile, torch.float32)

    return work


def _torch_product(x: Tensor, stacks: list[Stack]) -> Work:
    turns = cycle(stacks)
    return lambda _: linear(x, next(turns).data[0])


def products(setting: Setting) -> Iterator[str]:
    config, sizes = setting.config(), (16, 256, 2048) if setting.is_card else (16, 64)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    qkv = (config["num_attention_heads"] + 2 * config["num_key_value_heads"]) * config["head_dim"]
    yield f"In µs for {sizes} rows each: torch, Baton, and Baton in int4"
    of_layer = (hidden, qkv), (hidden, hidden), (hidden, 2 * inner), (inner, hidden)
    for inputs, outputs in of_layer[: setting.size(4, 1)]:
        x, matrices = setting.random(max(sizes), inputs), partial(_matrix, setting, outputs, inputs)
        plain, quantized = matrices("none"), matrices("int4")
        kinds = (_torch_product, plain), (_product, plain), (_product, quantized)
        works = [kind(x[:rows], stacks) for rows in sizes for kind, stacks in kinds]
        times = np.reshape(setting.seconds(*works), (len(sizes), -1))
        yield f"{inputs:,} to {outputs:,}: {'; '.join(map(_microseconds, times))}"
        firsts = [[work(setting.device)[:16] for work in works[kind::3]] for kind in (1, 2)]
        yield verdict(
            "Any number of rows has the same bits", all(torch.equal(a, own[0]) for own in firsts for a in own)
        )
    names = ["bfloat16", *_FORMATS][: setting.size(len(_FORMATS) + 1, 2)]
    for inputs, outputs in (hidden, 2 * inner), (inner, hidden):
        x = setting.random(16, inputs)
        seconds = setting.seconds(*(_product(x, _matrix(setting, outputs, inputs, name)) for name in names))
        each = (f"{name} {1e6 * own:.0f}" for name, own in zip(names, seconds, strict=True))
        yield f"16 rows of {inputs:,} to {outputs:,}: {', '.join(each)}"


def attention(setting: Setting) -> Iterator[str]:
    config = setting.config(layers=1)
    graph = setting.spec(config, EngineSettings()).traced_graph
    usual = kernel.tiling(
        setting.device, [node for node in graph.nodes if isinstance(node, ops.Attention)], setting.half
    )
    unsplit = Tiling(usual.narrow, usual.wide, 1)
    longest, prompt, streams = setting.size(131_072, 320), setting.size(2048, 32), setting.size(256, 4)
    blocks, width = list(range(longest // _BLOCK)), config["num_attention_heads"] * config["head_dim"]
    queries, share = setting.random(prompt, width) / 16, len(blocks) // streams

    def work(layer: KVLayer, chunks: list[Chunk], tiling: Tiling = usual) -> Work:
        batch = _batch(setting, tiling, chunks)
        own = queries[: batch.size.rows]
        return lambda device: kernel.attend(device, layer, batch, tiling, own, None, None, setting.half)

    last = Chunk([0], longest - 1, blocks)
    short = [Chunk([0], share * _BLOCK - 1, blocks[at * share : (at + 1) * share]) for at in range(streams)]
    steps = short[:1], short, [last], [Chunk([0] * prompt, 0, blocks)]
    keys = share * _BLOCK
    yield f"In µs: 1 and {streams} streams of {keys} keys, one of {longest:,}, and a prompt of {prompt:,}"
    for kv in (str(setting.half).removeprefix("torch."), "fp8_e4m3", "int8"):
        layer = DevicePool(setting.device, graph.cache_shape(kv, _BLOCK), len(blocks)).layer(0, 0)
        # These bytes are finite codes, and four of them are a scale near 0.01.
        layer.data.random_(56, 61) if layer.slabs.scaled else layer.data.normal_()
        yield f"{kv} KV: {_microseconds(setting.seconds(*(work(layer, chunks) for chunks in steps)))}"
        ways = work(layer, [last]), work(layer, [last], unsplit), work(layer, [last, *short[1:]])
        first, *rest = (way(setting.device)[0] for way in ways)
        yield verdict(
            "Same bits split, unsplit and among others", all(torch.equal(each, first) for each in rest)
        )
    q, k = (
        setting.random(1, config[f"num_{n}_heads"], prompt, config["head_dim"])
        for n in ("attention", "key_value")
    )
    fused = setting.seconds(lambda _: scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True))
    yield f"torch's fused attention, for the prompt: {_microseconds(fused)}"


def _seconds_of(setting: Setting, name: str, kind: type[ops.Node], tokens: list[int]) -> float:
    """The mean time of a model's nodes of one kind, from their inputs in a real step.

    Experts include their norm and router. There are four layers, so that the L2 cache does not hold them.
    """
    spec = setting.spec(setting.config(name, layers=4), EngineSettings(dtype=setting.dtype))
    graph, device = fusion.fuse(spec.encoded_graph), setting.device
    blocks = range(-(-len(tokens) // _BLOCK))
    state = range(blocks.stop, blocks.stop + spec.cache.state_blocks)
    model = DecoderModel(
        device, graph, getattr(torch, spec.dtype), DevicePool(device, spec.cache, state.stop)
    )
    saves = [BlocksAt(len(tokens), state)] if state else []
    batch = _batch(setting, model.tiling, [Chunk(tokens, 0, blocks, saves=saves)])
    values: dict[ops.Node, Tensor] = {}

    def compute(nodes: list[ops.Node], device: Device) -> None:
        step = DecoderLauncher(device, model, batch)
        for node in nodes:
            values[node] = step.compute(node, values)

    whole = partial(compute, list(graph.nodes))
    setting.compile(whole)
    whole(device)
    found = [node for node in graph.nodes if isinstance(node, kind)]
    timed = [
        own
        for node in found
        for own in ((node.x, node.route.x, node.route, node) if isinstance(node, ops.Experts) else (node,))
    ]
    return setting.seconds(partial(compute, timed))[0] / len(found)


def layers(setting: Setting) -> Iterator[str]:
    seconds = _seconds_of(setting, shapes.EXPERTS, ops.Experts, [7])
    yield f"{shapes.EXPERTS}: a layer's norm, router and experts take {1e6 * seconds:.0f} µs at one stream"
    tokens = [at % 300 for at in range(setting.size(2048, 16))]
    seconds = _seconds_of(setting, shapes.HYBRID, ops.Scan, tokens)
    yield f"{shapes.HYBRID}: a layer's scan takes {1e3 * seconds:.2f} ms for {len(tokens):,} tokens"


def sampling(setting: Setting) -> Iterator[str]:
    logits = 3 * setting.random(setting.size(256, 2), setting.config()["vocab_size"]).float()
    kinds = {
        "Greedy": SamplingRow(),
        "Top-p": SamplingRow(temperature=1, top_p=0.9),
        "Top-k, with log-probabilities": SamplingRow(temperature=1, top_k=50, logprobs=5),
    }
    for name, kind in kinds.items():
        times, firsts = [], []
        for rows in (1, len(logits)) * setting.size(3, 1):
            began, draws = time.perf_counter(), [kind] * rows
            results = setting.device.fetch(
                sampler.draw(setting.device, logits[:rows], draws, np.arange(rows))
            ).wait(10)
            times.append(1000 * (time.perf_counter() - began))
            firsts.append(sampler.read_results(draws, *results)[0])
        alone, together = np.reshape(times, (-1, 2)).min(0)
        yield verdict(
            f"{name}: {alone:.2f} ms alone, {together:.2f} ms for {len(logits)}. Same bits",
            len(set(firsts)) == 1,
        )
