"""Speculation on and off, under a schema and through a failover."""

import json

import pytest

from benchmarks.testbed.answers import ask, counter
from benchmarks.testbed.clients import Stream
from benchmarks.testbed.fleet import wait_until
from benchmarks.testbed.rig import Rig

SCHEMA = {
    "type": "array",
    "items": {"const": {"fruit": "apple", "ripe": True}},
    "minItems": 10,
    "maxItems": 10,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "basket", "schema": SCHEMA}}
PROMPT = "Here is the basket as JSON. " * 12
REQUEST = {
    "max_tokens": 600,
    "response_format": FORMAT,
    "seed": 4,
    "temperature": 0.6,
    "frequency_penalty": 0.01,
}


@pytest.mark.parametrize("by_model", [False, True], ids=["lookup", "draft model"])
def test_a_schema_and_a_failover_leave_the_bits_that_plain_decoding_gives(smollm, tiny_llama, by_model):
    # The draft's weights are random, so its guesses come true only by the grammar.
    flags = [f"--speculative-config={json.dumps({'model': str(tiny_llama)})}"] * by_model
    with Rig(smollm, prefill=[], decode=[["--no-speculation"]] * 2) as rig:
        expected = ask(rig, PROMPT, **REQUEST)
        assert counter(rig, "decode", "drafted_tokens") == 0
        assert (
            len(json.loads(rig.post("/detokenize", {"tokens": expected.tokens[:-1]}).json()["prompt"])) == 10
        )

        for decode in rig.decodes:
            decode.restart(flags, wait=False)
        rig.wait_ready()
        for decode in rig.decodes:
            rig.brake(decode).slow(output=len(expected.tokens) // 3)
        stream = Stream(rig, PROMPT, **REQUEST)
        victim = wait_until(
            lambda: next((each for each in rig.decodes if rig.brake(each).holds()), None), "a step"
        )
        wait_until(lambda: rig.counter(victim, "accepted_draft_tokens"), "drafts before the failover")
        victim.kill()
        rig.release()
        assert stream.answer() == expected
        assert rig.status()["resumed"] == 1
        wait_until(lambda: counter(rig, "decode", "accepted_draft_tokens"), "drafts after it")
