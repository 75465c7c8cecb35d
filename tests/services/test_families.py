"""Every architecture gives the same bits from KV that was sent to it as from its own."""

import pytest

from tests import checkpoints
from tests.answers import ask, at_once
from tests.fleet import Fleet
from tests.prompts import random_prompt

EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 32, "intermediate_size": 48}
FAMILIES = {  # Llama and Phi-3 are the models of the other tests here
    "mistral": {"sliding_window": 37, "head_dim": 24},
    "qwen2": {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1},
    "qwen3": {"head_dim": 32},
    "minimax_m2": EXPERTS,
}
PROMPTS = [random_prompt(length) for length in (70, 95, 290)]


@pytest.mark.parametrize("family", FAMILIES)
def test_transferred_kv_answers_as_local_kv_does(family, smollm, tmp_path):
    checkpoints.write(tmp_path, family, tokenizer=smollm, **FAMILIES[family])
    with Fleet(tmp_path) as fleet:
        sent = at_once(lambda prompt: ask(fleet, prompt, temperature=1, seed=3), PROMPTS)
        fleet.prefills[0].kill()
        fleet.wait_for(lambda status: fleet.entry(fleet.prefills[0], status)["state"] != "ready")
        assert [ask(fleet, prompt, temperature=1, seed=3) for prompt in PROMPTS] == sent
        assert fleet.status()["transfers"] == {"accepted": len(PROMPTS), "recomputed": {}, "rejected": {}}
