"""The stages that run a whole engine."""

import importlib.util
import random
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch

from baton_engine.adapters.adapter import Adapter
from baton_engine.engine import Engine
from baton_engine.loading import devices, loader, placement
from baton_engine.sampling import SamplingRules
from baton_engine.sequence import Sequence
from baton_engine.settings import LoraSettings
from baton_engine.tokens import Prompt
from baton_engine.watchdog import Watchdog
from baton_kernels.backend import LowRank
from baton_kernels.step import Chunk, SampledToken
from baton_kernels.triton.device import await_event
from baton_kernels.weights import Floats
from baton_wire.cache_key import CacheKey
from baton_wire.messages import Sampling
from benchmarks.gpu import shapes
from benchmarks.gpu.setting import Setting, table_row, verdict

_SAMPLING = Sampling(seed=1, temperature=0.8, logprobs=1)
_NUM_ADAPTERS = 8


def _load(setting: Setting, config: dict[str, Any], **changes: Any) -> Engine:
    torch.cuda.empty_cache()
    spec = setting.spec(config, settings := replace(setting.engine_settings(), **changes))
    settled = placement.resolve_settings(
        spec, settings, devices.worker_cards(settings), None, devices.free_gpu_bytes
    )
    return Engine(loader.start_runner(spec, settled))


def _prompts(count: int, length: int) -> list[list[int]]:
    return [random.Random(number).choices(range(3, 300), k=length) for number in range(count)]


def _answer(
    engine: Engine,
    prompts: list[list[int]],
    tokens: int,
    salt: str,
    adapters: Iterable[Adapter | None] = (None,),
) -> tuple[list[SampledToken], float]:
    """Generate for all prompts. Return the first one's sampled tokens, and the median step time."""
    rules, moments = SamplingRules(_SAMPLING), [time.perf_counter()]
    picks: dict[Sequence, list[SampledToken]] = {
        engine.add_choice(
            Prompt(each, str(at), CacheKey(salt), adapter=adapter),
            rules,
            range(len(each), len(each) + tokens),
        ): []
        for at, (each, adapter) in enumerate(zip(prompts, cycle(adapters)))
    }
    steps_before = engine.stats().num_steps
    while (stats := engine.stats()).num_running or stats.num_waiting:
        output = engine.step()
        assert not output.failures, output.failures[0].reason
        if engine.stats().num_steps - steps_before == len(moments):  # a step has been concluded
            moments.append(time.perf_counter())
        for token in output.tokens:
            picks[token.sequence].append(token.sampled)
    return next(iter(picks.values())), float(np.median(np.diff(moments)))


def _seeded_adapters(engine: Engine) -> list[Adapter]:
    """Make an adapter of the highest rank on every layer's projections, for each of `_NUM_ADAPTERS`."""
    if (layout := engine.adapter_layout) is None:
        return []

    def noise(*shape: int) -> Floats:
        return (generator.random(shape, np.float32) - np.float32(0.5)) / np.float32(shape[1] ** 0.5)

    generator, rank = np.random.default_rng(0), layout.max_rank
    modules = {name: shape for name, shape in layout.shapes.items() if name != "lm_head"}
    return [
        layout.fit(
            {name: LowRank(noise(rank, ins), noise(outs, rank)) for name, (outs, ins) in modules.items()}
        )
        for _ in range(_NUM_ADAPTERS)
    ]


def _workloads(setting: Setting, name: str, variant: str = "", **changes: Any) -> Iterator[str]:
    config, began = setting.config(name), time.perf_counter()
    engine = _load(setting, config, **changes)
    spec, seconds = engine.spec, time.perf_counter() - began
    answer = partial(_answer, engine, adapters=_seeded_adapters(engine) or [None])
    yield f"It is ready in {seconds:.0f} s, with {spec.blocks * spec.cache.block_bytes / 1e9:.0f} GB of KV"
    is_whole = spec.config.layers == shapes.CONFIGS[name]["num_hidden_layers"]
    name += f", {variant}" * bool(variant) + f", {spec.config.layers} layers" * (not is_whole)

    prompts, tokens = _prompts(setting.size(256, 3), setting.size(200, 20)), setting.size(200, 3)
    answers = []
    for streams in 1, setting.size(16, 2), len(prompts):
        picks, step = answer(prompts[:streams], tokens, str(streams))
        answers.append(picks)
        yield table_row(name, "One stream" if streams == 1 else f"{streams} streams", streams / step)
    answers.append(answer(prompts[:1], tokens, "1")[0])
    yield verdict("Same bits alone, among others and from the cache", answers[1:] == answers[:-1])
    length = setting.size(2048, 16)
    step = answer(_prompts(setting.size(16, 1), length), 1, "prefill")[1]
    yield table_row(name, f"Prefill, {length:,} tokens a step", length / step)


