"""An answer depends on its images, and on nothing that the engine does around them."""

import random
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import msgpack
import numpy as np
import pytest

from baton_engine.engine import Engine
from baton_engine.hooks import StepHooks
from baton_engine.kv.transfer import KVReceiver
from baton_engine.loaded_model import LoadedModel
from baton_engine.ranks.runner import _pack_inputs, _unpack_inputs
from baton_engine.settings import EngineSettings, LoraSettings
from baton_engine.tokens import Prompt
from baton_kernels import sharding
from baton_kernels.cpu import _native
from baton_wire.cache_key import CacheKey
from baton_wire.verdict import Accept, Recompute
from benchmarks.testbed.answers import at_once
from tests.engine import driving, lora
from tests.engine.ledger import Late
from tests.engine.ranks import test_sharding
from tests.engine.speculation.test_draft_model import acceptance, with_draft
from tests.engine.vision import multimodal
from tests.engine.vision.multimodal import TALL, WIDE, prompt_of, text

SAMPLED = {"max_tokens": 20, "temperature": 0.7, "seed": 3}
USUAL = ("gemma 3", "qwen3.5")


@pytest.fixture(
    scope="module",
    params=[pytest.param(case, marks=[] if case in USUAL else pytest.mark.bits) for case in multimodal.CASES],
)
def folder(request, tmp_path_factory):
    return multimodal.write(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture(scope="module")
def oracle(folder):
    return multimodal.Oracle(folder)


@pytest.fixture(scope="module")
def cold(folder):
    return driving.load(folder, enable_prefix_caching=False, speculation=False)


@pytest.fixture(scope="module")
def prompts(oracle, cold):
    return oracle.prompts(cold)


@pytest.fixture(scope="module")
def alone(cold, prompts):
    return [driving.generate(cold, [prompt], **SAMPLED)[0] for prompt in prompts]


@pytest.fixture(scope="module")
def twins(oracle, cold):
    """Two prompts whose first images differ in the last pixel, and which then have a long question."""
    first, *others = oracle.resized([WIDE])
    changed = first.copy()
    changed[-1, -1] ^= 128
    return [prompt_of(cold, text(37), image, *others, text(40)) for image in (first, changed)]


def least_rows(engine, prompts):
    """The smallest budget that these prompts can have."""
    if not engine.spec.splicing.sees_whole_images:
        return 1
    return max(placed.end - placed.start for placed in prompts[0].images)


def test_float32_is_within_a_thousandth_of_transformers(folder, oracle, prompts):
    answers = driving.generate(driving.load(folder, dtype="float32"), prompts, scored=True)
    assert oracle.error(prompts, answers) < 0.001


def test_text_has_the_same_bits_without_the_tower(folder, cold, prompts, alone):
    engine = driving.load(folder, language_model_only=True)
    assert driving.generate(engine, prompts[2:], **SAMPLED) == alone[2:]
    assert engine.fingerprint.model != cold.fingerprint.model


@pytest.mark.parametrize("spare_rows", [0, 6, 200])
def test_batched_chunked_and_warm(folder, cold, prompts, alone, spare_rows):
    engine = driving.load(folder, max_num_batched_tokens=least_rows(cold, prompts) + spare_rows)
    assert driving.generate(engine, prompts, **SAMPLED) == alone
    tower_runs = engine.counters["tower_runs"]
    assert tower_runs == len({placed.image for placed in prompts[0].images})
    assert driving.generate(engine, prompts, **SAMPLED) == alone
    assert engine.counters["cached_tokens"] >= len(prompts[0]) - 16
    assert engine.counters["tower_runs"] == tower_runs


def test_resumed_inside_an_image(folder, oracle, cold):
    """The first answer ends at once, so the last full block is the one that ends inside the image."""
    image = oracle.resized([WIDE])[0]
    lengths = range(20, 36)
    short = next(
        prompt
        for prompt in (prompt_of(cold, text(length), image) for length in lengths)
        if prompt.images[0].end % 16 == 2
    )
    engine = driving.load(folder)
    driving.generate(engine, [short], max_tokens=1)
    longer = driving.WithImages(short + text(30), short.images)
    assert driving.generate(engine, [longer], **SAMPLED) == driving.generate(cold, [longer], **SAMPLED)
    assert engine.counters["cached_tokens"] == short.images[0].end - 2
    assert engine.counters["tower_runs"] == 1


def test_images_that_differ_in_one_pixel_share_no_block_from_there_on(folder, cold, twins):
    engine = driving.load(folder)
    first, second = (driving.generate(engine, [prompt])[0] for prompt in twins)
    assert engine.counters["cached_tokens"] == 32
    assert [second] == driving.generate(cold, twins[1:])
    has_margin = engine.spec.splicing.format.fixed_side == 26  # the tower never sees its last pixels
    assert (first == second) == has_margin


def test_overlapped(folder, cold, prompts, alone):
    own = driving.load(folder, max_num_batched_tokens=least_rows(cold, prompts) + 6)
    tower = own.spec.lazy_tower(EngineSettings(backend="cpu", cache_dir=folder / "cache"))
    engine = Engine(LoadedModel(own.spec, Late(own.runner), own.fingerprint, own.limits, tower=tower))
    assert driving.generate(engine, prompts, **SAMPLED) == alone
    assert engine.counters["overlapped_steps"]


def test_preempted(folder, oracle, cold):
    image = oracle.resized([WIDE])[0]
    prompts = [prompt_of(cold, text(3, seed), image, text(2)) for seed in range(3)]
    long, rows = SAMPLED | {"max_tokens": 300}, least_rows(cold, prompts) + 7
    blocks = cold.spec.cache.max_blocks(len(prompts[0]) + 300, rows) * 7 // 4
    sizes = {"kv_cache_memory": blocks * cold.spec.cache.block_bytes, "max_num_batched_tokens": rows}
    engine = driving.load(folder, **sizes, enable_prefix_caching=False)
    assert driving.generate(engine, prompts, **long) == driving.generate(cold, prompts, **long)
    assert engine.counters["preemptions"]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.bits) for seed in (1, 2, 3))])
