"""Routing, transfers and failover, message by message."""

import dataclasses
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton_config.settings import TransportSettings
from baton_gateway.fleet import dispatcher, roster
from baton_gateway.fleet import worker as worker_module
from baton_wire.messages import Abandon, Cancel, Failed, Generate, Judged, Nearing, Need, Prefill, Warm
from baton_wire.sockets import Address
from baton_wire.tokens import Token, Tokens
from tests.services.gateway.scripted import (
    ScriptedWorker,
    events_of,
    gateway_for,
    settle,
    tokens_for,
    wait_until,
)


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads


def ids_of(reply):
    return reply.result().json()["choices"][0]["token_ids"]


def first_to_receive(workers):
    return wait_until(lambda: next((worker for worker in workers if not worker.received.empty()), None))


def test_a_need_goes_to_a_compatible_prefill_worker_and_its_verdict_is_counted(model, pool):
    decode, foreign, prefill = (
        ScriptedWorker(),
        ScriptedWorker("prefill", model="b"),
        ScriptedWorker("prefill"),
    )
    with gateway_for(model, [decode, foreign, prefill]) as gateway:
        reply = pool.submit(gateway.complete, cache_salt="s")
        generate = decode.expect(Generate)
        attempt = generate.attempt
        decode.send(Tokens(tokens_for(generate, [8, 9])))
        decode.send(Need(attempt, "t1", 1, 4, "long"))
        assert prefill.expect(Prefill) == Prefill(
            generate.request,
            attempt,
            "t1",
            [5, 6, 7, 8],
            1,
            "long",
            generate.salt,
            str(decode.address),
            decode.fingerprint.digest,
            generate.scheduling,
        )
        decode.send(Judged(attempt, "t1", "accepted"))
        wait_until(lambda: gateway.status()["transfers"]["accepted"])
        prefill.die()
        wait_until(lambda: "lost" in gateway.states())
        decode.send(Need(attempt, "t2", 0, 4, "long"))
        foreign.expect(Prefill)
        decode.send(Judged(attempt, "t2", "recomputed", "model"))
        assert foreign.expect(Abandon).transfer == "t2"
        decode.send(Tokens([Token(attempt, 5, 10, finish="length")]))
        assert ids_of(reply) == [8, 9, 10]
        assert reply.result().headers["X-Request-Id"] == generate.request
        assert gateway.status()["transfers"] == {"accepted": 1, "recomputed": {"model": 1}, "rejected": {}}
        assert decode.received.empty()


def test_decode_is_told_of_every_way_in_which_a_transfer_falls_through(model, pool):
    decode, prefill = ScriptedWorker(), ScriptedWorker("prefill")
    with gateway_for(model, [decode, prefill]) as gateway:
        pool.submit(gateway.complete)
        attempt = decode.expect(Generate).attempt
        for transfer, sender, hearer in (("t1", prefill, decode), ("t2", decode, prefill)):
            decode.send(Need(attempt, transfer, 0, 2, "fixed"))
            prefill.expect(Prefill)
            sender.send(Abandon(attempt, transfer, "why"))
            assert hearer.expect(Abandon) == Abandon(attempt, transfer, "why")
        decode.send(Need(attempt, "t3", 0, 2, "fixed"))
        prefill.expect(Prefill)
        prefill.die()
        assert decode.expect(Abandon) == Abandon(attempt, "t3", "prefill_died")
        decode.send(Need(attempt, "t4", 0, 2, "fixed"))
        assert decode.expect(Abandon) == Abandon(attempt, "t4", None)


def test_a_crossing_goes_to_the_worker_that_was_warmed(model, pool):
    decode, prefills = ScriptedWorker(), [ScriptedWorker("prefill"), ScriptedWorker("prefill")]
    with gateway_for(model, [decode, *prefills]) as gateway:
        pool.submit(gateway.complete)
        generate = decode.expect(Generate)
        decode.send(Nearing(generate.attempt, 2, "long"))
        warmed = first_to_receive(prefills)
        assert warmed.expect(Warm).tokens == [5, 6]
        decode.send(Need(generate.attempt, "t", 0, 3, "long"))
        warmed.expect(Prefill)
        decode.send(Judged(generate.attempt, "t", "accepted"))
        decode.send(Tokens(tokens_for(generate, [8], "length")))
        assert warmed.expect(Cancel).attempt == generate.attempt


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_work_on_both_workers(model, stream):
    decode, prefill = ScriptedWorker(), ScriptedWorker("prefill")
    body = b'{"prompt": [5, 6, 7], "stream": %b}' % str(stream).lower().encode()
    with gateway_for(model, [decode, prefill]) as gateway:
        with socket.create_connection(("127.0.0.1", gateway.port)) as client:
            client.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
                % (len(body), body)
            )
            generate = decode.expect(Generate)
            decode.send(Tokens(tokens_for(generate, [8])))
            decode.send(Need(generate.attempt, "t", 0, 2, "fixed"))
            prefill.expect(Prefill)
        assert decode.expect(Cancel) == prefill.expect(Cancel) == Cancel(generate.attempt)


