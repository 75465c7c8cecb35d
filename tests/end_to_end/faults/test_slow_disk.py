"""Real workers whose shared KV disk is slow or hangs."""

import secrets

import psutil
import pytest

from benchmarks.testbed.answers import ask, body
from benchmarks.testbed.clients import Stream
from benchmarks.testbed.fleet import wait_until
from benchmarks.testbed.prompts import random_prompt
from benchmarks.testbed.rig import Rig

PROMPT, LONG = random_prompt(201), random_prompt(6000)


@pytest.fixture(scope="module")
def workers(tiny_llama):
    with Rig(tiny_llama, kv_disk=True) as rig:
        yield rig


@pytest.fixture
def rig(workers):
    with workers.trial():
        yield workers
    assert workers.disk.main_thread_calls() == []


def cached_tokens(rig, prompt, salt):
    response = rig.post("/v1/completions", body(rig, prompt, cache_salt=salt, max_tokens=1))
    return response.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def entries(rig):
    return set(rig.disk.root.glob("entries/*-0"))


def restart_workers(rig):
    """Let them save what they have queued, and start them with empty pools."""
    for worker in rig.workers:
        worker.terminate()
    wait_until(lambda: all(worker.exit_code() == 0 for worker in rig.workers), "the workers to exit")
    for worker in rig.workers:
        worker.restart(wait=False)
    rig.wait_ready()


@pytest.mark.parametrize("state", ["slow", "dead"])
def test_no_worker_is_lost_and_the_disk_is_used_again_when_it_recovers(rig, state):
    first, second = secrets.token_hex(8), secrets.token_hex(8)
    expected, streamed = ask(rig, LONG, cache_salt=first), ask(rig, PROMPT, max_tokens=300)
    ask(rig, PROMPT, cache_salt=second)
    restart_workers(rig)
    (decode,), before = rig.decodes, rig.status()
    threads = psutil.Process(decode.pid).num_threads()

    rig.disk.set(state)
    stream = Stream(rig, PROMPT, max_tokens=300)
    assert (ask(rig, LONG, cache_salt=first), stream.answer()) == (expected, streamed)
    for _ in range(30):
        ask(rig, PROMPT, max_tokens=1)
    wait_until(lambda: rig.counter(decode, "disk_skipped_reads") >= 30, "requests that skip the disk")
    assert rig.counter(decode, "disk_tokens") < 1000
    assert psutil.Process(decode.pid).num_threads() < threads + 20

    recoveries = decode.log().count("has recovered")
    rig.disk.set("healthy")
    wait_until(lambda: decode.log().count("has recovered") > recoveries, "decode to notice the recovery")
    assert cached_tokens(rig, PROMPT, second) == 192
    saved = entries(rig)
    ask(rig, PROMPT)
    wait_until(lambda: entries(rig) - saved, "saving to go on")
    assert [rig.status()[key] for key in ("lost_workers", "resumed")] == [
        before["lost_workers"],
        before["resumed"],
    ]


def test_workers_exit_on_sigterm_and_start_while_the_disk_hangs(rig):
    rig.disk.set("dead")
    expected = ask(rig, PROMPT)
    restart_workers(rig)
    assert ask(rig, PROMPT) == expected
    rig.disk.set("healthy")
    restart_workers(rig)


@pytest.mark.parametrize("state", ["healthy", "slow"])
def test_nothing_is_cached_after_a_reset_whatever_was_queued(rig, state):
    salts = [secrets.token_hex(8) for _ in range(4)]
    for salt in salts[:2]:
        ask(rig, PROMPT, cache_salt=salt)
    restart_workers(rig)
    assert [cached_tokens(rig, PROMPT, salt) for salt in salts[:2]] == [192, 192]

    rig.disk.set(state)
    for salt in salts[2:]:  # on the slow disk, both workers still have these queued
        ask(rig, PROMPT, cache_salt=salt)
    assert rig.http.post("/reset_prefix_cache").json() == {"success": True}
    assert cached_tokens(rig, PROMPT, salts[0]) == 0
    rig.disk.set("healthy")
    assert cached_tokens(rig, PROMPT, salts[2]) == 0

    restart_workers(rig)
    assert [cached_tokens(rig, PROMPT, salt) for salt in salts] == [192, 0, 192, 0]
