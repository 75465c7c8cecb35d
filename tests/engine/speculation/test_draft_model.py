"""A draft model changes no bit, whether it is good, useless or broken."""

import math
import os
import random
from pathlib import Path
from unittest import mock

import pytest

from baton_config.settings import StartupError
from baton_engine.engine import Engine
from baton_engine.loaded_model import LoadedModel
from baton_engine.loading import loader
from baton_engine.loading.loader import Draft
from baton_engine.settings import EngineSettings, Speculation
from baton_engine.speculation.draft_length import DraftLengthPolicy
from baton_engine.speculation.draft_model import DraftModelProposer
from baton_engine.speculation.proposer import StepCost
from baton_kernels.step import SampledToken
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


def draft_length(policy, acceptance, step_cost, probabilities, is_right):
    """Draft tokens that the model gives these probabilities, and learn whether each `is_right`."""
    if not (draft := policy.begin(acceptance, step_cost, [])):
        return 0
    for probability in probabilities:
        if not draft.add(SampledToken(1, math.log(probability), ())):
            break
    policy.learn_acceptance(draft, [int(is_right(each)) for each in probabilities])
    return draft.num_worthwhile


def drafted_lengths(hits, step_cost, token_cost=0.05, steps=600):
    policy = DraftLengthPolicy(token_cost, 15)
    acceptance = policy.first_estimate()
    return [draft_length(policy, acceptance, step_cost, [0.5] * 15, lambda _: hits) for _ in range(steps)]


def test_the_length_follows_acceptance_and_cost_down_to_none():
    assert drafted_lengths(True, StepCost(1, 16))[-1] == 15
    assert sum(drafted_lengths(False, StepCost(1, 16))[100:]) < 25
    assert not any(drafted_lengths(True, StepCost(1, 16), token_cost=1.0))
    assert not any(drafted_lengths(True, StepCost(15, 16)))


def test_a_draft_model_that_has_missed_is_tried_again_and_taken_back():
    policy = DraftLengthPolicy(0.05, 15)
    acceptance = policy.first_estimate()
    for hits in [False] * 600 + [True] * 200:
        length = draft_length(policy, acceptance, StepCost(1, 16), [0.5] * 15, lambda _, hits=hits: hits)
    assert length == 15


def test_a_draft_ends_where_its_model_is_unsure_and_runs_on_where_it_is_sure():
    policy, generator = DraftLengthPolicy(0.1, 15), random.Random(0)
    acceptance = policy.first_estimate()
    for _ in range(300):
        num_sure = generator.randrange(8)
        probabilities = [0.99] * num_sure + [0.1] + [0.99] * 7
        length = draft_length(policy, acceptance, StepCost(1, 16), probabilities, lambda each: each > 0.5)
        assert num_sure <= length <= num_sure + 1


def test_the_draft_model_stops_computing_where_it_is_unsure(tiny_llama):
    """With random weights it is never sure, and it has had no time to learn that its twin agrees."""
    engine = with_draft(tiny_llama, tiny_llama)
    driving.step(engine, {driving.add(engine, PROMPTS[0], range(3, 40)): []})
    assert 0 < engine.counters["drafted_tokens"] <= engine.draft_engine.stats().num_steps < 5


@pytest.mark.parametrize(("target", "draft"), [("none", "int8"), ("int8", "int8"), ("int4", "int4")])
def test_the_draft_models_default_format_follows_the_targets(tiny_llama, target, draft):
    settings = EngineSettings(quantization=target, cache_dir=Path(os.environ["BATON_CACHE_DIR"]))
    assert Draft(tiny_llama, Speculation()).settings(settings).quantization == draft
