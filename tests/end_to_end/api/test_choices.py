"""`n`, and lists of prompts."""

import math
import operator
from collections import Counter, defaultdict
from itertools import combinations

import pytest

from benchmarks.testbed.answers import at_once, counter, wait_for_counter
from benchmarks.testbed.prompts import random_prompt
from tests.end_to_end.api.asking import bits, complete

SEEDED = {"temperature": 1, "seed": 7, "max_tokens": 8, "ignore_eos": True, "logprobs": 0}


def transfers(fleet):
    return fleet.status()["transfers"]["accepted"]


def test_twenty_requests_of_three_choices_end_each_index_once_and_compute_each_prompt_once(tiny_server):
    prompts = [random_prompt(200, seed) for seed in range(20)]
    options = {"n": 3, "stream": True, "stream_options": {"include_usage": True}}
    transferred, shared = transfers(tiny_server), counter(tiny_server, "decode", "cached_tokens")
    streams = at_once(lambda prompt: list(complete(tiny_server, prompt, **options, **SEEDED)), prompts)
    assert transfers(tiny_server) - transferred == 20
    wait_for_counter(tiny_server, "decode", "cached_tokens", shared + 20 * 2 * 192)

    for prompt, (*chunks, last) in zip(prompts, streams, strict=True):
        tokens, endings = defaultdict(list), Counter()
        for (choice,) in (chunk.choices for chunk in chunks):
            assert not endings[choice.index]
            tokens[choice.index] += choice.token_ids
            endings[choice.index] += choice.finish_reason is not None
        assert endings == {0: 1, 1: 1, 2: 1}
        assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (200, 24)
        assert last.usage.prompt_tokens_details.cached_tokens == 0
        alone = complete(tiny_server, prompt, n=3, **SEEDED).choices
        assert tokens == {choice.index: choice.token_ids for choice in alone}
        assert len(set(map(tuple, tokens.values()))) == 3


def test_a_list_of_prompts_gives_the_choices_of_each_in_order(tiny_server):
    prompts = [random_prompt(length) for length in (150, 3, 90)]
    transferred = transfers(tiny_server)
    together = complete(tiny_server, prompts, n=2, **SEEDED)
    assert transfers(tiny_server) - transferred == 2
    apart = [choice for prompt in prompts for choice in complete(tiny_server, prompt, n=2, **SEEDED).choices]
    assert [choice.index for choice in together.choices] == list(range(6))
    assert list(map(bits, together.choices)) == list(map(bits, apart))
    assert (together.usage.prompt_tokens, together.usage.completion_tokens) == (243, 48)


def test_a_choice_does_not_depend_on_how_many_there_are(tiny_server):
    one, many = (complete(tiny_server, "Once", n=n, **SEEDED).choices for n in (1, 128))
    assert (bits(one[0]), len(many)) == (bits(many[0]), 128)


def test_equal_prompts_in_a_list_get_different_answers_and_the_first_gets_the_answer_it_has_alone(
    tiny_server,
):
    prompt, other = random_prompt(20), random_prompt(20, seed=1)
    unseeded = complete(tiny_server, [prompt] * 4, **SEEDED | {"seed": None}).choices
    assert len({tuple(choice.token_ids) for choice in unseeded}) == 4

    first, _, second = map(bits, complete(tiny_server, [prompt, other, prompt], **SEEDED).choices)
    assert first == bits(complete(tiny_server, prompt, **SEEDED).choices[0]) != second
    assert [first, second] == list(map(bits, complete(tiny_server, [prompt, prompt], **SEEDED).choices))


@pytest.mark.parametrize("across", ["equal prompts of a list", "choices", "requests that share a seed"])
def test_draws_are_independent(tiny_server, across):
    """Two independent answers agree at one position as often as their token frequencies predict."""
    asked = SEEDED | {"temperature": 2, "max_tokens": 200, "logit_bias": dict.fromkeys(range(100, 108), 100)}
    prompt = random_prompt(20)
    if across == "choices":
        choices = complete(tiny_server, prompt, n=12, **asked).choices
    elif across == "equal prompts of a list":
        choices = complete(tiny_server, [prompt] * 12, **asked).choices
    else:
        choices = [complete(tiny_server, [100 + at, *prompt], **asked).choices[0] for at in range(12)]

    scores = []
    for first, second in combinations((choice.token_ids for choice in choices), 2):
        chance = sum(first.count(token) * second.count(token) for token in set(first)) / 200**2
        agreements = sum(map(operator.eq, first, second))
        scores.append((agreements - 200 * chance) / math.sqrt(200 * chance * (1 - chance)))
    # In standard deviations, for the worst pair and for all of them together.
    assert max(map(abs, scores)) < 4
    assert abs(sum(scores)) / math.sqrt(len(scores)) < 4


def test_every_choice_of_every_prompt_echoes_its_own_scores(tiny_server):
    prompts = [[77], random_prompt(300), random_prompt(17)]
    for max_tokens in (0, 2):
        asked = {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
        together = complete(tiny_server, prompts, n=2, **asked).choices
        apart = [complete(tiny_server, prompt, **asked).choices[0] for prompt in prompts]
        assert [choice.logprobs for choice in together] == [one.logprobs for one in apart for _ in range(2)]
        assert [len(one.logprobs.tokens) - max_tokens for one in apart] == [1, 300, 17]
