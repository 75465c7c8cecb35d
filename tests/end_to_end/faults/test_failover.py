"""Workers that die, freeze, hang, crawl, restart and drain. The client sees a pause and the same answer."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.testbed.answers import ask, body
from benchmarks.testbed.braked import POISON
from benchmarks.testbed.clients import Stream
from benchmarks.testbed.fleet import wait_until
from benchmarks.testbed.prompts import random_prompt
from benchmarks.testbed.rig import SMALL_POOL, Rig
from benchmarks.testbed.scrape import Scrape

SAMPLED = {"temperature": 1, "seed": 7, "repetition_penalty": 1.3, "frequency_penalty": 0.5}
# Prompts for prefill, of which the first two cross the rope boundary as they grow.
LOAD = [
    (random_prompt(length), {"max_tokens": 40, **fields})
    for length in (90, 150, 300)
    for fields in ({}, SAMPLED)
]
SHORT = random_prompt(10)  # decode prefills it by itself


@pytest.fixture(scope="module")
def two_of_each(tiny_longrope):
    with Rig(tiny_longrope, prefill=[SMALL_POOL] * 2, decode=[SMALL_POOL] * 2) as rig:
        yield rig


@pytest.fixture(scope="module")
def references(two_of_each):
    return [ask(two_of_each, prompt, **fields) for prompt, fields in LOAD]


@pytest.fixture
def rig(two_of_each, references):
    with two_of_each.trial() as whole:
        yield whole


def under_load(rig, *victims):
    """Returns the streams once each victim holds some. All workers wait at first, so each gets its share."""
    for worker in rig.workers:
        rig.brake(worker).slow(after=0 if worker.role == "prefill" else 5)
    streams = [Stream(rig, prompt, **fields) for prompt, fields in LOAD]

    def shared_out(status):
        shares = [entry["running"] + entry["waiting"] for entry in status["workers"]]
        return shares == [len(LOAD) // 2] * 4

    rig.wait_for(shared_out)
    for worker in rig.workers:
        if worker not in victims:
            rig.brake(worker).release()
    wait_until(rig.brake(victims[0]).holds, "a victim to be in a step")
    return streams


def answers(streams):
    return [stream.answer() for stream in streams]


def recomputed(rig, reason):
    return rig.status()["transfers"]["recomputed"].get(reason, 0)


def test_streams_resume_unchanged_when_decode_is_killed(rig, references):
    victim, before = rig.decodes[0], rig.status()["resumed"]
    streams = under_load(rig, victim)
    wait_until(lambda: any(each.ended for each in streams), "the other worker's streams")
    wait_until(
        lambda: any(each.so_far.tokens and not each.ended for each in streams), "a stream to be halfway"
    )
    victim.kill()
    assert answers(streams) == references
    assert rig.status()["resumed"] == before + len(LOAD) // 2


def test_a_request_that_kills_workers_is_stopped_and_its_neighbours_keep_their_bits(rig, references):
    def all_have_ended():
        for decode in rig.decodes:
            if decode.exit_code() is not None:
                decode.restart(wait=False)
        return killer.done() and all(stream.ended for stream in streams)

    lost = rig.status()["lost_workers"]["decode"]
    streams = under_load(rig, *rig.decodes)
    with ThreadPoolExecutor() as pool:
        killer = pool.submit(rig.post, "/v1/completions", body(rig, POISON))
        wait_until(lambda: Scrape(rig).total("baton_requests_in_flight") > len(LOAD), "the request")
        rig.release()
        wait_until(all_have_ended, "the end")
    assert killer.result().json()["error"]["code"] == "too_many_failovers"
    assert answers(streams) == references
    assert rig.status()["lost_workers"]["decode"] == lost + 3


def test_decode_computes_what_a_killed_prefill_worker_owed(rig, references):
    victim, before = rig.prefills[0], rig.status()["resumed"]
    died = recomputed(rig, "prefill_died")
    streams = under_load(rig, victim)
    victim.kill()
    assert answers(streams) == references
    assert recomputed(rig, "prefill_died") > died
    assert rig.status()["resumed"] == before


def test_streams_outlive_frozen_workers_which_are_used_again_once_thawed(rig, references):
    victims, before = [rig.prefills[1], rig.decodes[1]], rig.status()["resumed"]
    streams = under_load(rig, *victims)
    for victim in victims:
        victim.freeze()
    assert answers(streams) == references
    assert rig.status()["resumed"] > before
    for victim in victims:
        rig.wait_state(victim, "lost")
        victim.thaw()
    rig.release()
    rig.wait_ready()
    rig.wait_idle()
    assert answers_after_release(rig, under_load(rig, *victims)) == references


def answers_after_release(rig, streams):
    rig.release()
    return answers(streams)


def test_a_hung_step_is_given_up_and_slow_ones_that_began_before_it_are_not(rig, references):
    reference, before = ask(rig, SHORT), rig.status()
    lost = Scrape(rig).total("baton_lost_workers_total")
    rig.wait_idle()
    for prefill in rig.prefills:
        rig.brake(prefill).slow()
    prompt, fields = LOAD[2]
    patient = Stream(rig, prompt, **fields)
    wait_until(lambda: any(rig.brake(each).holds() for each in rig.prefills), "a slow prefill step")
    slow = wait_until(lambda: next((d for d in rig.decodes if rig.entry(d)["running"]), None), "its decode")
    (hung,) = set(rig.decodes) - {slow}
    rig.brake(slow).slow()
    rig.brake(hung).hang()
    streams = [Stream(rig, SHORT) for _ in range(3)]  # two each, with the one that waits for prefill
    wait_until(lambda: rig.brake(slow).holds() and rig.brake(hung).holds(), "both steps")
    rig.wait_state(hung, "lost")
    hung.kill()
    assert answers_after_release(rig, [patient, *streams]) == [references[2], *[reference] * 3]
    assert Scrape(rig).total("baton_lost_workers_total") == lost + 1
    assert rig.status()["transfers"]["recomputed"] == before["transfers"]["recomputed"]


def test_workers_restarted_unseen_on_their_ports_are_known_as_new_and_used(rig, references):
    victims = [rig.prefills[0], rig.decodes[0]]
    streams = under_load(rig, *victims)
    rig.gateway.freeze()  # so that, for the gateway, it all happens between two heartbeats
    starts = [victim.log().count("Ready on") for victim in victims]
    for victim in victims:
        victim.restart(wait=False)
    wait_until(lambda: [each.log().count("Ready on") - 1 for each in victims] == starts, "the new workers")
    rig.gateway.thaw()
    assert answers(streams) == references
    rig.wait_ready()
    rig.wait_idle()
    assert answers_after_release(rig, under_load(rig, *victims)) == references


def test_workers_drop_the_requests_of_a_frozen_gateway_which_resumes_them_when_thawed(rig, references):
    streams = under_load(rig, *rig.decodes)
    drops, before = [decode.log().count("Lost a gateway") for decode in rig.decodes], rig.status()
    rig.gateway.freeze()
    wait_until(lambda: [each.log().count("Lost a gateway") - 1 for each in rig.decodes] == drops, "the drops")
    rig.gateway.thaw()
    assert answers_after_release(rig, streams) == references
    assert rig.status()["lost_workers"] == before["lost_workers"]


def test_a_worker_drains_on_sigterm_and_nothing_has_to_resume(rig, references):
    victims, before = [rig.prefills[0], rig.decodes[0]], rig.status()["resumed"]
    reference, lost = ask(rig, SHORT), Scrape(rig).total("baton_lost_workers_total")
    rig.wait_idle()
    streams = under_load(rig, *victims)
    for victim in victims:
        victim.terminate()
        rig.wait_state(victim, "draining")
    assert [ask(rig, SHORT) for _ in range(3)] == [reference] * 3
    for victim in victims:
        rig.brake(victim).release()
    assert answers(streams) == references
    wait_until(lambda: [victim.exit_code() for victim in victims] == [0, 0], "both to exit")
    assert (rig.status()["resumed"], Scrape(rig).total("baton_lost_workers_total")) == (before, lost)


def test_a_request_has_one_id_in_the_logs_of_all_three_services(rig):
    request = rig.post("/v1/completions", body(rig, random_prompt(150))).headers["X-Request-Id"]
    services = (rig.gateway, *rig.workers)
    assert sorted(each.role for each in services if request in each.log()) == ["decode", "gateway", "prefill"]


def test_without_prefill_decode_carries_on_and_without_decode_requests_wait(rig, references):
    prompt, fields = LOAD[0]
    for worker in rig.workers:
        worker.kill()
        rig.wait_state(worker, "lost")
    assert rig.http.get("/health").status_code == 503
    transfers, stream = rig.status()["transfers"], Stream(rig, prompt, **fields)
    wait_until(lambda: Scrape(rig).total("baton_requests_in_flight"), "the request to wait")
    rig.decodes[0].restart()
    assert stream.answer() == references[0]
    assert rig.status()["transfers"] == transfers
    assert rig.http.get("/health").status_code == 200


def test_the_gateway_drains_on_sigterm(rig, references):
    streams = under_load(rig, *rig.decodes)
    rig.gateway.terminate()
    wait_until(lambda: rig.http.get("/health").status_code == 503, "the drain to begin")
    assert rig.post("/v1/completions", body(rig, SHORT)).json()["error"]["code"] == "shutting_down"
    assert answers_after_release(rig, streams) == references
    wait_until(lambda: rig.gateway.exit_code() == 0, "the gateway to exit")
