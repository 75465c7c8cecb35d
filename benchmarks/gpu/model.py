"""The stages that run a whole engine."""

import random
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from baton_engine import loading
from baton_engine.engine import Engine, Outcome
from baton_engine.sampling import Rules
from baton_engine.sequence import Sequence
from baton_engine.settings import EngineSettings
from baton_engine.steps import Steps
from baton_kernels.step import Chunk, Pick
from baton_kernels.triton.device import await_event
from baton_wire.messages import Sampling
from baton_wire.pulse import Pulse
from benchmarks.gpu.setting import Setting, verdict

_SAMPLING = Sampling(seed=1, temperature=0.8, logprobs=1)


def _load(setting: Setting, **changes: Any) -> Engine:
    torch.cuda.empty_cache()
    usual = EngineSettings(
        backend="triton", dtype=setting.dtype, speculation=False, cache_dir=setting.scratch
    )
    return loading.load(setting.model(), replace(usual, **changes))


def _prompts(count: int, length: int) -> list[list[int]]:
    return [random.Random(number).choices(range(3, 300), k=length) for number in range(count)]


def _answer(engine: Engine, prompts: list[list[int]], tokens: int, salt: str) -> tuple[list[Pick], float]:
    """The first prompt's picks, and the median time of a step."""
    rules, moments = Rules(_SAMPLING), [time.perf_counter()]
    picks: dict[Sequence, list[Pick]] = {
        engine.add_choice(engine.prompt(each, str(at), salt), rules, range(len(each), len(each) + tokens)): []
        for at, each in enumerate(prompts)
    }

    def report(outcome: Outcome) -> None:
        assert not outcome.failures, outcome.failures[0].reason
        moments.append(time.perf_counter())
        for output in outcome.outputs:
            picks[output.sequence].append(output.pick)

    steps = Steps(engine, report)
    while engine.scheduler.running or engine.scheduler.waiting:
        engine.admit()
        steps.take(engine.scheduler.plan())
    return next(iter(picks.values())), float(np.median(np.diff(moments)))


def model(setting: Setting) -> Iterator[str]:
    bandwidth, tokens = setting.bandwidth(), setting.size(200, 3)
    prompts, began = _prompts(setting.size(256, 4), setting.size(200, 20)), time.perf_counter()
    engine = _load(setting)
    spec = engine.spec
    pool = spec.blocks * spec.cache.block_bytes
    seconds = time.perf_counter() - began
    yield f"{spec.config.layers} layers load in {seconds:.0f} s, with {pool / 1e9:.0f} GB of KV"
    alone, step = _answer(engine, prompts[:1], tokens, "alone")
    embedding = (
        2 * setting.sizes["vocab_size"] * setting.sizes["hidden_size"]
    )  # of which a step reads one row
    share = (spec.outline.weight_bytes() - embedding) / step / bandwidth
    yield f"One stream: {1 / step:,.0f} tokens/s, {share:.0%} of a copy's bandwidth"
    yield verdict("Same bits from the cache", _answer(engine, prompts[:1], tokens, "alone")[0] == alone)
    among, step = _answer(engine, prompts, tokens, "together")
    yield verdict(f"{len(prompts)} streams: {len(prompts) / step:,.0f} tokens/s. Same bits", among == alone)
    step = _answer(engine, _prompts(setting.size(8, 1), setting.size(2048, 16)), 1, "prefill")[1]
    yield f"Prefill: {setting.size(2048, 16) / step:,.0f} tokens/s"
    if setting.is_card:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            _answer(engine, prompts, 40, "profile")
        spent = {each.key[:24]: each.self_device_time_total for each in profile.key_averages()}
        largest = sorted(spent, key=spent.__getitem__, reverse=True)[:5]
        yield "The card's time: " + ", ".join(
            f"{key} {spent[key] / sum(spent.values()):.0%}" for key in largest
        )


def chunks(setting: Setting) -> Iterator[str]:
    """With two layers, since it loads the model four times."""
    layers = {"num_hidden_layers": min(2, setting.sizes["num_hidden_layers"])}
    prompts, answers = _prompts(1, setting.size(3000, 20)), []
    for rows, eager in (
        (2048, False),
        (2048, True),
        (setting.size(300, 17), False),
        (setting.size(29, 7), False),
    ):
        engine = _load(
            setting,
            hf_overrides=layers,
            kv_cache_memory=2**28,
            max_num_batched_tokens=rows,
            enforce_eager=eager,
        )
        answers.append(_answer(engine, prompts, setting.size(40, 2), "")[0])
    yield verdict("Same bits graphed and eager", answers[0] == answers[1])
    yield verdict("Same bits in chunks of three sizes", answers[0] == answers[2] == answers[3])


def copies(setting: Setting) -> Iterator[str]:
    layers = {"num_hidden_layers": min(2, setting.sizes["num_hidden_layers"])}
    sizes = {"kv_cache_memory": setting.size(2**32 + 2**28, 2**20), "max_num_batched_tokens": 64}
    runner = (engine := _load(setting, hf_overrides=layers, **sizes)).runner
    last, done = [engine.spec.blocks - 1], threading.Event()
    returned: list[bool] = []

    def step(blocks: list[int]) -> bytes:
        runner.run([Chunk(list(range(16)), 0, blocks, 0, 1)], [])
        return runner.logits(1).tobytes()

    def copy() -> None:
        while not (returned and done.wait(0.001)):
            data = np.full((1, engine.spec.cache.block_bytes), len(returned) % 256, np.uint8)
            runner.write_blocks([1], data)
            returned.append(np.array_equal(runner.read_blocks([1]), data))

    expected = step([0])
    yield verdict("Same bits at the far end of the pool", step(last) == expected)
    (copying := threading.Thread(target=copy, daemon=True)).start()
    _load(setting, hf_overrides=layers, **sizes)
    steps = {step([0]) for _ in range(setting.size(200, 1))}
    done.set()
    copying.join()
    yield verdict(
        f"{len(returned)} copies beside captures and steps change no bit",
        all(returned) and steps == {expected},
    )
    if setting.is_card:
        yield verdict("An overdue card stops the worker's pulse", _pulse_stops())


def _pulse_stops() -> bool:
    pulse, beats = Pulse(5), []

    def watch() -> None:
        for _ in range(20):
            time.sleep(0.05)
            beats.append(pulse.is_beating())

    torch.cuda._sleep(4_000_000_000)  # type: ignore[no-untyped-call]  # cycles: two seconds or more
    (event := torch.cuda.Event(blocking=True)).record()  # type: ignore[no-untyped-call]
    (watching := threading.Thread(target=watch)).start()
    await_event(event, timeout=0.3)
    watching.join()
    return beats[0] and not beats[-1]


def step(setting: Setting) -> Iterator[str]:
    """Small enough for compute-sanitizer."""
    sizes = {"kv_cache_memory": 2**24, "max_num_batched_tokens": 16}
    engine = _load(setting, hf_overrides={"num_hidden_layers": 1}, enforce_eager=True, **sizes)
    yield verdict("A prompt and a step have run", len(_answer(engine, _prompts(2, 20), 2, "")[0]) == 2)
