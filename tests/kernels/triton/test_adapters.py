"""LoRA adapters through the whole engine on the Triton kernels: accuracy against PEFT, and the promise."""

import pytest

from benchmarks.testbed import checkpoints
from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving, lora
from tests.engine.families import CASES
from tests.kernels import adapters
from tests.kernels.triton.card import HALF, INTERPRETED

pytestmark = [pytest.mark.sweep] if INTERPRETED else []

SHORT, LONG = (random_prompt(length) for length in ((3, 20) if INTERPRETED else (3, 95)))
OUTPUT = {"max_tokens": 2 if INTERPRETED else 24}
SIZES = {"backend": "triton", "max_num_batched_tokens": 16 if INTERPRETED else 32, "max_num_seqs": 8}


@pytest.fixture(scope="module", params=["qwen2", "qwen3 with experts", "qwen3.5 with experts"])
def base(request, tmp_path_factory):
    """A dense model, one with experts, and a hybrid."""
    family, fields = CASES[request.param]
    return checkpoints.write(tmp_path_factory.mktemp(family), family, **fields)


@pytest.mark.usefixtures("self_test")
def test_it_is_within_a_thousandth_of_peft(base, tmp_path):
    engine, folder = lora.load(base, dtype="float32", **SIZES), lora.write(tmp_path, base)
    adapted, plain = lora.generate(engine, [(LONG, lora.read(folder, engine)), (LONG, None)], **OUTPUT)
    peft = lora.oracle(folder, base)
    assert peft.error(LONG, adapted) < 0.001
    assert peft.error(LONG, plain) > 0.1


@pytest.mark.parametrize(("dtype", "gated"), [(HALF, True), ("float32", False)])
def test_each_row_gets_its_own_embeddings_norm_experts_and_logits(dtype, gated):
    adapters.check_rarer_kinds("triton", dtype, gated=gated)


@pytest.mark.usefixtures("self_test")
def test_every_rarer_kind_is_within_a_thousandth_of_peft(tmp_path):
    family, fields = CASES["qwen3 with experts"]
    base = checkpoints.write(tmp_path / "base", family, **fields)
    engine = lora.load(base, dtype="float32", room=lora.EVERY_KIND, **SIZES)
    folder = lora.write_every_kind(tmp_path / "adapter", base)
    (adapted,) = lora.generate(engine, [(LONG, lora.read(folder, engine))], **OUTPUT)
    assert lora.oracle(folder, base).error(LONG, adapted) < 0.001


def test_its_bits_depend_on_its_own_adapter_alone(base):
    """Three adapters share two slots, and rows without one get the bits of an engine without slots."""
    sampled = {"temperature": 0.5, "seed": 5, **OUTPUT}
    settings = SIZES | {"dtype": "float32" if INTERPRETED else "bfloat16"}
    engine, without_slots = lora.load(base, **settings), driving.load(base, **settings)
    assert engine.fingerprint == without_slots.fingerprint
    layout = engine.adapter_layout
    own = lora.seeded(layout, 1, rank=8), lora.seeded(layout, 2, only="v_proj"), lora.seeded(layout, 3)
    requests = [(LONG, own[0]), (LONG, own[1]), (SHORT, own[2]), (SHORT, own[0])]
    alone = [lora.generate(engine, [request], **sampled)[0] for request in requests]
    alone += lora.generate(without_slots, [(LONG, None)], **sampled)
    assert len({tuple(picks) for picks in alone}) == len(alone)
    assert engine.counters["cached_tokens"] == 0

    engine.reset_prefix_cache()
    for _ in range(2):
        assert lora.generate(engine, [*requests, (LONG, None)], **sampled) == alone
    assert engine.counters["cached_tokens"] > 0
