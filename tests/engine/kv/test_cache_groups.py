"""What windows and recurrent state cost: in a second turn, after a changed line, and in a short pool."""

import random

import pytest

from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving
from tests.engine.speculation.test_draft_model import written

BLOCK = 16


@pytest.fixture(scope="module", params=["qwen3.5 with experts", "lfm2", "nemotron-h", "gpt-oss"])
def folder(request, tmp_path_factory):
    return written(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture
def turn(folder):
    """Returns a prompt's answer, which must be a cold worker's, and how many of its tokens were cached."""
    warm, cold = driving.load(folder), driving.load(folder, enable_prefix_caching=False)

    def take(prompt):
        before = warm.counters["cached_tokens"]
        (picks,) = driving.generate(warm, [prompt], max_tokens=50)
        assert [picks] == driving.generate(cold, [prompt], max_tokens=50)
        return [pick.token for pick in picks], warm.counters["cached_tokens"] - before

    return take


def test_each_turn_recomputes_at_most_a_block_of_the_one_before(turn):
    history = []
    for length in (300, 21, 5):
        prompt = history + random_prompt(length)
        answer, cached = turn(prompt)
        assert len(history) - cached <= BLOCK
        history = prompt + answer


def test_a_client_that_strips_reasoning_pays_from_the_end_of_the_earlier_prompt(turn):
    prompt = random_prompt(300)
    answer, _ = turn(prompt)
    assert turn(prompt + answer[40:] + random_prompt(20))[1] == 288


def test_a_changed_line_pays_from_the_last_saved_point_and_then_from_the_fork(turn):
    prompt = random_prompt(1300)
    turn(prompt)
    assert turn(prompt[:1200] + random_prompt(60))[1] >= 64 * BLOCK
    assert turn(prompt[:1200] + random_prompt(61))[1] == 1200


@pytest.mark.parametrize("seed", range(3))
def test_in_a_short_pool_every_sequence_ends_with_its_bits_and_no_block_leaks(folder, seed):
    draw, roomy = random.Random(seed), driving.load(folder, enable_prefix_caching=False)
    shared = random_prompt(100, seed)
    prompts = [shared[: draw.randrange(100)] + random_prompt(draw.randint(1, 60), n) for n in range(12)]
    rows, cache = draw.choice([7, 32, 64]), roomy.spec.cache
    memory = int(cache.max_blocks(320, rows) * draw.uniform(1.1, 2.5)) * cache.block_bytes
    short = driving.load(folder, kv_cache_memory=memory, max_model_len=320, max_num_batched_tokens=rows)
    assert driving.generate(short, prompts, max_tokens=150) == driving.generate(
        roomy, prompts, max_tokens=150
    )