def dense(setting: Setting) -> Iterator[str]:
    return _workloads(setting, shapes.LLAMA)


def int4(setting: Setting) -> Iterator[str]:
    if importlib.util.find_spec("baton_kernels.cpu._native") is None:
        return iter(["Skipped: quantizing to int4 needs the compiled CPU kernels of `pip install .`"])
    return _workloads(setting, shapes.LLAMA, "int4", quantization="int4")


def int8_kv(setting: Setting) -> Iterator[str]:
    return _workloads(setting, shapes.LLAMA, "int8 KV", kv_cache_dtype="int8")


def adapters(setting: Setting) -> Iterator[str]:
    lora = LoraSettings(enable_lora=True, max_loras=_NUM_ADAPTERS, max_lora_rank=16)
    return _workloads(setting, shapes.LLAMA, f"{_NUM_ADAPTERS} adapters of rank 16", lora=lora)


def experts(setting: Setting) -> Iterator[str]:
    return _workloads(setting, shapes.EXPERTS)


def hybrid(setting: Setting) -> Iterator[str]:
    return _workloads(setting, shapes.HYBRID)


def chunks(setting: Setting) -> Iterator[str]:
    """Check that chunking and CUDA graphs change no bit. The model has two layers, to load quickly."""
    config, prompts, answers = setting.config(layers=2), _prompts(1, setting.size(3000, 20)), []
    for rows, eager in (
        (2048, False),
        (2048, True),
        (setting.size(300, 17), False),
        (setting.size(29, 7), False),
    ):
        engine = _load(
            setting, config, kv_cache_memory=2**28, max_num_batched_tokens=rows, enforce_eager=eager
        )
        answers.append(_answer(engine, prompts, setting.size(40, 2), "")[0])
    yield verdict("Same bits graphed and eager", answers[0] == answers[1])
    yield verdict("Same bits in chunks of three sizes", answers[0] == answers[2] == answers[3])


def copies(setting: Setting) -> Iterator[str]:
    config = setting.config(layers=2)
    sizes = {"kv_cache_memory": setting.size(2**32 + 2**28, 2**20), "max_num_batched_tokens": 64}
    runner = (engine := _load(setting, config, **sizes)).runner
    last, done = [engine.spec.blocks - 1], threading.Event()
    returned: list[bool] = []

    def step(blocks: list[int]) -> bytes:
        runner.run([Chunk(list(range(16)), 0, blocks, 0, 1)], [])
        return runner.logits(1).tobytes()

    def copy() -> None:
        while not (returned and done.wait(0.001)):
            data = np.full((1, engine.spec.cache.block_bytes), len(returned) % 256, np.uint8)
            runner.stage_blocks(data)([1])
            returned.append(np.array_equal(runner.read_blocks([1]), data))

    expected = step([0])
    yield verdict("Same bits at the far end of the pool", step(last) == expected)
    (copying := threading.Thread(target=copy, daemon=True)).start()
    _load(setting, config, **sizes)
    steps = {step([0]) for _ in range(setting.size(200, 1))}
    done.set()
    copying.join()
    yield verdict(
        f"{len(returned)} copies beside captures and steps change no bit",
        all(returned) and steps == {expected},
    )
    if setting.is_card:
        yield verdict("The watchdog notices an overdue card", _watchdog_notices())


def _watchdog_notices() -> bool:
    watchdog, progress = Watchdog(threading.current_thread()), []

    def watch() -> None:
        for _ in range(20):
            time.sleep(0.05)
            progress.append(watchdog.is_making_progress(5))

    torch.cuda._sleep(4_000_000_000)  # type: ignore[no-untyped-call]  # cycles: two seconds or more
    (event := torch.cuda.Event(blocking=True)).record()  # type: ignore[no-untyped-call]
    (watching := threading.Thread(target=watch)).start()
    await_event(event, timeout=0.3)
    watching.join()
    return progress[0] and not progress[-1]


def step(setting: Setting) -> Iterator[str]:
    """Run a workload that is small enough for compute-sanitizer."""
    sizes = {"kv_cache_memory": 2**24, "max_num_batched_tokens": 16}
    engine = _load(setting, setting.config(layers=1), enforce_eager=True, **sizes)
    yield verdict("A prompt and a step have run", len(_answer(engine, _prompts(2, 20), 2, "")[0]) == 2)
