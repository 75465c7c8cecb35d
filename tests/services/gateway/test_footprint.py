"""A request is counted against the gateway's memory, and the count is no less than what it takes."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton_gateway.api import admission
from baton_gateway.api.admission import AdmissionControl
from baton_gateway.errors import ApiError
from baton_wire.messages import Generate
from baton_wire.tokens import Token, Tokens
from tests.services.gateway.scripted import ScriptedWorker, events_of, gateway_for, settle, tokens_for
from tests.services.gateway.test_replies import HI

TOP = tuple((token, -token / 777) for token in range(5000, 5020))
PROMPT = list(range(1000, 2000))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": PROMPT, "n": 16, "prompt_logprobs": 20, "max_tokens": 1}),
        ("/v1/completions", {"prompt": PROMPT, "n": 8, "echo": True, "logprobs": 20, "max_tokens": 1}),
        ("/v1/completions", {"prompt": "a", "logprobs": 20, "max_tokens": 1000}),
        ("/v1/chat/completions", {"messages": HI, "logprobs": True, "top_logprobs": 20, "max_tokens": 1000}),
        ("/v1/responses", {"input": "a", "top_logprobs": 20, "max_output_tokens": 1000, "stream": True}),
    ],
)
def test_a_request_takes_no_more_than_was_counted_before_it_ran(model, monkeypatch, path, fields):
    counts, hold, worker = [], AdmissionControl.hold_memory, ScriptedWorker()
    monkeypatch.setattr(
        AdmissionControl, "hold_memory", lambda *given: (counts.append(given[2]), hold(*given))
    )

    def read():
        with gateway.http.stream("POST", path, json=fields) as response:
            return response.status_code, sum(map(len, response.iter_raw()))

    with gateway_for(model, [worker]) as gateway, ThreadPoolExecutor() as pool:
        tracemalloc.start()
        try:
            response = pool.submit(read)
            for _ in range(fields.get("n", 1)):
                asked = worker.expect(Generate)
                counted, end = counts[-1], len(asked.tokens) + asked.max_tokens
                for index in range(asked.score_from or len(asked.tokens), end):
                    finish = "length" if index == end - 1 else None
                    worker.send(Tokens([Token(asked.attempt, index, 1000 + index, -0.123, TOP, finish)]))
            status, size = response.result()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert status == 200 and size > 500_000
    assert counted / 4 < peak < counted + 2**21  # beside the socket's buffers and the test's own client


def test_large_requests_leave_room_for_small_ones_and_give_their_memory_back(model):
    worker, large = ScriptedWorker(), {"n": 128, "logprobs": 20, "max_tokens": 8000}
    with gateway_for(model, [worker]) as gateway, ThreadPoolExecutor() as pool:
        first = pool.submit(gateway.complete, **large)
        running = [worker.expect(Generate) for _ in range(128)]
        refused = gateway.complete(**large)
        assert (refused.status_code, "Retry-After" in refused.headers) == (429, True)
        never = gateway.complete(**large, prompt=[[5], [6]]).json()["error"]
        assert never["code"] == "request_too_large" and "the limit is 768 MiB" in never["message"]
        worker.says = [100, 2]
        assert gateway.complete().status_code == 200
        worker.send(Tokens([token for asked in running for token in tokens_for(asked, [2], "stop")]))
        assert first.result().status_code == gateway.complete(**large).status_code == 200


def test_requests_of_many_choices_leave_places_for_small_ones():
    gate = AdmissionControl(max_choices=256, max_body_size=1000)
    with gate.admit() as first, gate.admit() as second:
        gate.hold_choices(first, 128)
        with pytest.raises(ApiError, match="128 choices are running"):
            gate.hold_choices(second, 128)
        gate.hold_choices(second, 112)
        with gate.admit() as small:
            gate.hold_choices(small, 16)


@pytest.mark.parametrize("stream", [False, True])
def test_output_without_a_limit_is_counted_as_it_grows(model, monkeypatch, stream):
    monkeypatch.setattr(admission, "MIN_REQUEST_MEMORY", 400_000)
    worker = ScriptedWorker()
    with gateway_for(model, [worker], max_body_size=1000) as gateway, ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.chat, stream=stream)
        tokens = tokens_for(worker.expect(Generate), [100] * 6000)
        for start in range(0, len(tokens), 400):
            worker.send(Tokens(tokens[start : start + 400]))
            settle(gateway, worker)
        last = events_of(reply.result())[-1] if stream else reply.result().json()
    assert last["error"]["code"] == "request_too_large"
