"""Whatever the gateway lets through, real workers serve, and the requests beside it do not notice."""

import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jsonschema
import openai
import pytest

from benchmarks.testbed.answers import ask
from benchmarks.testbed.prompts import random_prompt
from tests.end_to_end.api.asking import CRAMPED_CONTEXT, THINKER_VOCABULARY, chat, complete
from tests.services.gateway.fuzzing import SEEDS, mutate

LAST_ID = THINKER_VOCABULARY - 1
QUESTION = {"type": "predicate", "instructions": "Is it cold?"}
SERVED = SEEDS | {"/v1/decisions": {"input": "It snows.", "questions": [QUESTION]}}
# One with an embedder or a reranker, or that allows updates.
NEEDING_ANOTHER_SERVER = {
    "/v1/embeddings": {"input": ["a", "b"], "dimensions": 8},
    **{path: {"query": "a", "documents": ["b"]} for path in ("/rerank", "/v1/rerank", "/v2/rerank")},
    **{path: {"queries": "a", "documents": ["b"]} for path in ("/score", "/v1/score")},
    "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "b"},
    "/v1/unload_lora_adapter": {"lora_name": "a"},
    "/update_weights_from_disk": {"model_path": "a"},
}
EXTREMES = {
    "temperature": ([1e-300, 1.1e-5, 2], [-1e-9, 2.001]),
    "top_p": ([0, 1.1e-5, 1], [-1, 1.001]),
    "top_k": ([-1, 1, LAST_ID, LAST_ID + 1, 2**31 - 1], [-2, 2**31]),
    "min_p": ([1e-300, 1], [-1, 1.001]),
    "presence_penalty": ([-2, 2], [-3, 3]),
    "frequency_penalty": ([-2, 2], [-3, 3]),
    "repetition_penalty": ([0.01, 100], [0, 1e39]),
    "seed": ([-(2**63), 2**64 - 1], [2**64]),
    "logprobs": ([0, 20], [-1, 21]),
    "min_tokens": ([16], [-1, 17]),
    "max_tokens": ([1, 2**31 - 1], [-2, 0, 2**63]),
    "allowed_token_ids": ([[LAST_ID]], [[], [LAST_ID + 1]]),
    "logit_bias": ([{LAST_ID: 100}, dict.fromkeys(range(LAST_ID + 1), -100)], [{LAST_ID + 1: 1}, {0: 1e39}]),
    "stop_token_ids": ([[LAST_ID]], [[-1], [LAST_ID + 1]]),
    "prompt": ([[LAST_ID], [0] * (CRAMPED_CONTEXT - 1)], [[-1], [LAST_ID + 1], [0] * CRAMPED_CONTEXT]),
}


@contextmanager
def unharmed_neighbour(fleet):
    """One seeded request is sent over and over meanwhile, and always has to give the same bits."""

    def answer():
        return ask(fleet, random_prompt(80), temperature=1, seed=5)

    def repeat():
        answers = [answer()]
        while not over.is_set():
            answers.append(answer())
        return [*answers, answer()]

    reference, over = answer(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(repeat)
        try:
            yield
        finally:
            over.set()
    assert all(each == reference for each in answers.result())
    fleet.wait_idle()


def test_every_number_is_served_at_its_limits_and_refused_by_name_beyond(cramped_server):
    plain = {"prompt": [5, 6], "temperature": 1, "seed": 0, "top_k": 0, "top_p": 1, "logprobs": 1}
    with unharmed_neighbour(cramped_server):
        for field, (inside, beyond) in EXTREMES.items():
            for value in inside:
                (choice,) = complete(cramped_server, **plain | {field: value}).choices
                assert all(logprob <= 0 for logprob in choice.logprobs.token_logprobs), field
                assert choice.token_ids and max(choice.token_ids) <= LAST_ID, field
            for value in beyond:
                with pytest.raises(openai.BadRequestError) as refusal:
                    complete(cramped_server, stream=True, **plain | {field: value})
                assert refusal.value.param == field


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/responses"])
def test_fuzzed_bodies_harm_no_worker(cramped_server, path):
    draw = random.Random(f"real {path}")
    seed = SEEDS[path] | {"model": cramped_server.model}
    served = 0
    with unharmed_neighbour(cramped_server):
        for _ in range(100):
            body = mutate(seed, draw)
            response = cramped_server.http.post(path, content=body)
            assert response.status_code in (200, 400, 404), (body, response.text)
            if response.status_code == 200:
                served += 1
                # A streamed response reports an overflow as an event, which is the form that Codex knows.
                errors = re.findall(r'"error":\{("code":"\w+")?', response.text)
                allowed = ['"code":"context_length_exceeded"'] * (path == "/v1/responses")
                assert errors in ([], allowed), (body, response.text)
    assert served > 10


def test_the_client_raises_its_own_errors_before_any_stream(cramped_server):
    with pytest.raises(openai.BadRequestError, match="messages"):
        chat(cramped_server, [], stream=True)
    with pytest.raises(openai.NotFoundError, match="not served here"):
        chat(cramped_server, "Hi", model="other", stream=True)
    with pytest.raises(openai.NotFoundError, match="no route"):
        cramped_server.client.moderations.create(input="Hi")
    with pytest.raises(openai.BadRequestError, match="cannot embed"):
        cramped_server.client.embeddings.create(model=cramped_server.model, input="Hi")
    with pytest.raises(openai.BadRequestError, match="not valid JSON"):
        cramped_server.client.post("/completions", content=b'{"stream": true,', cast_to=object)
    with pytest.raises(openai.AuthenticationError, match="API key"):
        cramped_server.client.with_options(api_key="wrong").models.list()


def test_openapi_admits_the_bodies_that_are_served(cramped_server):
    described = cramped_server.http.get("/openapi.json").json()
    paths = described["paths"].items()
    posts = {path: item["post"] for path, item in paths if "requestBody" in item.get("post", ())}
    assert posts.keys() == SERVED.keys() | NEEDING_ANOTHER_SERVER.keys()
    for path, operation in posts.items():
        schema = operation["requestBody"]["content"]["application/json"]["schema"]
        validator = jsonschema.Draft202012Validator(schema | {"components": described["components"]})
        body = (SERVED | NEEDING_ANOTHER_SERVER)[path] | {"model": cramped_server.model}
        validator.validate(body)
        assert cramped_server.post(path, body).status_code in ((200,) if path in SERVED else (400, 403))
        assert not validator.is_valid(body | {"model": 7})
