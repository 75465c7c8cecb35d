"""Large requests fit, and stall nobody."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from llguidance import LLMatcher

from baton_gateway.api.admission import AdmissionControl, Ticket
from baton_gateway.api.http_io import HttpIo
from baton_gateway.pooling import routes
from baton_wire.messages import Generate
from tests.services.gateway.schemas import SLOW_TO_COMPILE
from tests.services.gateway.scripted import PATIENCE, ScriptedWorker, events_of, gateway_for

CONTEXT = 131_072


@pytest.fixture(scope="module")
def roomy(model):
    worker = ScriptedWorker(context_limit=CONTEXT)
    worker.says = [100, 2]
    with gateway_for(model, [worker]) as gateway:
        gateway.worker = worker
        yield gateway


def test_a_prompt_of_128k_tokens_fits_as_ids_as_text_and_as_a_chat(roomy, model):
    ids = model.tokenizer.encode(" international", add_special_tokens=False) * (CONTEXT - 100)
    text = model.tokenizer.decode(ids)
    roomy.worker.forget()
    for prompt in (ids, text):
        assert roomy.complete(prompt=prompt).json()["usage"]["prompt_tokens"] == len(ids) == CONTEXT - 100
        assert roomy.worker.expect(Generate).tokens == ids
    assert roomy.chat(messages=[{"role": "user", "content": text}]).json()["usage"]["prompt_tokens"] > len(
        ids
    )


def test_a_request_of_many_long_prompts_goes_out_in_parts_and_comes_back_whole(roomy):
    roomy.worker.forget()
    choices = roomy.complete(prompt=[[token] * 40_000 for token in range(5, 10)], n=2).json()["choices"]
    assert [choice["token_ids"] for choice in choices] == [[100, 2]] * 10
    asked = [roomy.worker.expect(Generate) for _ in choices]
    assert [(one.tokens[0], one.choice) for one in asked] == [(t, c) for t in range(5, 10) for c in (0, 1)]


@pytest.mark.parametrize("path", ["/v1/completions", "/tokenize"])
def test_a_text_beyond_any_context_is_not_tokenized(roomy, path):
    error = roomy.http.post(path, json={"prompt": "a" * 4_000_001}).json()["error"]
    assert error["param"] == "prompt" and "the limit is 4,000,000" in error["message"]


def test_brackets_count_against_the_limit_only_outside_strings(roomy):
    assert roomy.complete(user=["\\", '"' + "[{" * 200_000]).status_code == 200
    refused = roomy.complete(user=["\\", '"', [[]] * 262_144])
    assert "262,144 objects and lists" in refused.json()["error"]["message"]


def overtaken(gateway, send, monkeypatch, owner, name):
    """Send a heavy request, and require a whole stream to pass while it is inside the named function."""
    entered, left, slow = threading.Event(), threading.Event(), getattr(owner, name)

    def watched(*arguments, **options):
        entered.set()
        result = slow(*arguments, **options)
        left.set()
        return result

    monkeypatch.setattr(owner, name, watched)
    with ThreadPoolExecutor(1) as pool:
        heavy = pool.submit(send)
        assert entered.wait(PATIENCE)
        assert len(events_of(gateway.complete(stream=True))) == 2
        assert not left.is_set()
        return heavy.result()


def test_a_stream_passes_while_a_huge_prompt_is_tokenized(roomy, model, monkeypatch):
    def send():
        return roomy.complete(prompt="Some words, again. " * 100_000)

    refused = overtaken(roomy, send, monkeypatch, model.tokenizer, "encode")
    assert refused.json()["error"]["code"] == "context_length_exceeded"


def test_a_stream_passes_while_a_schema_is_checked(roomy, monkeypatch):
    def send():
        return roomy.chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})

    schema = {"type": "array", "prefixItems": [SLOW_TO_COMPILE] * 4}
    assert overtaken(roomy, send, monkeypatch, LLMatcher, "validate_grammar_with_warnings").status_code == 200


@pytest.mark.parametrize(
    ("kind", "field"), [(routes.RerankBody, "query"), (routes.ScoreBody, "queries")], ids=["rerank", "score"]
)
def test_a_small_body_that_pairs_a_query_with_many_documents_is_tokenized_off_the_event_loop(kind, field):
    io = HttpIo(AdmissionControl(max_choices=1, max_body_size=4096))

    def executor_for(num_documents):
        data = json.dumps({field: "word " * 200, "documents": ["a"] * num_documents}).encode()
        body = io.bodies.read(data, None, kind)
        return io.executor_for(Ticket(body_size=len(data)), repeated_length=body.repeated_length)

    assert executor_for(2) is None
    assert executor_for(500) is not None
