"""Gemma's pattern of five sliding layers to each full one, at 32k tokens."""

from benchmarks.testbed import checkpoints
from benchmarks.testbed.answers import ask, counter
from benchmarks.testbed.fleet import Fleet
from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving
from tests.engine.families import FULL, SLIDING

TOKENS, LAYERS, HEAD = 32_768, 6, 16
ALL_FULL = TOKENS * LAYERS * 2 * HEAD * 2  # bytes of keys and values in bfloat16


def test_a_worker_holds_and_ships_under_a_third_of_what_full_attention_would(tmp_path, monkeypatch):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": HEAD}
    layers = {"num_hidden_layers": LAYERS, "layer_types": [SLIDING] * 5 + [FULL], "sliding_window": 1024}
    checkpoints.write(tmp_path, "gemma3_text", **heads, **layers, max_position_embeddings=2 * TOKENS)
    engine, prompt, held = driving.load(tmp_path), random_prompt(TOKENS), []
    run = engine.runner.run
    monkeypatch.setattr(
        engine.runner, "run", lambda *step: held.append(engine.stats().num_blocks_in_use) or run(*step)
    )
    (picks,) = driving.generate(engine, [prompt], max_tokens=4)

    with Fleet(checkpoints.write_tokenizer(tmp_path)) as fleet:
        assert ask(fleet, prompt, max_tokens=4).logprobs == [pick.logprob for pick in picks]
        assert fleet.status()["transfers"]["accepted"] == 1
        shares = max(held) * engine.spec.cache.block_bytes, counter(fleet, "prefill", "sent_bytes")
    print(f"held and shipped: {shares[0] / ALL_FULL:.3f} and {shares[1] / ALL_FULL:.3f}")
    assert all(ALL_FULL / 7 < share < ALL_FULL / 3 for share in shares)