@pytest.mark.parametrize(
    ("code", "status"), [("invalid_request", 400), ("kv_mismatch", 409), ("not_finite", 500)]
)
def test_a_failure_before_the_first_token_gets_a_real_status_and_ends_the_other_choices(
    model, pool, code, status
):
    decode = ScriptedWorker()
    with gateway_for(model, [decode]) as gateway:
        reply = pool.submit(gateway.complete, stream=True, n=2)
        first, second = decode.expect(Generate), decode.expect(Generate)
        decode.send(Failed(first.attempt, code, "the cause"))
        assert (reply.result().status_code, reply.result().json()["error"]["message"]) == (
            status,
            "the cause",
        )
        assert decode.expect(Cancel).attempt == second.attempt


@pytest.mark.parametrize("fault", ["death", "freeze", "new session", "lost token"])
def test_a_request_resumes_with_all_that_it_had(model, pool, monkeypatch, fault):
    monkeypatch.setattr(worker_module, "SILENCE_SECONDS", 1.5)
    workers = [ScriptedWorker(), ScriptedWorker()]
    with gateway_for(model, workers) as gateway:
        reply = pool.submit(gateway.complete, stream=True, presence_penalty=1)
        victim = first_to_receive(workers)
        first = victim.expect(Generate)
        victim.send(Tokens(tokens_for(first, [8, 9])))
        victim.send(Tokens(tokens_for(first, [99])))  # a repeat of an index
        settle(gateway, victim)
        if fault == "death":
            victim.die()
        elif fault == "freeze":
            victim.frozen = True
        elif fault == "new session":
            victim.session = "another"
        else:
            victim.send(Tokens([Token(first.attempt, 6, 99)]))
        heir = next(worker for worker in workers if worker is not victim)
        second = heir.expect(Generate)
        assert second == dataclasses.replace(first, attempt=second.attempt, tokens=[5, 6, 7, 8, 9])
        victim.frozen = False
        heir.send(Tokens([Token(first.attempt, 5, 99), *tokens_for(second, [10], "length")]))
        assert [event["choices"][0]["token_ids"] for event in events_of(reply.result())] == [[8], [9], [10]]
        assert gateway.status()["resumed"] == 1


def test_scoring_resumes_where_it_stopped(model, pool):
    workers = [ScriptedWorker(), ScriptedWorker()]
    with gateway_for(model, workers) as gateway:
        reply = pool.submit(gateway.complete, echo=True, logprobs=0, max_tokens=0)
        victim = first_to_receive(workers)
        victim.send(Tokens([Token(victim.expect(Generate).attempt, 1, 6, -1.0)]))
        settle(gateway, victim)
        victim.die()
        heir = first_to_receive(workers)
        second = heir.expect(Generate)
        assert (second.tokens, second.score_from) == ([5, 6, 7], 2)
        heir.send(Tokens([Token(second.attempt, 2, 7, -2.0, finish="length")]))
        assert reply.result().json()["choices"][0]["logprobs"]["token_logprobs"] == [None, -1.0, -2.0]


@pytest.mark.parametrize("begun", [True, False])
def test_only_an_answer_that_has_not_begun_moves_to_another_fingerprint(model, pool, begun):
    workers = [ScriptedWorker(model="a"), ScriptedWorker(model="b")]
    with gateway_for(model, workers, worker_wait=0) as gateway:
        reply = pool.submit(gateway.complete, stream=True)
        victim = first_to_receive(workers)
        generate = victim.expect(Generate)
        victim.send(Tokens(tokens_for(generate, [8] if begun else [])))
        settle(gateway, victim)
        for worker in workers:
            worker.says = [2]
        victim.die()
        last = events_of(reply.result())[-1]
        assert (
            last["error"]["code"] == "no_decode_worker" if begun else last["choices"][0]["token_ids"] == [2]
        )


