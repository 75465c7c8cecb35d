"""LongRoPE on SmolLM2's trained weights, in float32, against uncached passes of transformers."""

import pytest
import tokenizers

from baton_engine.engine import Engine
from benchmarks import longrope_model
from tests.engine import driving
from tests.paths import ROOT

L = 70  # no multiple of a block
LENGTHS = (30, L - 6, L - 1, L, L + 1, L + 30)


@pytest.fixture(scope="module")
def folder(smollm, tmp_path_factory):
    return longrope_model.write(smollm, tmp_path_factory.mktemp("longrope"), L)


@pytest.fixture(scope="module")
def oracle(folder):
    return driving.Oracle(folder)


@pytest.fixture(scope="module")
def text(folder):
    words = " ".join((ROOT / "LICENSE").read_text().split())
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(words).ids


@pytest.fixture(scope="module")
def prompts(text):
    return [text[100 * n : 100 * n + length] for n, length in enumerate(LENGTHS)]


@pytest.fixture(scope="module")
def answers(folder, prompts):
    return driving.generate(driving.load(folder, dtype="float32"), prompts)


def test_short_crossing_and_long_sequences_in_one_batch_each_match_their_own_pass(oracle, prompts, answers):
    errors = [oracle.error(prompt, picks) for prompt, picks in zip(prompts, answers, strict=True)]
    print(errors)
    assert max(errors) < 0.001


def test_that_comparison_fails_when_the_stale_kv_is_kept(folder, oracle, prompts, monkeypatch):
    def keep_the_kv(_, sequence):
        sequence.rotation, sequence.max_computed_tokens = 1, sequence.max_length - 1
        sequence.tokens.change_regime("long")

    monkeypatch.setattr(Engine, "_change_regime", keep_the_kv)
    (picks,) = driving.generate(driving.load(folder, dtype="float32"), prompts[1:2])
    assert oracle.error(prompts[1], picks[:7]) < 0.001  # up to the boundary
    assert oracle.error(prompts[1], picks) > 0.1


def test_the_regime_is_the_sequences_own_whatever_the_chunks_and_the_context(folder, prompts, answers):
    assert (
        driving.generate(driving.load(folder, dtype="float32", max_num_batched_tokens=23), prompts) == answers
    )
    assert (
        driving.generate(driving.load(folder, dtype="float32", max_model_len=L), prompts[:1]) == answers[:1]
    )


@pytest.mark.parametrize("order", [(50, 90), (90, 50)], ids=["short first", "long first"])
def test_the_prefix_cache_never_hits_across_regimes(folder, oracle, text, order):
    engine = driving.load(folder, dtype="float32")
    for length in order:
        (picks,) = driving.generate(engine, [text[:length]], max_tokens=2)
    assert engine.counters["cached_tokens"] == 0
    assert oracle.error(text[:length], picks) < 0.001
    assert driving.generate(engine, [text[:length]], max_tokens=2) == [picks]
    assert engine.counters["cached_tokens"] == length // 16 * 16


def test_the_long_policy_never_crosses_and_agrees_on_long_prompts_only(folder, prompts, answers):
    engine = driving.load(folder, dtype="float32", rope_policy="long")
    crossing, long = driving.generate(engine, [prompts[1], prompts[-1]])
    assert engine.counters["crossings"] == 0
    assert long == answers[-1]
    assert crossing[0] != answers[1][0]
