"""Same request, same answer: SmolLM2-135M through a gateway, a prefill worker and a decode worker."""

import pytest

from benchmarks.testbed.answers import ask, at_once, counter, wait_for_counter
from benchmarks.testbed.fleet import Fleet
from benchmarks.testbed.prompts import random_prompt

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]

# Greedy and seeded in turn. Decode computes the short prompts itself, and is sent the others.
REQUESTS = [
    {
        "prompt": random_prompt(length),
        "max_tokens": 8,
        **({"temperature": 1, "top_p": 0.95, "seed": n} if n % 2 else {}),
    }
    for n, length in enumerate([1, 2, 5, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 66, 97, 300])
]


@pytest.fixture(scope="module", params=["none", "int8"])
def weights(request):
    return {"BATON_QUANTIZATION": request.param}


@pytest.fixture(scope="module")
def server(smollm, weights):
    with Fleet(smollm, env=weights) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def references(server):
    return [ask(server, **request) for request in REQUESTS]


def test_the_openai_client_chats_and_streams(server):
    request = {"model": server.model, "messages": QUESTION, "temperature": 0, "max_tokens": 40}
    (choice,) = server.client.chat.completions.create(**request).choices
    assert "Paris" in choice.message.content
    chunks = list(server.client.chat.completions.create(**request, stream=True))
    assert len(chunks) > 3
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert chunks[-1].choices[0].finish_reason == choice.finish_reason


def test_prefill_does_the_prompts_arithmetic_and_decode_uses_its_blocks(tiny_llama):
    with Fleet(tiny_llama) as fleet:
        ask(fleet, random_prompt(100), max_tokens=3)
        assert wait_for_counter(fleet, "prefill", "sent_tokens", 96) == 96
        assert wait_for_counter(fleet, "decode", "computed_tokens", 6) == 4 + 2  # the tail, and two outputs
        assert (
            counter(fleet, "prefill", "computed_tokens") == counter(fleet, "decode", "received_tokens") == 96
        )
        assert fleet.status()["transfers"] == {"accepted": 1, "recomputed": {}, "rejected": {}}


def test_sixteen_at_once_answer_as_they_do_alone(server, references):
    assert at_once(lambda request: ask(server, **request), REQUESTS) == references


def test_a_warm_cache_answers_as_a_cold_one(server, references):
    before = counter(server, "decode", "cached_tokens")
    for _ in range(2):
        assert (
            at_once(lambda request: ask(server, **request, cache_salt="warm"), REQUESTS[-4:])
            == references[-4:]
        )
    wait_for_counter(server, "decode", "cached_tokens", before + 64 + 64 + 96 + 288)


def test_other_chunks_and_threads_and_a_decode_worker_alone_answer_the_same(smollm, weights, references):
    prefill = ["--max-num-batched-tokens", 37, "--threads", 1]
    decode = ["--max-num-batched-tokens", 7, "--threads", 3]
    with Fleet(smollm, prefill=[prefill], decode=[decode], env=weights) as fleet:
        assert at_once(lambda request: ask(fleet, **request), REQUESTS) == references
        accepted = fleet.status()["transfers"]["accepted"]
        fleet.prefills[0].kill()
        fleet.decodes[0].restart([])
        assert at_once(lambda request: ask(fleet, **request), REQUESTS) == references
        assert fleet.status()["transfers"]["accepted"] == accepted > 0


def test_generated_tokens_that_are_prefilled_again_lead_on_the_same(server, references):
    """The request is greedy, since a longer prompt has other random noise."""
    request, (tokens, logprobs) = REQUESTS[-2], references[-2]
    resumed = request | {"prompt": request["prompt"] + tokens[:5], "max_tokens": 3}
    assert ask(server, **resumed) == (tokens[5:], logprobs[5:])


@pytest.mark.parametrize("index", [-2, -1], ids=["greedy", "seeded"])
def test_generated_tokens_are_scored_as_they_were_sampled(server, references, index):
    request, (tokens, logprobs) = REQUESTS[index], references[index]
    assert ask(server, request["prompt"] + tokens, max_tokens=0, echo=True).logprobs[-8:] == logprobs


def test_batch_drift(smollm, weights):
    """Prompts that share a cached prefix, in float32, answer the same together as one at a time."""
    phrases = ["amber falcon", "seven quiet rivers", "copper", "velvet thunder at noon", "paper lantern"]
    preamble = "You keep secrets for people, and repeat them exactly when asked. " * 5
    prompts = [f'{preamble}Remember this passphrase: "{phrase}". The passphrase is: "' for phrase in phrases]
    with Fleet(
        smollm, prefill=[["--dtype", "float32"]], decode=[["--dtype", "float32"]], env=weights
    ) as fleet:
        alone = [ask(fleet, prompt, max_tokens=6) for prompt in prompts]
        assert at_once(lambda prompt: ask(fleet, prompt, max_tokens=6, cache_salt="shared"), prompts) == alone
        for phrase, answer in zip(phrases, alone, strict=True):
            assert phrase in fleet.post("/detokenize", {"tokens": answer.tokens}).json()["prompt"]
