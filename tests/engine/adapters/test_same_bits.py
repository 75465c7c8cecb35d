"""An answer depends on its own adapter, and on nothing that the engine does around it."""

import pytest

from baton_config.settings import StartupError
from baton_engine.engine import Engine
from baton_engine.hooks import StepHooks
from baton_engine.kv.transfer import KVReceiver
from baton_engine.loaded_model import LoadedModel
from baton_engine.loading import placement
from baton_engine.loading.devices import Card
from baton_engine.loading.model_spec import ModelSpec
from baton_engine.settings import EngineSettings, LoraSettings
from baton_engine.tokens import Prompt
from baton_wire.cache_key import CacheKey
from baton_wire.verdict import Accept, Reject
from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving, lora
from tests.engine.ledger import Late
from tests.engine.speculation import test_mtp
from tests.engine.speculation.test_draft_model import acceptance, with_draft, written

PROMPT = random_prompt(70)
SAMPLED = {"max_tokens": 30, "temperature": 0.7, "seed": 3}
TWO_SLOTS = LoraSettings(True, 2, 8)


@pytest.fixture(
    scope="module",
    params=[
        "llama 3",
        *(pytest.param(case, marks=pytest.mark.bits) for case in ("gpt-oss", "phi-4-mini", "granite 4")),
    ],
)
def base(request, tmp_path_factory):
    return written(tmp_path_factory.mktemp("base"), request.param)


@pytest.fixture(scope="module")
def cold(base):
    """It has other slots and room for other ranks than the engines that are compared with it."""
    return lora.load(base, 1, 20, enable_prefix_caching=False, speculation=False)


@pytest.fixture(scope="module")
def requests(cold):
    layout = cold.adapter_layout
    adapters = (
        None,
        lora.seeded(layout, 1, rank=8),
        lora.seeded(layout, 2, only="attn"),
        lora.seeded(layout, 3),
    )
    return [(prompt, adapter) for prompt in (PROMPT, PROMPT[:5]) for adapter in adapters]


@pytest.fixture(scope="module")
def alone(cold, requests):
    answers = [lora.generate(cold, [request], **SAMPLED)[0] for request in requests]
    assert len(set(map(tuple, answers))) == len(requests)
    return answers


def test_beside_others_chunked_and_cached(base, requests, alone):
    engine = lora.load(base, max_num_batched_tokens=29)
    for _ in range(2):
        assert lora.generate(engine, requests, **SAMPLED) == alone
    assert engine.counters["cached_tokens"] >= 4 * 64


def test_overlapped(base, requests, alone):
    own = lora.load(base)
    model = LoadedModel(own.spec, Late(own.runner), own.fingerprint, own.limits, own.adapter_layout, 2)
    assert lora.generate(engine := Engine(model), requests, **SAMPLED) == alone
    assert engine.counters["overlapped_steps"]


def test_preempted(base, cold, requests):
    long = SAMPLED | {"max_tokens": 200}  # so that the sequences outgrow their headroom
    blocks = cold.spec.cache.max_blocks(205, 8) * 3 // 2
    sizes = {"kv_cache_memory": blocks * cold.spec.cache.block_bytes, "max_num_batched_tokens": 8}
    engine = lora.load(base, 3, **sizes)
    assert lora.generate(engine, requests[5:], **long) == lora.generate(cold, requests[5:], **long)
    assert engine.counters["preemptions"]


def test_from_the_disk(base, requests, alone, tmp_path, monkeypatch):
    monkeypatch.setattr("baton_engine.kv.disk.reading._MAX_LAG_SECONDS", 60)
    for count in (2, 4):
        engine = lora.load(base, kv_disk_cache=tmp_path)
        assert lora.generate(engine, requests[:count], **SAMPLED) == alone[:count]
        engine.close()
    assert engine.counters["disk_tokens"] == 2 * 64


def test_through_a_transfer_that_is_judged_by_its_adapter(base, cold, requests, alone):
    class AwaitKV(StepHooks):
        def on_admitted(self, sequence):
            sequence.begin_receiving(64)

    def offer(adapter):
        """Compute the KV on one engine, and return the other's verdicts on it."""
        source = cold.add_prefill(
            Prompt(PROMPT[:64], "", CacheKey(), adapter=adapter), sequence.tokens.regime
        )
        cold.step()
        verdicts = []
        for part in list(receiver.parts):
            payload = decode.kv_cache.stage(
                cold.spec.cache.tables[part.table].name, cold.kv_cache.read(source, part)
            )
            verdicts.append(
                receiver.take(cold.kv_cache.describe("t", source.tokens, part, payload.checksum), payload)
            )
        cold.remove(source)
        return verdicts

    decode, adapter = lora.load(base, speculation=False), requests[1][1]
    sequence = driving.add(decode, PROMPT, range(70, 100), adapter=adapter, temperature=0.7, seed=3)
    decode.step(AwaitKV())
    receiver = KVReceiver("t", sequence, 64, decode.kv_cache, "reject")
    for other in (None, requests[2][1]):
        assert {(type(each), each.mismatch.field) for each in offer(other)} == {(Reject, "adapter")}
    assert set(offer(adapter)) == {Accept()}
    sequence.end_receiving()
    assert driving.finish(decode, {sequence: []}) == [alone[1]]
    assert decode.counters["computed_tokens"] == 99 - 64


def test_with_a_draft_model_that_has_no_adapter(base, requests, alone):
    engine = with_draft(base, base, lora=TWO_SLOTS)
    assert lora.generate(engine, requests, **SAMPLED) == alone
    assert 0 < acceptance(engine) < 1
    assert engine.draft_engine.adapter_layout is None


@pytest.mark.bits
def test_with_an_mtp_head(tmp_path):
    engine = test_mtp.drafting(test_mtp.with_head(tmp_path, "qwen3.5 with experts"), lora=TWO_SLOTS)
    plain = lora.load(tmp_path, speculation=False)
    requests = [(PROMPT, lora.seeded(plain.adapter_layout, 1)), (PROMPT, None)]
    assert lora.generate(engine, requests, **test_mtp.FEW) == lora.generate(plain, requests, **test_mtp.FEW)
    assert acceptance(engine) > 0


def test_a_cards_pool_leaves_room_for_the_slots(smollm, cache_folder):
    def pool_bytes(slots):
        settings = EngineSettings(cache_dir=cache_folder, lora=LoraSettings(True, slots, 8))
        return placement.resolve_settings(spec, settings, [Card("Stand-in", 2**32, True)]).kv_cache_memory

    spec = ModelSpec.read(smollm, EngineSettings(cache_dir=cache_folder))
    # In bfloat16, with ranks padded to 16: q, k and v as one op; o; gate, up and down; the head.
    slot_bytes = 2 * (30 * (32 * (576 + 960) + 16 * 2 * 576 + 3 * 16 * (576 + 1536)) + 16 * (576 + 49152))
    assert abs(pool_bytes(1) - pool_bytes(9) - 8 * slot_bytes) < spec.cache.block_bytes
    with pytest.raises(StartupError, match="--max-loras"):  # a fall back to the CPU would change the bits
        pool_bytes(256)
