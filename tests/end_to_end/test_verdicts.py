"""What decode does with the KV of a worker that differs from it, and with KV that was damaged on the way."""

import dataclasses
import itertools
import shutil
from collections import Counter

import numpy as np
import pytest

from baton_engine.kv.transfer import checksum
from baton_wire import codec
from baton_wire.messages import Blocks
from benchmarks.testbed.answers import ask, body
from benchmarks.testbed.fleet import Fleet
from benchmarks.testbed.prompts import random_prompt
from benchmarks.testbed.relay import Relay

PROMPT = random_prompt(200)
INT8 = ["--kv-cache-dtype", "int8"]
CHUNKED = [*INT8, "--max-num-batched-tokens", 64]  # so that a transfer takes three messages


@pytest.fixture(scope="module")
def relay():
    with Relay() as relay:
        yield relay


@pytest.fixture(scope="module")
def fleet(tiny_longrope, relay):
    with Fleet(tiny_longrope, prefill=[CHUNKED], decode=[INT8], route=relay.route) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def reference(fleet):
    answer = ask(fleet, PROMPT)
    assert fleet.status()["transfers"] == {"accepted": 1, "recomputed": {}, "rejected": {}}
    return answer


def recomputes_of_an_unchanged_answer(fleet, reference):
    before = Counter(fleet.status()["transfers"]["recomputed"])
    assert ask(fleet, PROMPT) == reference
    return Counter(fleet.wait_idle()["transfers"]["recomputed"]) - before


def resealed(frames, payload=None, **changes):
    """As a faulty sender would have sent it, with a checksum that fits."""
    payload = frames[2] if payload is None else bytes(payload)
    metadata = dataclasses.replace(codec.decode(frames).metadata, checksum=checksum(payload), **changes)
    return [[*codec.encode(Blocks(metadata)), payload]]


def with_last_scale(value):
    return lambda frames: resealed(frames, frames[2][:-4] + np.float32(value).tobytes())


def of_other_tokens(frames):
    return resealed(frames, position=dataclasses.replace(codec.decode(frames).metadata.position, tokens="0"))


DAMAGE = {  # which message, what is sent in its place, and the reason counted
    "a flipped bit": (
        1,
        lambda frames: [[*frames[:2], bytes([frames[2][0] ^ 1]) + frames[2][1:]]],
        "checksum",
    ),
    "no payload frame": (0, lambda frames: [frames[:2]], "checksum"),
    "a lost message": (1, lambda frames: [], "position"),
    "a lost last message": (2, lambda frames: [], "incomplete"),
    "cut metadata": (2, lambda frames: [[frames[0], frames[1][:-3], frames[2]]], "incomplete"),
    "a NaN scale": (1, with_last_scale("nan"), "scales"),
    "a zero scale": (0, with_last_scale(0), "scales"),
    "a missing scale": (2, lambda frames: resealed(frames, frames[2][:-4]), "payload"),
    "the other regime": (1, lambda frames: resealed(frames, regime="short"), "rope"),
    "other tokens": (1, of_other_tokens, "position"),
    "another protocol": (1, lambda frames: resealed(frames, protocol=0), "protocol"),
}


@pytest.mark.parametrize(("victim", "damage", "reason"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_recomputed_and_counted(fleet, relay, reference, monkeypatch, victim, damage, reason):
    numbers = itertools.count()
    monkeypatch.setattr(
        relay, "tamper", lambda frames: damage(frames) if next(numbers) == victim else [frames]
    )
    assert recomputes_of_an_unchanged_answer(fleet, reference) == {reason: 1}


@pytest.mark.parametrize(
    ("flags", "reason", "logged"),
    [
        (
            ["--kv-cache-dtype", "fp8"],
            "kv_format",
            "kv_format.dtype is fp8_e4m3 at prefill and int8 at decode",
        ),
        (["--block-size", 80], "kv_format", "kv_format.block_size is 80 at prefill and 16 at decode"),
        (["--hf-overrides", '{"rope_theta": 9999}'], "rope", "rope.frequencies is"),
        (["--rope-policy", "long"], "rope", "rope.policy is long at prefill and exact at decode"),
        (["--dtype", "float32"], "numerics", "numerics.dtype is float32 at prefill and bfloat16 at decode"),
    ],
)
def test_kv_of_a_worker_that_differs_in_one_thing_is_recomputed(fleet, reference, flags, reason, logged):
    fleet.prefills[0].restart([*INT8, *flags])
    assert recomputes_of_an_unchanged_answer(fleet, reference) == {reason: 1}
    assert logged in fleet.decodes[0].log()


def test_one_other_weight_under_the_same_path_is_noticed(tiny_longrope, tmp_path, reference):
    weights = shutil.copytree(tiny_longrope, tmp_path / "model") / "model.safetensors"
    with Fleet(weights.parent, prefill=[INT8], decode=[INT8]) as fleet:
        data = bytearray(weights.read_bytes())
        data[-1000] ^= 1
        weights.write_bytes(data)
        fleet.prefills[0].restart()
        assert recomputes_of_an_unchanged_answer(fleet, reference) == {"model": 1}


def test_reject_fails_the_request_by_name_before_any_stream_but_still_recomputes_damage(
    tiny_longrope, relay, reference, monkeypatch
):
    with Fleet(tiny_longrope, decode=[[*INT8, "--on-mismatch", "reject"]], route=relay.route) as fleet:
        for stream in (False, True):
            response = fleet.post("/v1/completions", body(fleet, PROMPT, stream=stream))
            assert response.status_code == 409
            assert "kv_format.dtype is bfloat16 at prefill and int8" in response.json()["error"]["message"]
        assert fleet.wait_idle()["transfers"] == {
            "accepted": 0,
            "recomputed": {},
            "rejected": {"kv_format": 2},
        }
        # Decode computes this prompt, so the mismatch shows only at the crossing, after the first token.
        assert len(ask(fleet, PROMPT[:50], max_tokens=60).tokens) == 60
        assert fleet.status()["transfers"]["recomputed"] == {"kv_format": 1}

        fleet.prefills[0].restart(INT8)
        monkeypatch.setattr(relay, "tamper", with_last_scale("inf"))
        assert recomputes_of_an_unchanged_answer(fleet, reference) == {"scales": 1}


def test_the_gateway_prefers_a_prefill_worker_that_matches(tiny_longrope):
    with Fleet(tiny_longrope, prefill=[INT8, []]) as fleet:
        for seed in range(4):
            ask(fleet, random_prompt(200, seed))
        assert fleet.status()["transfers"] == {"accepted": 4, "recomputed": {}, "rejected": {}}
