"""Peers and clients that read slowly, or not at all."""

import asyncio
import http.client
import threading

import aiohttp
import pytest

from baton_gateway.fleet.dispatcher import MAX_UNREAD_TOKENS
from benchmarks.testbed import checkpoints
from benchmarks.testbed.answers import Answer, ask, at_once, body
from benchmarks.testbed.clients import Stream, read_into, sent
from benchmarks.testbed.fleet import TIMEOUT_SECONDS, Fleet, wait_until
from benchmarks.testbed.prompts import random_prompt
from benchmarks.testbed.rig import Rig
from benchmarks.testbed.scrape import Scrape

PROMPTS = [random_prompt(81, seed) for seed in range(100)]


@pytest.fixture(scope="module")
def heavy_fleet(smollm, tmp_path_factory):
    """A token's KV takes 16 KiB, so that a few dozen prompts fill every buffer on the way."""
    shape = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    model = checkpoints.write(
        tmp_path_factory.mktemp("heavy"), "llama", dtype="float32", tokenizer=smollm, **shape
    )
    with Rig(model, prefill=[["--kv-cache-memory=4MiB"]], decode=[["--kv-cache-memory=160MiB"]] * 2) as rig:
        yield rig


@pytest.fixture(scope="module")
def references(heavy_fleet):
    return [ask(heavy_fleet, prompt, max_tokens=2) for prompt in PROMPTS]


@pytest.fixture
def rig(heavy_fleet, references):
    with heavy_fleet.trial() as whole:
        yield whole


def test_a_peer_that_stops_reading_stalls_no_other_and_gets_intact_blocks_later(rig, references):
    """While they wait to be sent, prefill's pool of three prompts is overwritten many times."""
    (prefill,), stuck, reading = rig.prefills, {}, threading.Event()

    def stop_one_connection(frames):
        if stuck.setdefault("thread", threading.current_thread()) is threading.current_thread():
            reading.wait(TIMEOUT_SECONDS)
        return [frames]

    for decode in rig.decodes:  # so that nothing ends early, and each gets half
        rig.brake(decode).slow()
    rig.relay.tamper = stop_one_connection
    before, sent_before = rig.status()["transfers"], rig.counter(prefill, "sent_tokens")
    streams = [Stream(rig, prompt, max_tokens=2) for prompt in PROMPTS]
    wait_until(lambda: Scrape(rig).total("baton_requests_in_flight") == len(PROMPTS), "every request")
    rig.release()
    wait_until(lambda: sum(stream.ended for stream in streams) >= len(PROMPTS) // 2, "the other half")
    assert rig.status()["transfers"]["accepted"] == before["accepted"] + len(PROMPTS) // 2
    assert rig.counter(prefill, "sent_tokens") - sent_before < 80 * len(PROMPTS), (
        "unsent bytes are not capped"
    )
    reading.set()
    assert [stream.answer() for stream in streams] == references
    assert set(rig.status()["transfers"]["recomputed"]) <= {"stalled"}


async def short_streams(fleet, prompts):
    async def one(session, prompt):
        async with session.post(
            "/v1/completions", json=body(fleet, prompt, stream=True, max_tokens=3)
        ) as reply:
            answer = Answer([], [])
            list(read_into([answer], (await reply.text()).splitlines()))
            return answer

    async with aiohttp.ClientSession(fleet.url) as session:
        return await asyncio.gather(*(one(session, prompt) for prompt in prompts))


def test_a_client_that_never_reads_is_paused_and_nobody_loses_a_token(tiny_llama):
    choices, length, prompts = 16, 500, [random_prompt(5, seed) for seed in range(20)]
    assert choices * length > 1.5 * MAX_UNREAD_TOKENS
    # Every chunk carries the name, so that a few hundred fill the sockets' buffers.
    with Fleet(tiny_llama, prefill=[], gateway=["--served-model-name", "m" * 10_000]) as fleet:
        expected = at_once(lambda prompt: ask(fleet, prompt, max_tokens=3), prompts)
        reference = ask(fleet, prompts[0], max_tokens=length)
        before = Scrape(fleet).total("baton_generated_tokens_total")

        def generated():
            return Scrape(fleet).total("baton_generated_tokens_total") - before

        with sent(fleet, prompts[0], stream=True, n=choices, max_tokens=length) as idler:
            wait_until(lambda: generated() > MAX_UNREAD_TOKENS, "the idler's tokens")
            assert asyncio.run(short_streams(fleet, prompts * 100)) == expected * 100
            fleet.wait_idle()
            assert generated() - 3 * 2000 < choices * length

            response, answers = http.client.HTTPResponse(idler), [Answer([], []) for _ in range(choices)]
            response.begin()
            list(read_into(answers, response.read().decode().splitlines()))
            assert answers == [reference] * choices
