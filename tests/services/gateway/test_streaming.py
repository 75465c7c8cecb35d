"""Tokens that arrive a step at a time, and are written to the client without waking its handler."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from msgspec.json import encode

from baton_gateway.api import event_stream
from baton_gateway.api.event_template import INTEGER_SLOT, JSON_SLOT, as_template
from baton_gateway.api.openai.completions import CompletionReply
from baton_wire.messages import Cancel, Failed, Generate
from baton_wire.tokens import Token, Tokens
from tests.services.gateway.scripted import (
    ScriptedWorker,
    events_of,
    gateway_for,
    send_in_steps,
    settle,
    tokens_for,
)

HI = [{"role": "user", "content": "Hi"}]
USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
REQUESTS = [
    ("/v1/completions", {"prompt": "Hi", "echo": True, "stop": "s. M", **USAGE}),
    ("/v1/chat/completions", {"messages": HI, "return_token_ids": True, **USAGE}),
    ("/v1/responses", {"input": "Hi"}),
    ("/v1/messages", {"messages": HI, "max_tokens": 99}),
]


@pytest.fixture
def decode():
    return ScriptedWorker()


@pytest.fixture
def gateway(model, decode):
    with gateway_for(model, [decode]) as running:
        yield running


def without_what_varies(text):
    keep_alive = r"(: keep-alive|event: (ping|response.in_progress)\n.*)\n\n"
    return re.sub(rf'[0-9a-f]{{24}}|"(created|created_at|seed|sequence_number)":\d+|{keep_alive}', "", text)


@pytest.mark.parametrize(
    ("streamed", "keep_alive_seconds"),
    [(False, 5), (True, 5), (True, 0.001)],  # the last wakes the handler while tokens arrive
)
def test_a_reply_is_the_same_whether_its_tokens_come_together_or_in_steps(
    model, gateway, decode, monkeypatch, streamed, keep_alive_seconds
):
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_SECONDS", keep_alive_seconds)
    ids = model.tokenizer.encode("Naïve 😀 ends. More<|im_end|>", add_special_tokens=False)
    for path, body in REQUESTS:
        decode.says = ids
        together = gateway.http.post(path, json=body | {"stream": streamed}).raise_for_status().text
        assert "😀" in together
        settle(gateway, decode)
        decode.says = None
        decode.forget()
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(gateway.http.post, path, json=body | {"stream": streamed})
            while isinstance(asked := decode.received.get(), Cancel):  # of the last, at its stop string
                pass
            send_in_steps(gateway, decode, tokens_for(asked, ids, "stop"))
        assert without_what_varies(reply.result().text) == without_what_varies(together)


def test_a_template_keeps_values_that_look_like_its_slots():
    awkward = '100% %b %d \x00 \x01 "é"'
    template = as_template(encode({"model": awkward, "number": INTEGER_SLOT, "text": JSON_SLOT}))
    assert template % (7, encode(awkward)) == encode({"model": awkward, "number": 7, "text": awkward})


@pytest.mark.parametrize("options", [{}, {"stream_options": {"include_usage": True}}, USAGE])
def test_chunks_from_a_template_are_those_that_are_encoded_whole(model, gateway, decode, options):
    decode.says = model.tokenizer.encode('5%d of "😀"\n<|im_end|>', add_special_tokens=False)
    for path, body in [("/v1/completions", {"prompt": "Hi"}), ("/v1/chat/completions", {"messages": HI})]:
        body |= {"stream": True, **options}
        from_template = gateway.http.post(path, json=body).raise_for_status().text
        whole = gateway.http.post(path, json=body | {"return_token_ids": True}).text
        without_ids = re.sub(r',"(prompt_)?token_ids":\[[\d,]*\]', "", whole)
        assert without_ids != whole
        assert without_what_varies(from_template) == without_what_varies(without_ids)


def test_streamed_usage_counts_the_cache_hit_of_a_prompt_that_starts_later(gateway, decode):
    with ThreadPoolExecutor() as pool:
        fields = {"prompt": [[5, 6, 7], [8, 9]], "stream": True, "return_token_ids": False, **USAGE}
        reply = pool.submit(gateway.complete, **fields)
        early, late = decode.expect(Generate), decode.expect(Generate)
        *start, middle, end = tokens_for(early, [100, 101, 102, 103], "length")
        hit = Token(late.attempt, 2, 100, finish="length", cached_tokens=1)
        send_in_steps(gateway, decode, [*start, hit, middle, end])
    usages = [chunk["usage"] for chunk in events_of(reply.result())]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, 1, 1, 1, 1]
    assert [usage["total_tokens"] for usage in usages] == [6, 7, 8, 9, 10, 10]


def test_a_failure_comes_after_the_tokens_that_were_before_it(gateway, decode):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.complete, stream=True)
        asked = decode.expect(Generate)
        *earlier, last = tokens_for(asked, [100, 101, 102])
        send_in_steps(gateway, decode, earlier)
        decode.send(Tokens([last]))
        decode.send(Failed(asked.attempt, "not_finite", "no"))
    *chunks, failure = events_of(reply.result())
    assert [chunk["choices"][0]["token_ids"] for chunk in chunks] == [[100], [101], [102]]
    assert failure["error"]["code"] == "not_finite"


def test_a_fault_in_writing_a_step_ends_its_request(gateway, decode, monkeypatch, caplog):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.complete, stream=True)
        asked = decode.expect(Generate)
        first, second = tokens_for(asked, [100, 101])
        send_in_steps(gateway, decode, [first])
        monkeypatch.setattr(CompletionReply, "_chunk_choice", lambda *_: 1 / 0)
        decode.send(Tokens([second]))
        assert decode.expect(Cancel).attempt == asked.attempt
    with pytest.raises(httpx.RemoteProtocolError):
        reply.result()
    assert "ZeroDivisionError" in caplog.text
