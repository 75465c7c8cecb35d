"""Speculation changes no bit, whatever becomes of its drafts."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_engine.speculation.ngram import NgramMatcher, NgramProposer
from baton_engine.speculation.proposer import MAX_DRAFT_TOKENS, StepCost
from benchmarks.testbed import checkpoints
from benchmarks.testbed.checkpoints import BOUNDARY
from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving

# Among so few tokens a text repeats itself, and then departs from that, many times.
FEW = {"max_tokens": 90, "logit_bias": ((30, 9.0), (31, 9.0), (32, 8.0))}
PROMPTS = [random_prompt(length) for length in (3, BOUNDARY - 31, BOUNDARY + 9)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("phi3"), "phi3", **checkpoints.longrope(8, BOUNDARY))


def eager(folder, balanced_rows=64, **settings):
    with driving.fixed_costs(balanced_rows):
        return driving.load(folder, **settings)


def always_draft(monkeypatch, draft_after):
    def propose(proposer, lengths, seconds):
        return {
            each: draft_after(each.tokens.between(0, len(each.tokens)))[: lengths[each]] for each in lengths
        }

    monkeypatch.setattr(NgramProposer, "estimate", lambda *_: [1.0] * MAX_DRAFT_TOKENS)
    monkeypatch.setattr(NgramProposer, "propose", propose)


def tokens_of(picks):
    return [pick.token for pick in picks]


@pytest.mark.parametrize(
    "numerics", [{}, {"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "int8", "quantization": "int8"}], ids=str
)
@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 0.7, "seed": 1, "top_p": 0.9},
        {
            "temperature": 0.3,
            "seed": 2,
            "frequency_penalty": 0.05,
            "presence_penalty": 0.3,
            "repetition_penalty": 1.2,
        },
        {"temperature": 0.5, "seed": 3, "stop_tokens": (31,), "min_tokens": 50},
    ],
    ids=["greedy", "seeded", "penalties", "stops"],
)
def test_answers_keep_their_bits_across_the_boundary(folder, numerics, sampling):
    plain, engine = driving.load(folder, **numerics, speculation=False), eager(folder, **numerics)
    assert driving.generate(engine, PROMPTS, **FEW, **sampling) == driving.generate(
        plain, PROMPTS, **FEW, **sampling
    )
    assert engine.counters["drafted_tokens"] > engine.counters["accepted_draft_tokens"] > 0
    assert engine.counters["crossings"] == plain.counters["crossings"] > 0
    assert plain.counters["drafted_tokens"] == 0


@pytest.mark.parametrize("seed", range(12))
def test_any_draft_in_any_pool_leaves_the_answers_and_the_cache_as_they_were(folder, seed, monkeypatch):
    generator, sampling = random.Random(seed), {"max_tokens": 40, "temperature": 1.0, "seed": seed}
    plain = driving.load(folder, speculation=False, enable_prefix_caching=False)
    expected = driving.generate(plain, PROMPTS, **sampling)
    texts = [prompt + tokens_of(picks) for prompt, picks in zip(PROMPTS, expected, strict=True)]
    missed = []

    def true_and_then_false(tokens):
        text = next(text for text in texts if text[: len(tokens)] == tokens)
        draft = text[len(tokens) :][: generator.randrange(20)] + [5] * generator.randrange(20)
        missed.append([*tokens, *draft, 6])
        return draft

    with monkeypatch.context() as patch:
        always_draft(patch, true_and_then_false)
        pool = generator.randint(12, 30) * plain.spec.cache.block_bytes
        engine = eager(folder, kv_cache_memory=pool, max_num_batched_tokens=generator.choice([7, 40, 256]))
        assert driving.generate(engine, PROMPTS, **sampling) == expected
    assert engine.counters["accepted_draft_tokens"] > 0
    again = [*texts, *generator.sample(missed, 3)]
    assert driving.generate(engine, again, max_tokens=1) == driving.generate(plain, again, max_tokens=1)


def test_a_drafted_token_that_turns_nan_does_not_fail_the_request(folder, tmp_path, monkeypatch):
    path = shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    weights = load_file(path)
    weights["model.embed_tokens.weight"][7] = torch.nan
    save_file(weights, path)
    always_draft(monkeypatch, lambda _: [7])
    expected = driving.generate(driving.load(path.parent, speculation=False), PROMPTS)
    assert [len(picks) for picks in expected] == [12] * 3
    assert driving.generate(eager(path.parent), PROMPTS) == expected


def test_real_weights_quote_a_text_in_a_fraction_of_the_steps(smollm):
    passage = random_prompt(60)
    engine = eager(smollm)
    (picks,) = driving.generate(engine, [passage * 2 + passage[:4]], max_tokens=36)
    assert tokens_of(picks) == passage[4:40]
    assert engine.counters["accepted_draft_tokens"] >= 30


def test_a_step_that_is_bound_by_arithmetic_gets_no_draft(folder):
    engine = eager(folder, balanced_rows=3)
    driving.generate(engine, [[30] * length for length in (5, 6, 7)], max_tokens=20, logit_bias=((30, 99.0),))
    assert engine.counters["drafted_tokens"] == 0


def guess_after(tokens):
    matcher = NgramMatcher()
    matcher.extend(tokens)
    return matcher.guess


def test_the_longest_and_latest_match_is_continued_and_a_loop_goes_round():
    assert guess_after([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3])[:3] == [4, 9, 2]
    assert guess_after([2, 3, 4, 2, 3, 5, 2, 3])[:2] == [5, 2]
    assert guess_after([0xD800, 7, 0xD800, 7]) == ([0xD800, 7] * 8)[:MAX_DRAFT_TOKENS]
    assert guess_after([1, 2, 3, 1]) == []


def test_it_backs_off_while_guesses_miss_and_returns_when_they_hit():
    matcher, min_chance, tokens = NgramMatcher(), StepCost(1, 16).min_chance, []
    for fresh in range(100, 121):  # 1 and 2 are never followed by the same token
        tokens += [fresh, 1, 2]
        matcher.extend(tokens[-3:])
    assert matcher.chances(min_chance) == []
    for token in tokens[:20]:
        matcher.extend([token])
    assert len(matcher.chances(min_chance)) > 5