@pytest.mark.parametrize(("progress", "losses"), [(0, 3), (40, 4)])
def test_a_request_is_given_up_after_three_losses_in_a_row_or_four_in_all(model, pool, progress, losses):
    workers = [ScriptedWorker()]
    with gateway_for(model, workers) as gateway:
        reply = pool.submit(gateway.complete, max_tokens=500)
        for _ in range(losses):
            workers[0].send(Tokens(tokens_for(workers[0].expect(Generate), [8] * progress)))
            settle(gateway, workers[0])
            workers[0].die()
            workers[0] = ScriptedWorker(address=workers[0].address)
        assert (reply.result().status_code, reply.result().json()["error"]["code"]) == (
            503,
            "too_many_failovers",
        )
        assert gateway.status()["resumed"] == losses - 1
        wait_until(lambda: gateway.states() == ["ready"])
        status = gateway.status()
        assert status["lost_workers"]["decode"] == status["restarts"]["decode"] == losses
        assert status["requests"] == {"finished": 0, "cancelled": 0, "failed": 1}


def test_a_request_that_keeps_killing_its_worker_is_stopped_and_its_neighbours_finish(model, pool):
    def expect_only(attempts):
        asked = [workers[0].expect(Generate) for _ in range(attempts)]
        settle(gateway, workers[0])
        assert workers[0].received.empty()
        return asked

    def restart():
        workers[0].die()
        workers[0] = ScriptedWorker(address=workers[0].address)

    workers = [ScriptedWorker()]
    with gateway_for(model, workers) as gateway:
        replies = [pool.submit(gateway.complete, prompt=[5] * length, max_tokens=99) for length in (1, 2, 3)]
        for _ in range(2):
            expect_only(3)
            restart()
        (first,) = expect_only(1)  # now they are tried one by one, the smallest first
        workers[0].send(Tokens(tokens_for(first, [8] * 40)))
        assert [asked.tokens for asked in expect_only(1)] == [[5, 5]]
        restart()
        assert replies[1].result().json()["error"]["code"] == "too_many_failovers"
        for asked in expect_only(2):
            workers[0].send(Tokens(tokens_for(asked, [9], "length")))
        assert [ids_of(replies[0]), ids_of(replies[2])] == [[8] * 40 + [9], [9]]


def test_a_prompt_is_scored_once_for_all_its_choices(model):
    decode = ScriptedWorker()
    decode.says = [8, 2]
    with gateway_for(model, [decode]) as gateway:
        for max_tokens, attempts in ((1, [1, None, None]), (0, [1])):
            choices = gateway.complete(echo=True, logprobs=0, n=3, max_tokens=max_tokens).json()["choices"]
            assert [one["logprobs"]["token_logprobs"][:3] for one in choices] == [[None, -1.0, -1.0]] * 3
            assert [decode.expect(Generate).score_from for _ in attempts] == attempts
            assert decode.received.empty()


def test_without_a_decode_worker_requests_wait_and_then_get_a_503(model, pool):
    workers = [ScriptedWorker()]
    workers[0].die()
    with gateway_for(model, workers, ready=False, worker_wait=0) as gateway:
        assert wait_until(gateway.states) == ["connecting"]
        assert gateway.http.get("/health").status_code == 503
        assert (gateway.complete().status_code, gateway.complete().headers["Retry-After"]) == (503, "1")
    with gateway_for(model, workers, ready=False) as gateway:
        reply = pool.submit(gateway.complete)
        workers[0] = ScriptedWorker(address=workers[0].address)
        workers[0].send(Tokens(tokens_for(workers[0].expect(Generate), [8], "length")))
        assert ids_of(reply) == [8]
        assert gateway.http.get("/health").status_code == 200


def test_a_repeated_prefix_goes_back_to_its_worker_until_that_is_busy(model, pool):
    workers = [ScriptedWorker(), ScriptedWorker()]

    def send(prompt, *, finish=True):
        reply = pool.submit(gateway.complete, prompt=prompt)
        worker = first_to_receive(workers)
        generate = worker.expect(Generate)
        if finish:
            worker.send(Tokens(tokens_for(generate, [8], "length")))
            reply.result()
        return worker

    with gateway_for(model, workers) as gateway:
        one, other = send([5] * 100), send([6] * 100)
        assert one is not other
        assert [send([token] * 100 + [9]) for token in (6, 6, 5, 5, 6)] == [other, other, one, one, other]
        assert {send([5] * 100, finish=False) for _ in range(4)} == {one, other}


