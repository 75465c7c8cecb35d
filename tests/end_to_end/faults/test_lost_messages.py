"""Any message between a gateway and a worker may be lost or damaged, and the answer keeps its bits."""

import msgspec
import pytest

from benchmarks.testbed.answers import body
from benchmarks.testbed.fleet import Fleet, wait_until
from benchmarks.testbed.prompts import random_prompt
from benchmarks.testbed.relay import Relay

PROMPT = random_prompt(150)
DAMAGE = {
    "lost": lambda frames: [],
    "malformed": lambda frames: [[frames[0], b"\xc1", *frames[2:]]],
    "repeated": lambda frames: [frames, frames],
}


@pytest.fixture(scope="module")
def relayed(tiny_llama):
    with Relay(roles=("prefill", "decode")) as relay, Fleet(tiny_llama, route=relay.route) as fleet:
        fleet.relay = relay
        fleet.reference = choices(fleet)
        yield fleet


@pytest.fixture
def fleet(relayed):
    yield relayed
    relayed.relay.tamper = None
    assert relayed.wait_idle()["lost_workers"] == {"prefill": 0, "decode": 0}


def choices(fleet):
    response = fleet.post("/v1/completions", body(fleet, PROMPT, n=3, temperature=1, seed=5))
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def damage_once(fleet, kind, damage, when=lambda frames: True):
    """Returns a list that gets the message which was hit."""
    hit = []

    def tamper(frames):
        if hit or not when(frames):
            return [frames]
        hit.append(frames)
        return damage(frames)

    fleet.relay.kinds, fleet.relay.tamper = {kind.encode()}, tamper
    return hit


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "kind", ["Generate", "Accepted", "Need", "Prefill", "Entered", "Judged", "Tokens", "Ping", "Heartbeat"]
)
def test_a_request_keeps_its_bits(fleet, kind, damage):
    hit = damage_once(fleet, kind, DAMAGE[damage])
    while not hit:
        assert choices(fleet) == fleet.reference
    assert choices(fleet) == fleet.reference


@pytest.mark.parametrize("damage", ["lost", "malformed"])
def test_the_last_token_is_made_again(fleet, damage):
    hit = damage_once(fleet, "Tokens", DAMAGE[damage], lambda frames: b"finish" in frames[1])
    assert choices(fleet) == fleet.reference and hit


def test_a_token_that_was_changed_on_its_way_never_reaches_the_client(fleet):
    def change(frames):
        fields = msgspec.msgpack.decode(frames[1])
        fields["tokens"][0]["id"] ^= 1
        return [[frames[0], msgspec.msgpack.encode(fields), *frames[2:]]]

    hit = damage_once(fleet, "Tokens", change)
    assert choices(fleet) == fleet.reference and hit


def test_a_refusal_that_was_lost_still_ends_the_request(fleet):
    hit = damage_once(fleet, "Failed", DAMAGE["lost"])
    impossible = {"logit_bias": {"5": 1}, "structured_outputs": {"grammar": 'start: "a" <[999999]>'}}
    assert fleet.post("/v1/completions", body(fleet, PROMPT, **impossible)).status_code == 400
    assert hit


def test_a_lost_reset_is_sent_again(fleet):
    def cached():
        reply = fleet.post("/v1/completions", body(fleet, PROMPT, cache_salt="kept")).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def lose_the_first_two(frames):
        resets.append(frames)
        return [frames] if len(resets) > 2 else []

    resets = []
    assert cached() < cached()
    fleet.relay.kinds, fleet.relay.tamper = {b"Reset"}, lose_the_first_two
    fleet.post("/reset_prefix_cache", {}).raise_for_status()
    wait_until(lambda: len(resets) == 4, "both workers' resets to be sent again")
    assert cached() == 0


def test_a_request_gets_a_503_if_its_messages_never_arrive(fleet):
    fleet.relay.kinds, fleet.relay.tamper = {b"Generate"}, DAMAGE["malformed"]
    response = fleet.post("/v1/completions", body(fleet, PROMPT))
    assert (response.status_code, response.json()["error"]["code"]) == (503, "messages_lost")
