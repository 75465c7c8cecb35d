"""What requests hold in the gateway is bounded."""

from benchmarks.heavy import scoring_crowd
from benchmarks.testbed.fleet import Fleet
from benchmarks.testbed.prompts import random_prompt


def test_a_crowd_of_scoring_requests_is_answered_or_told_to_wait_under_a_cap(tiny_llama):
    def request(seed):
        # Its 8 million log-probabilities are counted, though a stop token ends each choice at once.
        return {
            "prompt": random_prompt(100, seed), "n": 128, "prompt_logprobs": 20, "logprobs": 20,
            "max_tokens": 3000, "stop_token_ids": [9], "logit_bias": {9: 100},
        }  # fmt: skip

    with Fleet(tiny_llama, prefill=[]) as fleet:
        outcomes, _ = scoring_crowd(fleet, request)
    assert {status for status, _ in outcomes} == {200, 429}
    assert all(size > 15e6 for status, size in outcomes if status == 200)
