"""`baton serve --backend triton`, under the interpreter."""

import pytest

from baton_kernels.step import Pick
from tests import checkpoints
from tests.answers import ask
from tests.engine import driving
from tests.fleet import Fleet
from tests.prompts import random_prompt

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
        driving.Oracle(model).error(prompt, [Pick(*pair, ()) for pair in zip(*answer, strict=True)]) < 0.001
    )
