"""Steps that are planned while the one before is in flight."""

import random

import pytest

from baton_engine.engine import Engine
from baton_engine.loaded_model import LoadedModel
from baton_engine.speculation.ngram import NgramProposer
from benchmarks.testbed import checkpoints
from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving
from tests.engine.ledger import Late
from tests.engine.speculation.test_draft_model import free_draft_model, model_of, written


def overlapping(loaded, raises=lambda: False, proposer=NgramProposer):
    model = LoadedModel(loaded.spec, Late(loaded.runner, raises), loaded.fingerprint, loaded.limits)
    with driving.fixed_costs():
        return Engine(model, proposer=proposer and proposer())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rope = checkpoints.longrope(8, checkpoints.BOUNDARY)
    return checkpoints.write(tmp_path_factory.mktemp("phi3"), "phi3", **rope)


@pytest.fixture(scope="module", params=["longrope", "gpt-oss", "qwen3.5 with experts"])
def any_cache(request, folder, tmp_path_factory):
    """Full attention alone, with sliding windows, and with recurrent state."""
    return folder if request.param == "longrope" else written(tmp_path_factory.mktemp("model"), request.param)


def random_request(generator):
    length, output = generator.randrange(1, 130), generator.randrange(1, 40)
    settings = {"temperature": 1, "seed": generator.getrandbits(8), "stop_tokens": tuple(range(0, 500, 25))}
    if generator.random() < 0.5:
        settings |= {"repetition_penalty": 1.3, "frequency_penalty": 2, "min_tokens": 5}
    elif generator.random() < 0.7:  # an answer of few distinct tokens repeats itself, and so gets drafts
        settings |= {"logit_bias": ((7, 40.0), (8, 38.0))}
    first = generator.choice([1, length, length])
    return random_prompt(130, generator.randrange(3))[:length], range(first, length + output), settings


def add(engine, name, tokens, reported, settings):
    return driving.add(engine, tokens, reported, str(name), **settings)


