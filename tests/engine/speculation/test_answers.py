"""Drafts from earlier answers: who gets them, and what they may cost in memory."""

import random
import tracemalloc

import pytest

from baton_engine.speculation.answers import END_OF_ANSWER, EarlierAnswers, as_text
from baton_engine.speculation.ngram import NgramMatcher
from baton_wire.cache_key import CacheKey
from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving
from tests.engine.speculation.test_speculation import eager

PROMPT, SAMPLING = random_prompt(30), {"max_tokens": 40, "temperature": 2.0}  # too hot to repeat itself


def answer_and_steps(engine, **settings):
    before = engine.stats().num_steps
    return driving.generate(engine, [PROMPT], **SAMPLING | settings), engine.stats().num_steps - before


def test_an_answer_is_drafted_again_under_its_own_cache_key_alone(tiny_llama):
    engine = eager(tiny_llama)
    expected = answer_and_steps(engine, salt="own")
    assert answer_and_steps(engine, salt="other") == expected
    assert engine.counters["drafted_tokens"] == 0
    answer, steps = answer_and_steps(engine, salt="own")
    assert answer == expected[0] and steps <= 4


@pytest.mark.parametrize("how", ["reset after it", "reset during it", "no prefix caching"])
def test_an_answer_is_forgotten_whenever_its_kv_is(tiny_llama, how):
    engine = eager(tiny_llama, enable_prefix_caching=how != "no prefix caching")
    results = {driving.add(engine, PROMPT, range(30, 70), temperature=2.0): []}
    driving.step(engine, results)
    if how == "reset during it":
        engine.reset_prefix_cache()
    expected = driving.finish(engine, results)
    if how == "reset after it":
        engine.reset_prefix_cache()
    assert answer_and_steps(engine) == (expected, 40)


def guess_after(tokens, *answers):
    matcher = NgramMatcher()
    matcher.extend(tokens, "".join(as_text(answer) + END_OF_ANSWER for answer in answers))
    return matcher.guess


def test_the_longer_match_wins_and_a_guess_ends_with_its_answer():
    assert guess_after([9, 1, 2, 3], [1, 2, 3, 4], [1, 2, 3, 5, 6], [7, 7]) == [5, 6]
    assert guess_after([9, 1, 2, 3], [9, 1, 2, 3, 4], [1, 2, 3, 5]) == [4]
    assert guess_after([1, 2, 3, 8, 1, 2, 3], [1, 2, 3, 4])[0] == 8
    assert guess_after([2, 3, 8, 1, 2, 3], [1, 2, 3, 4]) == [4]
    assert guess_after([2, 3, 8, 1, 2, 3], [1, 2, 3], [4])[0] == 8
    assert guess_after([1, 2, 3], [1], [2, 3, 4]) == []


@pytest.mark.parametrize(("num_keys", "longest"), [(1, 9000), (20, 3000), (10**6, 2)])
def test_the_count_bounds_the_true_memory_and_the_latest_answer_stays(num_keys, longest):
    generator, limit = random.Random(0), 600_000
    tracemalloc.start()
    try:
        answers = EarlierAnswers(limit)
        for _ in range(120 if longest > 2 else 1500):
            key = CacheKey(f"{generator.randrange(num_keys):064}")
            answers.add(key, [generator.randrange(250_000)] * (length := generator.randint(1, longest)))
            if generator.random() < 0.3:
                assert len(answers.text(key)) > length
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert limit / 3 < used < answers.num_bytes + 2000 and answers.num_bytes <= limit
