"""Who hits the prefix cache, as `cached_tokens` shows it."""

from benchmarks.testbed.prompts import random_prompt
from tests.end_to_end.api.asking import bits, complete


def cached_and_bits(fleet, prompt, salt):
    reply = complete(fleet, prompt, cache_salt=salt, max_tokens=4, logprobs=0)
    return reply.usage.prompt_tokens_details.cached_tokens, bits(reply.choices[0])


def test_a_salt_keeps_one_tenant_from_anothers_cache(tiny_server):
    prompt = random_prompt(100, "salts")
    cached, answers = zip(
        *(cached_and_bits(tiny_server, prompt, salt) for salt in ("a", "b", None, "a")), strict=True
    )
    assert cached == (0, 0, 0, 96)
    assert all(answer == answers[0] for answer in answers)


def test_processes_with_different_hash_seeds_agree_on_prefixes(cramped_server):
    prompt = random_prompt(100, "hash seeds")
    before = cramped_server.status()["transfers"]
    cold, warm, other = (
        cached_and_bits(cramped_server, tokens, None) for tokens in (prompt, prompt, [5, *prompt[1:]])
    )
    assert (cold[0], warm[0], other[0]) == (0, 96, 0)
    assert cold[1] == warm[1] != other[1]
    assert cramped_server.status()["transfers"] == before | {"accepted": before["accepted"] + 2}
