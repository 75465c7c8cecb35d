"""Where a choice ends, and the reason that it gives."""

import pytest

from benchmarks.testbed.prompts import random_prompt
from tests.end_to_end.api.asking import CRAMPED_CONTEXT, EOS, chat, complete
from tests.services.gateway import thinking

# One that decode computes itself, one that is transferred, and one that fills its blocks exactly.
LENGTHS = [5, 150, 160]


def ending(fleet, prompt, **fields):
    """The same streamed and not, and cold and warm."""
    fields["cache_salt"] = repr(fields)
    reply = complete(fleet, prompt, **fields)
    (choice,) = reply.choices
    *chunks, last = complete(fleet, prompt, stream=True, stream_options={"include_usage": True}, **fields)
    assert [chunk.choices[0].token_ids[0] for chunk in chunks] == choice.token_ids
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert chunks[-1].choices[0].finish_reason == choice.finish_reason
    assert reply.usage.completion_tokens == last.usage.completion_tokens == len(choice.token_ids)
    return choice.token_ids, choice.text, choice.finish_reason


@pytest.mark.parametrize("length", LENGTHS)
def test_the_first_token_obeys_every_stop_rule(tiny_server, length):
    prompt = random_prompt(length)
    first, text, reason = ending(tiny_server, prompt, max_tokens=1)
    assert (len(first), reason) == (1, "length")
    assert ending(tiny_server, prompt, stop=text) == (first, "", "stop")
    assert ending(tiny_server, prompt, stop=text, max_tokens=1) == (first, "", "stop")
    assert ending(tiny_server, prompt, stop_token_ids=first) == (first, "", "stop")
    assert ending(tiny_server, prompt, logit_bias={EOS: 100}) == ([EOS], "", "stop")
    assert ending(tiny_server, prompt, logit_bias={EOS: 100}, max_tokens=1) == ([EOS], "", "stop")


def test_a_stop_string_ends_the_ids_and_frees_the_worker_that_ran_ahead(tiny_server):
    prompt = random_prompt(20)
    (free,) = complete(tiny_server, prompt, logprobs=0).choices
    stop = "".join(free.logprobs.tokens[7:9])
    expected = (free.token_ids[:9], "".join(free.logprobs.tokens[:7]), "stop")
    assert ending(tiny_server, prompt, stop=stop, max_tokens=8000, ignore_eos=True) == expected
    tiny_server.wait_idle()


@pytest.mark.parametrize("eos", thinking.EOS)
def test_each_eos_of_the_generation_config_stops_unless_it_is_ignored(cramped_server, eos):
    asked = {"logit_bias": {eos: 100}, "max_tokens": 4}
    assert ending(cramped_server, "Hi", **asked) == ([eos], "", "stop")
    assert ending(cramped_server, "Hi", ignore_eos=True, **asked) == ([eos] * 4, "", "length")


def test_min_tokens_holds_back_every_stop_token_for_exactly_that_long(tiny_server):
    tokens, _, reason = ending(
        tiny_server, "Hi", logit_bias={EOS: 100, 500: 80}, stop_token_ids=[500], min_tokens=5
    )
    assert (len(tokens), tokens[-1], reason) == (6, EOS, "stop")
    assert not {EOS, 500} & set(tokens[:-1])


def test_chat_without_a_limit_runs_to_the_end_of_the_context(cramped_server):
    reply = chat(cramped_server, "Hi", ignore_eos=True)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (CRAMPED_CONTEXT, "length")
    reply = chat(cramped_server, "Hi", ignore_eos=True, max_completion_tokens=7, max_tokens=3)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (7, "length")


def test_a_prompt_one_token_under_the_context_gets_that_token(cramped_server):
    overhead = chat(cramped_server, "a", max_tokens=1).usage.prompt_tokens
    reply = chat(cramped_server, "a" + " a" * (CRAMPED_CONTEXT - 1 - overhead), ignore_eos=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (CRAMPED_CONTEXT - 1, 1)
    assert reply.choices[0].finish_reason == "length"
