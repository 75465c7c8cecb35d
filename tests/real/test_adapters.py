"""A LoRA adapter on real weights."""

from benchmarks.testbed.prompts import random_prompt
from tests.engine import lora


def test_smollm_with_an_adapter_is_within_a_thousandth_of_peft(smollm, tmp_path):
    folder, prompt = lora.write(tmp_path, smollm, r=16, lora_alpha=4), random_prompt(60)
    engine = lora.load(smollm, max_lora_rank=16, dtype="float32")
    adapted, plain = lora.generate(engine, [(prompt, lora.read(folder, engine)), (prompt, None)])
    peft = lora.oracle(folder, smollm)
    assert peft.error(prompt, adapted) < 0.001
    assert peft.error(prompt, plain) > 0.1
