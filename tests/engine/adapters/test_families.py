"""Every family runs PEFT's adapters, with no line of its own for them."""

import pytest

from benchmarks.testbed.prompts import random_prompt
from tests.engine import lora
from tests.engine.families import CASES
from tests.engine.speculation.test_draft_model import written

PROMPT = random_prompt(45)
USUAL = ("phi-4-mini", "qwen3.5 in qwen3_5", "deepseek-v3")  # sliced, wrapped and reordered matrices
EVERY_CASE = [pytest.param(case, marks=[] if case in USUAL else [pytest.mark.bits]) for case in CASES]


@pytest.mark.parametrize("case", EVERY_CASE)
def test_it_is_within_a_thousandth_of_peft(case, tmp_path):
    base = written(tmp_path / "base", case)
    folder, engine = (
        lora.write(tmp_path / "adapter", base),
        lora.load(base, dtype="float32", backend="reference"),
    )
    adapted, plain = lora.generate(engine, [(PROMPT, lora.read(folder, engine)), (PROMPT, None)])
    peft = lora.oracle(folder, base)
    assert peft.error(PROMPT, adapted) < 0.001
    assert peft.error(PROMPT, plain) > 0.1
