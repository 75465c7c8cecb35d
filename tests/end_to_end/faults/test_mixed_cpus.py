"""Workers on different instruction sets take each other's KV and streams."""

import pytest

from baton_kernels.cpu import _native
from benchmarks.testbed.answers import ask
from benchmarks.testbed.clients import Stream
from benchmarks.testbed.fleet import wait_until
from benchmarks.testbed.prompts import random_prompt
from benchmarks.testbed.rig import Rig

BEST = _native.instruction_sets()[0]
PROMPT, SAMPLED = random_prompt(300), {"max_tokens": 30, "temperature": 1, "seed": 7}


@pytest.mark.skipif(BEST == "portable", reason="hardware: this machine has one instruction set")
def test_kv_is_accepted_across_them_and_a_stream_fails_over_with_the_same_bits(tiny_llama):
    best, portable = (["--cpu-isa", isa, "--kv-cache-dtype", "fp8"] for isa in (BEST, "portable"))
    with Rig(tiny_llama, prefill=[best], decode=[best, portable]) as rig:
        assert [rig.entry(worker)["device"] for worker in rig.workers] == [BEST, BEST, "portable"]
        expected = ask(rig, PROMPT, **SAMPLED)
        rig.wait_idle()
        for worker in rig.decodes:
            rig.brake(worker).slow(after=5)
        streams = [Stream(rig, PROMPT, **SAMPLED) for _ in rig.decodes]
        wait_until(lambda: all(rig.brake(worker).holds() for worker in rig.decodes), "a stream on each")
        wait_until(lambda: all(stream.so_far.tokens for stream in streams), "their first tokens")
        rig.decodes[0].kill()
        rig.release()
        assert [stream.answer() for stream in streams] == [expected] * 2
        status = rig.wait_idle()
    assert (status["resumed"], status["transfers"]) == (1, {"accepted": 4, "recomputed": {}, "rejected": {}})