def test_under_random_arrivals_cancellations_resets_and_exceptions(folder, oracle, cold, seed, monkeypatch):
    def random_prompt():
        parts = [(text(draw.choice([1, 14, 30])), draw.choice(images)) for _ in range(draw.randrange(4))]
        return prompt_of(cold, *(each for part in parts for each in part), text(draw.randrange(1, 20)))

    def sometimes_raising(*arguments):
        if engine.stats().num_steps in raising_steps and len(arguments[0].lengths) > 1:
            raising_steps.remove(engine.stats().num_steps)
            raise RuntimeError("planted")
        return launch(*arguments)

    draw, images = random.Random(seed), oracle.resized([WIDE, TALL])[-3:]
    prompts = [random_prompt() for _ in range(14)]
    rows, raising_steps = 36 + draw.randrange(12), set(draw.sample(range(60), 4))
    pool = cold.spec.cache.max_blocks(400, rows) * cold.spec.cache.block_bytes * 2
    monkeypatch.setattr("baton_engine.vision.encoder_cache.CACHE_BYTES", draw.choice([0, 10_000]))
    engine = driving.load(folder, max_num_batched_tokens=rows, max_num_seqs=5, kv_cache_memory=pool)
    launch, results = engine.runner.launch, {}
    monkeypatch.setattr(engine.runner, "launch", sometimes_raising)
    for number, prompt in enumerate(prompts):
        reported = range(len(prompt), len(prompt) + 12)
        results[sequence := driving.add(engine, prompt, reported, str(number), draw.choice("ab"))] = []
        for _ in range(draw.randrange(5)):
            driving.step(engine, results)
        if number % 5 == 2:
            engine.remove(sequence)
        if number == 8:
            engine.reset_prefix_cache()
    for number, picks in enumerate(driving.finish(engine, results)):
        (expected,) = driving.generate(cold, [prompts[number]])
        assert picks == expected[: len(picks) if number % 5 == 2 else None]


