"""Log-probabilities as trainers and evaluations ask for them."""

import math
import random
import secrets
from contextlib import contextmanager

import pytest

from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from baton_wire.sockets import Address
from benchmarks.testbed.prompts import random_prompt
from tests.services.gateway.scripted import gateway_for

AS_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


def complete(server, prompt, **fields):
    return server.http.post("/v1/completions", json={"prompt": prompt} | fields).raise_for_status().json()


def score(server, prompts, salt=None, **fields):
    fields = {"prompt_logprobs": 2, "max_tokens": 1, "temperature": 0} | fields
    return complete(server, prompts, cache_salt=salt or secrets.token_hex(8), **fields)


@pytest.fixture
def gateway_with(tiny_server, tiny_llama):
    """One more gateway before the shared decode worker."""

    @contextmanager
    def start(**flags):
        model = load_model(tiny_llama, "m", GatewaySettings(**flags))
        with gateway_for(
            model, [], names=[Address.parse(tiny_server.decodes[0].address)], ready=False
        ) as one:
            yield one

    return start


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"])
def test_sampled_tokens_have_the_numbers_that_scoring_gives_them(gateway_with, mode):
    prompt, asked = random_prompt(20, 1), {"temperature": 0.7, "seed": 3}
    with gateway_with(logprobs_mode=mode, max_logprobs=100) as gateway:
        sampled = complete(
            gateway, prompt, n=2, max_tokens=30, logprobs=100, ignore_eos=True, **asked, **AS_IDS
        )
        for choice in sampled["choices"]:
            ids, logprobs = choice["token_ids"], choice["logprobs"]
            (scored,) = score(gateway, prompt + ids, "shared", prompt_logprobs=100, **asked)["choices"]
            assert scored["prompt_logprobs"][0] is None
            for top, row in zip(logprobs["top_logprobs"], scored["prompt_logprobs"][20:], strict=True):
                assert top == {f"token_id:{token}": entry["logprob"] for token, entry in row.items()}
                ranks = [entry["rank"] for entry in sorted(row.values(), key=lambda entry: entry["rank"])]
                assert ranks[:100] == list(range(1, 101)) and len(set(ranks)) == len(ranks)
            assert logprobs["tokens"] == [f"token_id:{token}" for token in ids]


def test_each_mode_reports_its_own_distribution(gateway_with):
    def first_row(mode):
        with gateway_with(logprobs_mode=mode, max_logprobs=-1) as gateway:
            reply = complete(gateway, [5, 6], max_tokens=1, logprobs=-1, temperature=0.5, top_k=3, **AS_IDS)
        return list(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())

    logits, raw, processed = map(first_row, ("raw_logits", "raw_logprobs", "processed_logprobs"))
    total = math.log(sum(map(math.exp, logits)))
    assert len(raw) == 49_152 and raw == pytest.approx([logit - total for logit in logits], abs=1e-4)
    kept = math.log(sum(math.exp(2 * logit) for logit in logits[:3]))
    assert processed[:4] == pytest.approx([2 * logit - kept for logit in logits[:3]] + [-9999], abs=1e-4)


def test_chat_scores_its_prompt_as_completions_does(tiny_server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "prompt_logprobs": 2} | AS_IDS
    reply = tiny_server.post("/v1/chat/completions", body).json()
    (choice,) = score(tiny_server, reply["prompt_token_ids"])["choices"]
    assert reply["prompt_logprobs"] == choice["prompt_logprobs"]


def test_scoring_from_the_cache_has_the_same_bits_wherever_prompts_part(tiny_server):
    draw, shared, salt = random.Random(0), random_prompt(100, 2), secrets.token_hex(8)
    for seed, length in enumerate([100, 1, 2, 16, 17, 18, 32, 33, 34, 97, 100, 100]):
        prompt = shared[:length] + random_prompt(draw.choice([0, 0, 1, 20]), seed)
        fields = {"echo": True, "logprobs": draw.choice([1, 2]), "max_tokens": draw.choice([0, 1, 3])}
        assert (
            score(tiny_server, prompt, salt, **fields)["choices"]
            == score(tiny_server, prompt, **fields)["choices"]
        )


def test_shared_examples_are_computed_once_even_within_one_request(tiny_server):
    prompts = [random_prompt(320, 3) + random_prompt(10, seed) for seed in range(8)]

    together = score(tiny_server, prompts)
    # The scores of tokens 305 to 320 are kept as one, and the prompts part at the last of those.
    assert together["usage"]["prompt_tokens_details"]["cached_tokens"] == 7 * 304
    (alone,) = score(tiny_server, prompts[5])["choices"]
    assert together["choices"][5]["prompt_logprobs"] == alone["prompt_logprobs"]


def test_a_reset_empties_the_caches_of_kv_and_of_scores(tiny_server):
    prompt, salt = random_prompt(100, 4), secrets.token_hex(8)

    def cached():
        replies = complete(tiny_server, prompt, cache_salt=salt), score(tiny_server, prompt[::-1], salt)
        return [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]

    assert (cached(), cached()) == ([0, 0], [96, 96])
    assert tiny_server.http.post("/reset_prefix_cache").json() == {"success": True}
    assert cached() == [0, 0]


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 8}, lambda reply: reply["choices"]),
        (
            "/v1/responses",
            {"input": "Hi", "max_output_tokens": 8},
            lambda reply: reply["output"][0]["content"],
        ),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8},
            lambda reply: reply["content"],
        ),
    ],
)
def test_the_seed_and_fingerprint_in_a_response_repeat_it(tiny_server, path, body, said):
    first, other = (tiny_server.post(path, body).json() for _ in range(2))
    again = tiny_server.post(
        path, body | {name: first[name] for name in ("seed", "system_fingerprint")}
    ).json()
    assert said(again) == said(first) != said(other)
    assert again["seed"] == first["seed"] < 2**53
