"""A model's name has one fingerprint at a time."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton_gateway.settings import GatewaySettings
from baton_wire.messages import Generate
from baton_wire.sockets import Address
from baton_wire.tokens import Tokens
from tests.services.gateway.scripted import (
    ScriptedWorker,
    free_port,
    gateway_for,
    settle,
    tokens_for,
    wait_until,
)

OLD, NEW = 100, 200  # each checkpoint answers with its own token


class Places:
    """Addresses that a gateway is given, at which decode workers come and go."""

    def __init__(self):
        self.addresses = [Address("127.0.0.1", free_port()) for _ in range(4)]
        self.workers = {}

    def gateway(self, model, **flags):
        return gateway_for(model, [], names=self.addresses, ready=False, **flags)

    def start(self, place, token, gateway=None):
        worker = self.workers[place] = ScriptedWorker(model=str(token), address=self.addresses[place])
        worker.says = [token, 2]
        if gateway:
            self._wait(gateway, place, "ready")
        return worker

    def drain(self, place, gateway):
        self.workers[place].state = "draining"
        self._wait(gateway, place, "draining")

    def kill(self, place, gateway):
        self.workers[place].die()
        self._wait(gateway, place, "lost")

    def _wait(self, gateway, place, state):
        wait_until(lambda: gateway.states()[place : place + 1] == [state])


@pytest.fixture
def places():
    places = Places()
    yield places
    for worker in places.workers.values():
        worker.die()


@pytest.fixture(autouse=True)
def short_greeting(monkeypatch):
    monkeypatch.setattr("baton_gateway.fleet.roster._GREETING_SECONDS", 0.5)


def answers(gateway, **fields):
    replies = [gateway.complete(**fields).raise_for_status().json() for _ in range(8)]
    return {reply["choices"][0]["token_ids"][0] for reply in replies}


def test_a_rolling_update_moves_once_and_stays_when_old_workers_return(model, places):
    places.start(0, OLD), places.start(1, OLD)
    with places.gateway(model) as gateway:
        assert answers(gateway) == {OLD}
        places.start(2, NEW, gateway)
        assert answers(gateway) == {OLD}
        places.drain(0, gateway)
        assert answers(gateway) == {OLD}
        new = places.start(3, NEW, gateway)
        assert answers(gateway) == {NEW}
        status = gateway.status()
        assert status["served_fingerprint"] == new.fingerprint.digest
        assert [worker["standby"] for worker in status["workers"]] == [False, True, False, False]
        pin = model.system_fingerprint(places.workers[1].fingerprint.digest)
        assert answers(gateway, system_fingerprint=pin) == {OLD}
        places.kill(0, gateway), places.start(0, OLD, gateway), places.kill(2, gateway)
        assert answers(gateway) == {NEW}


def test_a_gateway_that_starts_later_follows_the_choice_that_the_workers_remember(model, places):
    places.start(0, OLD)
    with places.gateway(model) as gateway:
        assert answers(gateway) == {OLD}
        new = places.start(1, NEW, gateway)
        places.kill(0, gateway)
        assert answers(gateway) == {NEW}
        wait_until(lambda: new.served.fingerprint == new.fingerprint.digest)
    places.start(0, OLD), places.start(2, OLD)
    with places.gateway(model) as gateway:
        assert answers(gateway) == {NEW}


def test_a_crash_does_not_move_the_name_back_but_a_rollback_does(model, places):
    places.start(0, OLD)
    with places.gateway(model) as gateway, ThreadPoolExecutor() as pool:
        assert answers(gateway) == {OLD}
        places.start(1, NEW, gateway), places.kill(0, gateway), places.start(0, OLD, gateway)
        places.kill(1, gateway)
        waiting = pool.submit(answers, gateway)
        wait_until(lambda: "baton_requests_in_flight 1.0" in gateway.http.get("/metrics").text)
        places.start(1, NEW, gateway)
        assert waiting.result() == {NEW}
        places.drain(1, gateway)
        assert answers(gateway) == {OLD}


def test_the_name_goes_back_before_a_request_fails_if_the_new_workers_stay_away(model, places):
    places.start(0, OLD)
    with places.gateway(model, worker_wait=3) as gateway:
        assert answers(gateway) == {OLD}
        places.start(1, NEW, gateway), places.kill(0, gateway), places.start(0, OLD, gateway)
        places.kill(1, gateway)
        assert answers(gateway) == {OLD}


@pytest.mark.parametrize("heir_drains", [False, True])
def test_an_answer_that_has_begun_keeps_its_fingerprint_after_the_move(model, places, heir_drains):
    first = places.start(0, OLD)
    first.says = None
    with places.gateway(model) as gateway, ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.complete)
        first.send(Tokens(tokens_for(first.expect(Generate), [OLD])))
        settle(gateway, first)
        places.start(1, OLD, gateway), places.start(2, NEW, gateway), places.start(3, NEW, gateway)
        if heir_drains:
            places.drain(1, gateway)
        places.kill(0, gateway)
        assert answers(gateway) == {NEW}
        assert reply.result().json()["system_fingerprint"] == model.system_fingerprint(
            first.fingerprint.digest
        )
        assert places.workers[1].expect(Generate).tokens[-1] == OLD


@pytest.mark.parametrize("date", ["", "-20250726"])
def test_a_required_fingerprint_is_the_served_one_whatever_the_majority(model, places, date):
    old, _, _ = places.start(0, OLD), places.start(1, NEW), places.start(2, NEW)
    settings = GatewaySettings(require_fingerprint=model.system_fingerprint(old.fingerprint.digest) + date)
    with places.gateway(dataclasses.replace(model, settings=settings)) as gateway:
        wait_until(lambda: gateway.states().count("ready") == 3)
        assert answers(gateway) == {OLD}
        assert [worker["standby"] for worker in gateway.status()["workers"][:3]] == [False, True, True]
