"""Idle connections, stalled readers, keep-alives, and what the log says of requests."""

import dataclasses
import json
import logging
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton_gateway import connections
from baton_gateway.api import event_stream, pipeline
from baton_wire.messages import Accepted, Cancel, Failed, Generate
from baton_wire.tokens import Token, Tokens
from tests.services.gateway.scripted import (
    PATIENCE,
    ScriptedWorker,
    events_of,
    gateway_for,
    send_in_steps,
    tokens_for,
    wait_until,
)


@pytest.fixture
def hasty(monkeypatch):
    for name in ("UNUSED_SECONDS", "IDLE_SECONDS", "STALLED_SECONDS"):
        monkeypatch.setattr(connections, name, 0.5)
    monkeypatch.setattr(connections, "_SWEEP_SECONDS", 0.05)
    for module in (pipeline, event_stream):
        monkeypatch.setattr(module, "KEEP_ALIVE_SECONDS", 0.05)


def connect(gateway, sent=b""):
    client = socket.create_connection(("127.0.0.1", gateway.port), timeout=PATIENCE)
    client.sendall(sent)
    return client


def posted(**fields):
    body = json.dumps({"prompt": [5]} | fields).encode()
    return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (
        len(body),
        body,
    )


def read_to_the_end(client):
    with client, client.makefile("rb") as stream:
        return stream.read()


def test_idle_connections_are_closed_and_one_that_waits_for_its_answer_is_not(model, hasty):
    decode = ScriptedWorker()
    with gateway_for(model, [decode]) as gateway:
        waiting = connect(gateway, posted())
        asked = decode.expect(Generate)
        idlers = [
            connect(gateway, sent)
            for sent in (b"", b"GET /hea", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        ]
        assert [read_to_the_end(client)[:12] for client in idlers] == [b"", b"", b"HTTP/1.1 200"]
        decode.send(Tokens(tokens_for(asked, [8], "length")))
        assert read_to_the_end(waiting).startswith(b"HTTP/1.1 200")


def test_a_client_that_stops_reading_gives_its_places_back(model, hasty, caplog):
    decode = ScriptedWorker()
    wordy = dataclasses.replace(model, names=("m" * 20_000,))  # so that few chunks fill the socket buffers
    with (
        gateway_for(wordy, [decode], max_concurrent_choices=1) as gateway,
        connect(gateway, posted(stream=True, max_tokens=2000)),
    ):
        asked = decode.expect(Generate)
        decode.send(Tokens(tokens_for(asked, [8] * 1000)))
        assert decode.expect(Cancel).attempt == asked.attempt
        decode.says = [2]
        assert gateway.complete().status_code == 200
    assert "has read nothing" in caplog.text


def test_a_stream_gets_keep_alives_only_once_no_refusal_can_come(model, hasty):
    decode = ScriptedWorker()
    with gateway_for(model, [decode]) as gateway, ThreadPoolExecutor() as pool:
        refused = pool.submit(gateway.complete, stream=True)
        undecided = decode.expect(Generate)
        request = gateway.http.build_request("POST", "/v1/completions", json={"prompt": [5], "stream": True})
        opened = pool.submit(gateway.http.send, request, stream=True)
        asked = decode.expect(Generate)
        decode.send(Accepted(asked.attempt))
        lines = filter(None, opened.result().iter_lines())
        assert [next(lines) for _ in range(3)] == [": keep-alive"] * 3
        decode.send(Failed(undecided.attempt, "kv_mismatch", "no"))
        assert refused.result().status_code == 409
        decode.send(Tokens(tokens_for(asked, [100], "length")))
        assert [line[:7] for line in lines if line[0] != ":"] == ["data: {", "data: ["]


def test_a_client_of_http_1_0_gets_events_without_chunk_sizes(model):
    decode = ScriptedWorker()
    with gateway_for(model, [decode]) as gateway:
        client = connect(gateway, posted(stream=True).replace(b"HTTP/1.1", b"HTTP/1.0"))
        send_in_steps(gateway, decode, tokens_for(decode.expect(Generate), [100, 101, 102], "length"))
        body = read_to_the_end(client).partition(b"\r\n\r\n")[2]
    assert re.fullmatch(rb"(data: \{.*\}\n\n){3}data: \[DONE\]\n\n", body)


def test_the_log_has_a_line_for_each_request_and_each_refusal(model, caplog):
    caplog.set_level(logging.INFO, "baton_gateway")
    decode = ScriptedWorker()
    with gateway_for(model, [decode]) as gateway, ThreadPoolExecutor() as pool:
        gateway.http.headers["X-Request-Id"] = "order 7\t%s"
        reply = pool.submit(gateway.complete, stream=True)
        asked = decode.expect(Generate)
        decode.send(Tokens([Token(asked.attempt, 3, 8, finish="length", cached_tokens=2)]))
        assert len(events_of(reply.result())) == 1
        assert gateway.complete(n=0).status_code == 400
        wait_until(lambda: "finished" in caplog.text)
    client = re.escape(r"(the client's 'order 7\t%s')")
    assert re.search(
        rf"{asked.request} {client} finished: 3 tokens in \(2 cached\), 1 out; "
        rf"queued [0-9.]+ s, first token after [0-9.]+ s, [0-9.]+ s in all; on {decode.address}",
        caplog.text,
    )
    assert re.search(
        rf"Refused a request to '/v1/completions' {client}: 400 \(invalid_\w+ in 'n'\)", caplog.text
    )


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="hardware: this host has no IPv6")
def test_the_unspecified_ipv6_address_serves_both_families():
    (listener,) = connections.bind("::", 0)
    with listener:
        assert listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY) == 0
        socket.create_connection(("127.0.0.1", listener.getsockname()[1])).close()