def test_on_two_ranks(folder, prompts, alone, cache_folder, monkeypatch):
    """The second rank gets its inputs as bytes, as it does from a broadcast."""

    def run_on_both(inputs, _):
        def run(rank):
            own = ranks[rank].runner.launch(sent if rank else inputs)
            own.sample(*(sampling[0] if rank == 0 else ([], np.empty(0, np.int64))))
            return own.result()

        message = msgpack.packb(_pack_inputs(inputs), default=lambda array: array.tobytes())
        sent, sampling = _unpack_inputs(*msgpack.unpackb(message)), []
        return SimpleNamespace(
            sample=lambda *rows: sampling.append(rows), result=lambda: at_once(run, [0, 1])[0]
        )

    monkeypatch.setattr(sharding, "_SMALLEST_DIVIDED", 0)
    settings = EngineSettings(cache_dir=cache_folder, backend="cpu", kv_cache_memory=2**24, threads=1)
    shared = [None] * 2, threading.Barrier(2, timeout=20)
    ranks = [test_sharding.load(folder, settings, test_sharding.Threads(rank, *shared)) for rank in (0, 1)]
    runner = mock.Mock(wraps=ranks[0].runner, launch=run_on_both, is_asynchronous=False, balanced_rows=8)
    assert driving.generate(Engine(ranks[0]._replace(runner=runner)), prompts, **SAMPLED) == alone


def test_from_the_disk_which_spares_the_tower(folder, cold, twins, tmp_path, monkeypatch):
    monkeypatch.setattr("baton_engine.kv.disk.reading._MAX_LAG_SECONDS", 60)
    counters = []
    for prompt in (twins[0], *twins):
        engine = driving.load(folder, kv_disk_cache=tmp_path)
        assert driving.generate(engine, [prompt]) == driving.generate(cold, [prompt])
        engine.close()
        counters.append(engine.counters)
    assert counters[1]["disk_tokens"] >= len(twins[0]) - 16
    assert counters[1]["tower_runs"] == 0
    assert counters[2]["disk_tokens"] <= 32


def test_through_a_transfer_that_is_judged_by_its_images(folder, cold, twins):
    class AwaitKV(StepHooks):
        def on_admitted(self, sequence):
            sequence.begin_receiving(end)

    def offer(prompt):
        """Compute the KV on one engine, and yield the other's verdicts on it."""
        source = cold.add_prefill(Prompt(prompt[:end], "", CacheKey(), images=prompt.images), "fixed")
        while source.num_computed_tokens < end:
            cold.step()
        parts = [(part, cold.kv_cache.read(source, part)) for part in receiver.parts]
        cold.remove(source)
        for part, data in parts:
            payload = decode.kv_cache.stage(cold.spec.cache.tables[part.table].name, data)
            yield receiver.take(cold.kv_cache.describe("t", source.tokens, part, payload.checksum), payload)

    decode, length = driving.load(folder, speculation=False), len(twins[0])
    sequence = driving.add(decode, twins[0], range(length, length + 12))
    end = decode.transfer_end(sequence)
    assert decode.lacks_embeddings(sequence, end)
    decode.step(AwaitKV())
    receiver = KVReceiver("t", sequence, end, decode.kv_cache, "reject")
    verdict = next(offer(twins[1]))
    assert (type(verdict), verdict.mismatch.field) == (Recompute, "images")
    assert set(offer(twins[0])) == {Accept()}
    sequence.end_receiving()
    assert driving.finish(decode, {sequence: []}) == driving.generate(cold, twins[:1])
    assert decode.counters["tower_runs"] == 0


def test_with_a_draft_model_that_sees_no_image(folder, prompts, alone):
    engine = with_draft(folder, folder)
    assert driving.generate(engine, prompts, **SAMPLED) == alone
    assert 0 < acceptance(engine) < 1
    assert engine.draft_engine.spec.vision.tower is None


def test_with_adapters_which_share_an_images_embeddings(folder, prompts, alone):
    engine = driving.load(folder, lora=LoraSettings(True, 2, 8))
    adapter = lora.seeded(engine.adapter_layout, 1)
    expected = lora.generate(lora.load(folder), [(prompts[0], adapter)], **SAMPLED)
    answers = lora.generate(engine, [(prompts[0], adapter), (prompts[0], None)], **SAMPLED)
    assert answers == [*expected, alone[0]] and answers[0] != answers[1]
    assert engine.counters["tower_runs"] == len({placed.image for placed in prompts[0].images})
    (failure,) = lora.generate(engine, [(prompts[0], replace(adapter, adapts_tower=True))])
    assert "adapts the vision tower" in failure.reason


@pytest.mark.bits
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_on_every_instruction_set(folder, prompts, alone, isa):
    assert driving.generate(driving.load(folder, cpu_isa=isa, threads=1), prompts, **SAMPLED) == alone