@pytest.mark.parametrize("speculation", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_no_bit_moves_among_stops_crossings_preemptions_cancellations_and_steps_that_raise(
    any_cache, seed, speculation
):
    generator, plain = random.Random(seed), driving.load(any_cache, speculation=False)
    requests = [random_request(generator) for _ in range(40)]
    expected = driving.finish(plain, {add(plain, at, *each): [] for at, each in enumerate(requests)})

    cache, rate = plain.spec.cache, (0.4, 0.05)[seed // 2]  # of arrivals: only small steps get drafts
    pool = cache.max_blocks(170, 40) * (2, 40)[seed % 2] * cache.block_bytes
    loaded = driving.load(any_cache, kv_cache_memory=pool, max_num_batched_tokens=40)
    picks, cancelled, raised_at = {}, set(), [-100]

    def raises():
        """Now and then, but not twice for one chunk, which would be taken for its request's fault."""
        if engine.stats().num_steps > raised_at[-1] + 40 and generator.random() < 0.03:
            raised_at.append(engine.stats().num_steps)
            return True
        return False

    engine = overlapping(loaded, raises, NgramProposer if speculation else None)
    while len(picks) < len(requests) or driving.is_busy(engine):
        if len(picks) < len(requests) and generator.random() < rate:
            picks[add(engine, len(picks), *requests[len(picks)])] = []
        if (running := [each for each in picks if each.holds_blocks]) and generator.random() < 0.02:
            cancelled.add(victim := generator.choice(running))
            engine.remove(victim)
        driving.step(engine, picks)

    for (sequence, own), whole in zip(picks.items(), expected, strict=True):
        assert own == (whole[: len(own)] if sequence in cancelled else whole)
    assert engine.stats().num_blocks_in_use == 0 and engine.runner.num_carried_tokens > 50 and raised_at[1:]
    if seed or not cache.state_blocks:  # otherwise a queue always waits for the blocks that drafts would take
        assert (engine.counters["accepted_draft_tokens"] > 0) == speculation


@pytest.mark.parametrize("seed", range(3))
def test_the_smallest_pool_that_holds_a_sequence_serves_it_without_preemption(any_cache, seed):
    prompts, roomy = [random_prompt(150, seed)], driving.load(any_cache)
    rows, cache = (7, 32, 64)[seed], roomy.spec.cache
    pool = cache.max_blocks(200, rows) * cache.block_bytes
    engine = overlapping(driving.load(any_cache, kv_cache_memory=pool, max_num_batched_tokens=rows))
    assert driving.generate(engine, prompts, max_tokens=50) == driving.generate(roomy, prompts, max_tokens=50)
    assert not engine.counters["preemptions"]


def test_what_overlapped_steps_leave_in_the_prefix_cache_serves_the_next_turn(any_cache):
    engine, cold = overlapping(driving.load(any_cache), proposer=None), driving.load(any_cache)
    prompt = random_prompt(10)
    (picks,) = driving.generate(engine, [prompt], max_tokens=30)
    turn = [prompt + [pick.token for pick in picks]]
    assert driving.generate(engine, turn) == driving.generate(cold, turn)
    assert engine.counters["cached_tokens"] == 32


def test_a_row_that_always_raises_fails_its_request_alone(any_cache, monkeypatch):
    """Its state is dropped when it first raises, so it takes several steps to get there again."""

    def run(chunks, draws):
        if any(chunk.position <= 45 < chunk.position + len(chunk.tokens) for chunk in chunks):
            raise IndexError("a bug")
        return usual(chunks, draws)

    prompts = [random_prompt(length, length) for length in (40, 5, 20)]
    loaded = driving.load(any_cache, max_num_batched_tokens=8)
    expected, usual = driving.generate(loaded, prompts), loaded.runner.run
    monkeypatch.setattr(loaded.runner, "run", run)
    failure, *others = driving.generate(overlapping(loaded), prompts)
    assert (failure.code, others) == ("step_failed", expected[1:])


def test_one_stream_overlaps_while_it_has_no_guess_and_computes_nothing_past_its_end(folder):
    engine = overlapping(driving.load(folder))
    (picks,) = driving.generate(engine, [random_prompt(20, 0)], max_tokens=30, temperature=100)
    assert len(picks) == engine.stats().num_steps == 30 and engine.runner.num_carried_tokens == 29
    assert engine.counters["computed_tokens"] == 20 + 29


def test_the_pipeline_drains_for_guesses_that_come_true_and_fills_again_when_they_stop(folder):
    # The bias makes the answer one token over and over, until the penalty has outgrown it.
    settings = {"logit_bias": ((7, 80.0),), "frequency_penalty": 2, "max_tokens": 100}
    engine, prompts = overlapping(driving.load(folder)), [random_prompt(4, 0)]
    expected = driving.generate(driving.load(folder, speculation=False), prompts, **settings)
    assert driving.generate(engine, prompts, **settings) == expected
    assert engine.counters["accepted_draft_tokens"] > 20 and engine.runner.num_carried_tokens > 40


def test_a_draft_model_gets_its_drained_steps(any_cache):
    loaded, prompts = driving.load(any_cache), [random_prompt(20)]
    expected = driving.generate(driving.load(any_cache), prompts, max_tokens=40)
    engine = overlapping(loaded, proposer=lambda: free_draft_model(any_cache, model_of(loaded)))
    assert driving.generate(engine, prompts, max_tokens=40) == expected
    assert engine.counters["accepted_draft_tokens"] > 20


def test_a_new_request_joins_the_next_step_and_waits_for_no_drain(folder):
    engine = overlapping(driving.load(folder))
    driving.add(
        engine, [7] * 30, range(30, 60), "stream", logit_bias=((7, 80.0),)
    )  # its guess is worth a drain
    for _ in range(2):
        engine.step()
    newcomer = driving.add(engine, [3, 4, 5], range(3, 9), "newcomer")
    engine.step()
    assert (newcomer.num_computed_tokens, newcomer.num_scheduled_tokens) == (0, 3)