def test_a_draining_worker_gets_nothing_new_and_the_smallest_ready_context_counts(model):
    small, large = ScriptedWorker(context_limit=100), ScriptedWorker()
    large.says = [2]
    with gateway_for(model, [small, large]) as gateway:
        assert gateway.openai.models.list().data[0].max_model_len == 100
        small.state = "draining"
        wait_until(lambda: gateway.states() == ["draining", "ready"])
        assert gateway.openai.models.list().data[0].max_model_len == large.context_limit
        assert [gateway.complete().status_code for _ in range(3)] == [200] * 3
        assert small.received.empty()


def test_beyond_the_bound_requests_get_a_429_until_there_is_room(model, pool):
    decode = ScriptedWorker()
    with gateway_for(model, [decode], max_concurrent_choices=3) as gateway:
        reply = pool.submit(gateway.complete, n=2)
        held = [decode.expect(Generate), decode.expect(Generate)]
        refused = gateway.complete(n=2)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert gateway.complete(n=4).status_code == 400
        decode.says = [2]
        decode.send(Tokens([token for generate in held for token in tokens_for(generate, [2], "stop")]))
        assert reply.result().status_code == gateway.complete(n=3).status_code == 200


def test_a_client_that_stops_reading_is_paused_and_loses_no_token(model, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_UNREAD_TOKENS", 50)
    decode = ScriptedWorker()
    wordy = dataclasses.replace(model, names=("m" * 20_000,))  # so that few chunks fill the socket buffers
    asked = {"prompt": [5], "stream": True, "max_tokens": 8000, "return_token_ids": True}
    with gateway_for(wordy, [decode]) as gateway, ThreadPoolExecutor() as pool:
        request = gateway.http.build_request("POST", "/v1/completions", json=asked)
        opened = pool.submit(gateway.http.send, request, stream=True)
        attempt, sent = decode.expect(Generate).attempt, 0
        while decode.received.empty():
            decode.send(Tokens([Token(attempt, index, index) for index in range(sent + 1, sent + 41)]))
            sent += 40
            settle(gateway, decode)
        decode.expect(Cancel)
        decode.says = [*range(1, sent + 100), 2]
        response = opened.result()
        response.read()
        assert [event["choices"][0]["token_ids"][0] for event in events_of(response)] == decode.says
        assert gateway.status()["resumed"] == 0


def test_workers_are_followed_as_their_name_changes(model, pool, monkeypatch):
    monkeypatch.setattr(roster, "_LOOKUP_SECONDS", 0.01)
    old, new = ScriptedWorker(), ScriptedWorker()
    new.says, listed, failures = [2], [], []

    async def resolver(name):
        if not listed:
            failures.append(name)
            raise socket.gaierror("no such name")
        return set(listed)

    def addresses():
        return [worker["address"] for worker in gateway.status()["workers"] if worker["state"] == "ready"]

    with gateway_for(
        model, [old, new], names=[Address("decode", 1)], resolver=resolver, ready=False
    ) as gateway:
        assert gateway.states() == ["unresolved"]
        listed[:] = [old.address]
        reply = pool.submit(gateway.complete)
        running = old.expect(Generate)
        listed.clear()
        failures.clear()
        wait_until(lambda: len(failures) > 30)
        assert gateway.http.get("/health").status_code == 200
        listed[:] = [new.address]
        wait_until(lambda: len(addresses()) == 2)
        assert [gateway.complete().status_code for _ in range(3)] == [200] * 3
        old.send(Tokens(tokens_for(running, [8], "length")))
        assert ids_of(reply) == [8]
        wait_until(lambda: addresses() == [str(new.address)])


def test_a_real_name_is_resolved_and_a_secret_is_used(model):
    decode = ScriptedWorker(secret="s")
    names = [Address("localhost", decode.address.port)]
    with gateway_for(model, [decode], names=names, transport=TransportSettings("s")) as gateway:
        assert gateway.status()["workers"][0]["address"] == str(decode.address)


def test_a_worker_of_the_wrong_role_is_shown_and_not_used(model):
    prefill = ScriptedWorker("prefill")
    with gateway_for(model, [], names=[prefill.address], ready=False) as gateway:
        wait_until(lambda: gateway.states() == ["incompatible"])
        assert gateway.http.get("/health").status_code == 503
    prefill.die()
