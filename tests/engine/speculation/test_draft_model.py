"""A draft model changes no bit, whether it is good, useless or broken."""

from unittest import mock

import pytest

from baton_config.settings import StartupError
from baton_engine.engine import Engine, LoadedModel
from baton_engine.loading import loader
from baton_engine.loading.loader import Draft
from baton_engine.settings import Speculation
from baton_engine.speculation.draft_model import DraftLengthPolicy, DraftModelProposer
from baton_engine.speculation.proposer import StepCost
from benchmarks.testbed import checkpoints
from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving
from tests.engine.families import CASES
from tests.engine.speculation.test_speculation import eager

PROMPTS = [random_prompt(length) for length in (3, 70, 300)]
SAMPLINGS = {
    "greedy": {"max_tokens": 60},
    "sampled": {"max_tokens": 60, "temperature": 1.0, "seed": 2, "top_p": 0.9, "frequency_penalty": 0.5},
}
KINDS = ["llama 3", "phi-4-mini", "gpt-oss", "qwen3.5 with experts", "lfm2"]


def written(folder, case, **changes):
    family, fields = CASES[case]
    return checkpoints.write(folder, family, **fields | changes)


def model_of(engine):
    return LoadedModel(engine.spec, engine.runner, engine.fingerprint, engine.limits)


def free_drafts():
    """A draft model that is made inside is taken to cost nothing, so that no test depends on the clock."""
    return mock.patch(
        "baton_engine.speculation.draft_model.DraftLengthPolicy", lambda _, most: DraftLengthPolicy(0, most)
    )


def free_draft_model(folder, target):
    with free_drafts():
        return DraftModelProposer(Engine(model_of(driving.load(folder))), target, None)


def with_draft(folder, draft, quantization="none", **settings):
    with free_drafts(), mock.patch.object(loader, "DraftModelProposer", wraps=DraftModelProposer) as made:
        engine = eager(folder, draft=Draft(draft, Speculation(quantization=quantization)), **settings)
    engine.draft_engine = made.call_args.args[0]
    return engine


def acceptance(engine):
    return engine.counters["accepted_draft_tokens"] / engine.counters["drafted_tokens"]


@pytest.mark.parametrize("case", KINDS)
@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
def test_a_twin_a_rough_twin_and_a_stranger_all_leave_the_bits(tmp_path, case, sampling, caplog):
    folder, stranger = written(tmp_path / "own", case), written(tmp_path / "other", case, seed=1)
    expected = driving.generate(driving.load(folder, speculation=False), PROMPTS, **sampling)
    engines = with_draft(folder, folder), with_draft(folder, folder, "int4"), with_draft(folder, stranger)
    for engine in engines:
        assert driving.generate(engine, PROMPTS, **sampling) == expected
        engine.step()
        assert engine.draft_engine.stats().num_blocks_in_use == 0
    twin, rough, useless = map(acceptance, engines)
    if case != "phi-4-mini":  # where the draft has the long regime throughout
        assert twin > 0.95  # so it draws with the target's noise and penalties, and its own KV is right
    assert twin > rough > useless
    assert "failed" not in caplog.text


@pytest.mark.parametrize("case", ["llama 3", "gpt-oss", "lfm2"])
@pytest.mark.parametrize("rows", [7, 40])
def test_small_steps_and_a_draft_pool_too_small_for_all_leave_the_bits(tmp_path, case, rows, caplog):
    folder, prompts = written(tmp_path, case), [random_prompt(length) for length in range(20, 100, 10)]
    plain = driving.load(folder, speculation=False)
    pool = 5 * plain.spec.cache.max_blocks(160, rows) * plain.spec.cache.block_bytes
    engine = with_draft(folder, folder, kv_cache_memory=pool, max_num_batched_tokens=rows)
    assert driving.generate(engine, prompts, max_tokens=50) == driving.generate(plain, prompts, max_tokens=50)
    assert acceptance(engine) > 0.9 and "failed" not in caplog.text


def test_a_draft_model_that_raises_fails_no_request(tmp_path, monkeypatch):
    engine = with_draft(written(tmp_path, "llama 3"), tmp_path)
    monkeypatch.setattr(engine.draft_engine.runner, "run", lambda *_: 1 / 0)
    assert driving.generate(engine, PROMPTS) == driving.generate(driving.load(tmp_path), PROMPTS)


def test_a_draft_model_that_gives_nan_fails_no_request(tmp_path, monkeypatch):
    engine = with_draft(written(tmp_path, "llama 3"), tmp_path)
    run = engine.draft_engine.runner.run

    def broken_from_80_on(chunks, rows):
        return run(chunks, rows)._replace(broken=[chunk.position > 80 for chunk in chunks])

    monkeypatch.setattr(engine.draft_engine.runner, "run", broken_from_80_on)
    expected = driving.generate(driving.load(tmp_path), PROMPTS, max_tokens=60)
    assert driving.generate(engine, PROMPTS, max_tokens=60) == expected
    engine.step()
    assert engine.draft_engine.stats().num_blocks_in_use == 0 < engine.counters["accepted_draft_tokens"]


def test_one_tokenizer_is_needed_but_the_tables_may_be_padded(tmp_path):
    folder, padded, other = (
        checkpoints.write_tokenizer(written(tmp_path / name, "llama 3", vocab_size=size))
        for name, size in (("own", 1000), ("padded", 1200), ("other", 1000))
    )
    for target, draft in ((folder, padded), (padded, folder)):
        expected = driving.generate(driving.load(target), PROMPTS, max_tokens=40)
        assert driving.generate(with_draft(target, draft), PROMPTS, max_tokens=40) == expected
    tokenizer = other / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|im_end|>", "<|end|>"))
    with pytest.raises(StartupError, match=r"other has another vocabulary.*tokenizer"):
        with_draft(folder, other)


def drafted_lengths(hits, step_cost, token_cost=0.05, steps=600):
    policy, lengths = DraftLengthPolicy(token_cost, 15), []
    acceptance = policy.acceptance
    for _ in range(steps):
        lengths.append(length := len(policy.chances(acceptance, step_cost, [])))
        if length:
            acceptance = policy.learn_acceptance(acceptance, [1] * length, [int(hits)] * length)
        else:
            acceptance = policy.recover(acceptance, step_cost)
    return lengths


def test_the_length_follows_acceptance_and_cost_down_to_none():
    assert drafted_lengths(True, StepCost(1, 16))[-1] == 15
    assert 0 < sum(drafted_lengths(False, StepCost(1, 16))[100:]) < 25  # it still tries, now and then
    assert not any(drafted_lengths(True, StepCost(1, 16), token_cost=1.0))
    assert not any(drafted_lengths(True, StepCost(15, 16)))
