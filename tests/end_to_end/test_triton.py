"""`baton serve --backend triton`, under the interpreter."""

import pytest

from baton_kernels.step import SampledToken
from benchmarks.testbed import checkpoints
from benchmarks.testbed.answers import ask, wait_for_counter
from benchmarks.testbed.fleet import Fleet
from benchmarks.testbed.prompts import random_prompt
from tests.end_to_end.test_ranks import written
from tests.engine import driving

pytest.importorskip("triton")


def test_a_longrope_model_is_served_across_its_boundary_through_real_transfers(smollm, tmp_path):
    rope = checkpoints.longrope(8, checkpoints.BOUNDARY)
    model = checkpoints.write(tmp_path, "phi3", tokenizer=smollm, vocab_size=1000, **rope)
    flags, prompt = ["--backend", "triton", "--dtype", "float32"], random_prompt(checkpoints.BOUNDARY - 2)
    with Fleet(model, prefill=[flags], decode=[flags]) as fleet:
        answer, status = ask(fleet, prompt, max_tokens=6), fleet.status()
    assert {worker["backend"] for worker in status["workers"]} == {"triton"}
    assert status["transfers"] == {"accepted": 2, "recomputed": {}, "rejected": {}}
    assert (
        driving.Oracle(model).error(prompt, [SampledToken(*pair, ()) for pair in zip(*answer, strict=True)])
        < 0.001
    )


@pytest.mark.sweep
def test_the_steps_of_two_ranks_overlap_and_give_the_bits_of_one(tmp_path):
    """Only rank 0 samples, so the other computes the right KV only if it gets each token on the device."""
    model, flags = written(tmp_path, "qwen2"), ["--backend=triton", "--dtype=float32", "--no-speculation"]
    asked = {"temperature": 1, "seed": 3, "max_tokens": 4}
    (picks,) = driving.generate(driving.load(model, backend="triton", dtype="float32"), [[5, 6]], **asked)
    with Fleet(model, prefill=[], decode=[[*flags, "--tensor-parallel-size=2"]]) as fleet:
        assert ask(fleet, [5, 6], **asked).logprobs == [pick.logprob for pick in picks]
        wait_for_counter(fleet, "decode", "overlapped_steps", 3)
