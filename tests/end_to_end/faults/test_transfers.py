"""Cancelled, late and lost transfers, and what the logs and metrics say of sound ones."""

import itertools
import threading

import pytest

from baton_wire import codec
from benchmarks.testbed.answers import ask, body
from benchmarks.testbed.clients import Stream, sent
from benchmarks.testbed.fleet import TIMEOUT_SECONDS, wait_until
from benchmarks.testbed.prompts import random_prompt
from benchmarks.testbed.scrape import Scrape


class Dam:
    """A relay's `tamper` that holds everything up until it is opened, and then sends each message twice."""

    def __init__(self):
        self.seen = []
        self.open = threading.Event()

    def __call__(self, frames):
        self.seen.append(frames)
        self.open.wait(TIMEOUT_SECONDS)
        return [frames, frames]


def is_queueing(worker):
    return worker["waiting"] == 1 and worker["blocks_in_use"] > worker["blocks_total"] // 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["prefill", "transfer", "decode"])
def test_both_pools_recover_from_disconnects_though_the_peer_is_stuck(pair, stage, stream):
    (prefill,), (decode,) = pair.prefills, pair.decodes
    pool_tokens = pair.entry(decode)["context_limit"]
    for round_ in range(4):  # each takes over half the pool, so a second request is queued behind it
        if stage == "transfer":
            pair.relay.tamper = dam = Dam()
            reached = dam.seen.__len__
        else:
            brake = pair.brake(prefill if stage == "prefill" else decode)
            brake.slow(after=2)
            reached = brake.holds
        prompt = random_prompt(pool_tokens // 2 + 50, round_)
        with sent(pair, prompt, stream=stream):
            wait_until(reached, f"the request to reach {stage}")
            with sent(pair, prompt, stream=stream):
                pair.wait_for(lambda status: is_queueing(pair.entry(decode, status)))
            pair.wait_for(lambda status: pair.entry(decode, status)["waiting"] == 0)
        pair.wait_idle()
        pair.release()
        if stage == "transfer":
            dam.open.set()


def test_late_blocks_never_reach_the_request_that_has_their_place(pair):
    (decode,) = pair.decodes
    cancelled, successor = random_prompt(200, "x"), random_prompt(200, "y")
    reference, late = ask(pair, successor), pair.counter(decode, "late_messages")
    pair.relay.tamper = dam = Dam()
    with sent(pair, cancelled):
        wait_until(lambda: dam.seen, "the blocks of the first request")
        pair.wait_for(lambda status: pair.entry(decode, status)["blocks_in_use"])
    pair.wait_idle()
    stream = Stream(pair, successor, cache_salt="y")
    pair.wait_for(lambda status: pair.entry(decode, status)["blocks_in_use"])
    dam.open.set()
    assert stream.answer() == reference

    pair.relay.deliver(dam.seen[0])  # once more, now that the cache holds those blocks
    wait_until(lambda: pair.counter(decode, "late_messages") >= late + 4, "three late messages and a repeat")
    assert ask(pair, successor, cache_salt="y") == reference


def test_a_transfer_that_never_arrives_is_recomputed_while_others_keep_flowing(pair):
    prompt, lost = random_prompt(200, "lost"), []
    reference = ask(pair, prompt)
    stalled = pair.status()["transfers"]["recomputed"].get("stalled", 0)

    def lose_the_first(frames):
        if not lost and frames[0] == b"Offer":
            lost.append(codec.decode(frames).metadata.position.transfer.encode())
        return [] if not lost or lost[0] in frames[1] else [frames]

    pair.relay.kinds, pair.relay.tamper = {b"Offer", b"Blocks", b"Pending"}, lose_the_first
    stream = Stream(pair, prompt)
    wait_until(lambda: lost, "the offer")
    seeds = itertools.count()
    wait_until(lambda: ask(pair, random_prompt(80, next(seeds)), max_tokens=1) and stream.ended, "the answer")
    assert stream.answer() == reference
    assert pair.status()["transfers"]["recomputed"]["stalled"] == stalled + 1


def test_a_link_that_goes_silent_is_shown_avoided_and_mended(pair):
    (prefill,), (decode,), prompt = pair.prefills, pair.decodes, random_prompt(200, "cut")
    reference, stalled = ask(pair, prompt), pair.status()["transfers"]["recomputed"].get("stalled", 0)
    pair.relay.cutting = True
    assert ask(pair, prompt) == reference
    before = pair.wait_for(lambda status: pair.entry(prefill, status)["unreachable"] == [decode.routed])
    assert before["transfers"]["recomputed"]["stalled"] == stalled + 1
    assert Scrape(pair).total("baton_worker_dead_links") == 1
    assert ask(pair, prompt) == reference
    assert pair.status()["transfers"] == before["transfers"]
    pair.relay.cutting = False  # the connections that were cut stay dead
    pair.wait_for(lambda status: not pair.entry(prefill, status)["unreachable"])
    assert ask(pair, prompt) == reference
    assert pair.status()["transfers"]["accepted"] == before["transfers"]["accepted"] + 1


def test_decode_prefills_by_itself_only_where_prefill_would_compute_several_times_as_much(pair):
    def transfers_for(length):
        before = pair.status()["transfers"]
        assert ask(pair, text[:length], max_tokens=2, cache_salt="chat") == references[length]
        after = pair.status()["transfers"]
        assert after["recomputed"] == before["recomputed"]
        return after["accepted"] - before["accepted"]

    text = random_prompt(1500, "chat")
    references = {length: ask(pair, text[:length], max_tokens=2) for length in (900, 1400, 1500)}
    ask(pair, text[:800], max_tokens=1, cache_salt="chat")
    pair.prefills[0].restart()
    # It is cold for 100 more, would compute under three times 500 more, and is warm after that.
    assert [transfers_for(length) for length in references] == [0, 1, 1]


@pytest.mark.parametrize(
    ("length", "phases"), [(10, {"queue", "prefill"}), (600, {"queue", "prefill", "transfer"})]
)
def test_the_time_to_the_first_token_is_split_among_the_phases_that_it_had(pair, length, phases):
    def spent():
        scrape = Scrape(pair)
        parts = {
            phase: scrape.total("baton_first_token_phase_seconds_sum", phase=phase)
            for phase in ("queue", "prefill", "transfer")
        }
        assert sum(parts.values()) == pytest.approx(scrape.total("baton_time_to_first_token_seconds_sum"))
        return parts

    before, (prefill,) = spent(), pair.prefills
    sent_before = pair.counter(prefill, "sent_tokens")
    pair.relay.tamper = dam = Dam()
    stream = Stream(pair, random_prompt(length))
    if "transfer" in phases:  # prefill has nothing left to do, and decode has nothing yet
        wait_until(lambda: pair.counter(prefill, "sent_tokens") - sent_before > length - 16, "the sending")
    dam.open.set()
    stream.answer()
    assert {phase for phase, seconds in spent().items() if seconds > before[phase]} == phases


def test_a_crossing_and_a_cache_hit_show_in_the_metrics(pair):
    names = ("baton_worker_crossings_total", "baton_cached_prompt_tokens_total")
    crossings, cached = map(Scrape(pair).total, names)
    ask(pair, random_prompt(90), cache_salt="again", max_tokens=1)
    ask(pair, random_prompt(90), cache_salt="again", max_tokens=20)
    wait_until(lambda: [*map(Scrape(pair).total, names)] == [crossings + 1, cached + 80], "the counts")


def test_even_debug_logs_hold_nothing_of_a_prompt(pair):
    text = "zebra " * 100
    asked = [
        body(pair, text, stop=["zebra!"], cache_salt="zebra", user="zebra"),
        body(pair, [31_337] * 100),
        body(pair, text * 100),
        body(pair, text, temperature=text),
        body(
            pair,
            text,
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": {"$ref": "#/zebra"}},
            },
        ),
    ]
    assert [pair.post("/v1/completions", one).status_code for one in asked] == [200, 200, 400, 400, 400]
    for service in (pair.gateway, *pair.workers):
        assert "zebra" not in service.log()
        assert "31337, 31337" not in service.log()
    assert "DEBUG" in pair.gateway.log()
