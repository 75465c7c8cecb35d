"""The sampling fields, from the request to the token."""

import math
from collections import Counter

import pytest

from benchmarks.testbed.answers import counter, wait_for_counter
from benchmarks.testbed.prompts import random_prompt
from tests.end_to_end.api.asking import bits, complete, tokenize

PENALTIES = {"presence_penalty": 0.7, "frequency_penalty": 0.3, "repetition_penalty": 1.3}


def greedy(fleet, prompt, **fields):
    return complete(fleet, prompt, **{"logprobs": 20, "ignore_eos": True} | fields).choices[0]


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 0.6), (-1, 1.6)])
def test_each_token_is_the_likeliest_after_openais_penalties(tiny_server, presence, frequency):
    """A bias leaves three tokens to choose from, and echo tells how likely each is."""
    prompt, three = [100, 101, 100], [100, 101, 102]
    asked = {"logit_bias": dict.fromkeys(three, 100), "logprobs": None}
    output = greedy(
        tiny_server, prompt, presence_penalty=presence, frequency_penalty=frequency, **asked
    ).token_ids
    assert output != greedy(tiny_server, prompt, **asked).token_ids
    for place, token in enumerate(output):
        drawn = Counter(output[:place])
        options = [[*prompt, *output[:place], other] for other in three]
        scored = complete(tiny_server, options, echo=True, max_tokens=0, logprobs=0).choices
        scores = {
            other: choice.logprobs.token_logprobs[-1] - presence * (other in drawn) - frequency * drawn[other]
            for other, choice in zip(three, scored, strict=True)
        }
        assert token == max(scores, key=scores.get)


def test_only_the_repetition_penalty_counts_the_prompt(server):
    prompt = tokenize(server, " one two" * 4)
    assert (
        greedy(server, prompt, max_tokens=1, presence_penalty=2, frequency_penalty=2).token_ids == prompt[:1]
    )
    assert greedy(server, prompt, max_tokens=1, repetition_penalty=100).token_ids[0] not in prompt


def test_a_bias_moves_the_choice_by_its_value_and_leaves_log_probabilities_alone(tiny_server):
    plain = greedy(tiny_server, "Hi", max_tokens=1)
    (top,) = plain.logprobs.top_logprobs
    (_, best), (second, next_best), *_ = top.items()
    for excess, expected in ((-0.01, plain.text), (0.01, second)):
        bias = {plain.token_ids[0]: next_best - best - excess}
        biased = greedy(tiny_server, "Hi", max_tokens=1, logit_bias=bias)
        assert (biased.text, biased.logprobs.top_logprobs) == (expected, [top])


@pytest.mark.parametrize("name", ["top_k", "top_p", "min_p"])
def test_a_filter_keeps_just_the_tokens_that_it_names(tiny_server, name):
    (top,) = greedy(tiny_server, "Hi", max_tokens=1).logprobs.top_logprobs
    odds = [math.exp(logprob) for logprob in top.values()]
    for_three = {"top_k": 3, "top_p": sum(odds[:2]) + odds[2] / 2, "min_p": (odds[2] + odds[3]) / 2 / odds[0]}
    reply = complete(tiny_server, "Hi", max_tokens=1, n=128, temperature=1, seed=0, **{name: for_three[name]})
    assert {choice.text for choice in reply.choices} == set(list(top)[:3])


def test_only_allowed_tokens_are_sampled_and_no_bad_word_is_completed(tiny_server):
    a, b, c = (tokenize(tiny_server, word)[0] for word in (" a", " b", " c"))
    asked = {"allowed_token_ids": [a, b, c], "temperature": 2, "seed": 0, "max_tokens": 80, "logprobs": None}
    free = greedy(tiny_server, "Hi", **asked)
    assert set(free.token_ids) == {a, b, c} and " a b" in free.text and " c c a" in free.text
    text = greedy(tiny_server, "Hi", bad_words=["a b", "c c a"], **asked).text
    assert " a b" not in text and " c c a" not in text and " b a" in text and " c c b" in text
    assert set(greedy(tiny_server, "Hi", bad_words=["a"], **asked).token_ids) == {b, c}


def test_only_a_seed_makes_a_sampled_request_repeat(tiny_server):
    def tokens(seed):
        return tuple(greedy(tiny_server, "Hi", temperature=1, seed=seed).token_ids)

    assert tokens(-2) == tokens(-2)
    assert len({tokens(seed) for seed in (-2, 0, 1, -1, -1, None, None)}) == 7


def test_a_seeded_request_with_penalties_is_the_same_after_preemption(cramped_server):
    prompts = [random_prompt(70, seed) for seed in range(5)]
    # The bias makes tokens recur, so that the penalties decide.
    asked = PENALTIES | {"logit_bias": dict.fromkeys(range(100, 110), 12), "temperature": 1, "seed": 3}
    asked |= {"max_tokens": 150, "ignore_eos": True, "logprobs": 0}
    alone = [bits(complete(cramped_server, prompt, **asked).choices[0]) for prompt in prompts]
    before = counter(cramped_server, "decode", "preemptions")
    assert list(map(bits, complete(cramped_server, prompts, **asked).choices)) == alone
    wait_for_counter(cramped_server, "decode", "preemptions", before + 1)
