"""How the workers share the work when a sequence passes the LongRoPE boundary."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.testbed import checkpoints
from benchmarks.testbed.answers import ask, at_once, counter, wait_for_counter
from benchmarks.testbed.checkpoints import BOUNDARY
from benchmarks.testbed.fleet import Fleet
from benchmarks.testbed.prompts import random_prompt

TOKEN_BYTES = 2 * 2 * 2 * 16 * 2  # layers, heads, key and value, head size, bfloat16


@pytest.mark.parametrize("caching", ["--enable-prefix-caching", "--no-enable-prefix-caching"])
def test_sixteen_crossing_requests_finish_unchanged_in_a_pool_too_small_for_two(tiny_longrope, caching):
    flags = ["--kv-cache-memory", 23 * 16 * TOKEN_BYTES, caching]
    requests = [
        {"prompt": random_prompt(70 + n), "max_tokens": 125 - n, "temperature": n % 2, "seed": n}
        for n in range(16)
    ]
    with Fleet(tiny_longrope, prefill=[flags], decode=[flags]) as fleet:
        alone = [ask(fleet, **request) for request in requests]
        assert at_once(lambda request: ask(fleet, **request), requests) == alone
        wait_for_counter(fleet, "decode", "preemptions", 1)
        assert [each["blocks_total"] for each in fleet.wait_idle()["workers"]] == [23, 23]


def test_other_streams_keep_moving_while_one_waits_for_its_long_kv(tiny_longrope):
    with Fleet(tiny_longrope) as fleet, ThreadPoolExecutor() as pool:
        expected = ask(fleet, random_prompt(60), max_tokens=BOUNDARY)
        fleet.prefills[0].freeze()
        crossing = pool.submit(ask, fleet, random_prompt(60), max_tokens=BOUNDARY)
        fleet.wait_for(lambda status: status["workers"][1]["counters"].get("crossings") == 2)
        assert len(ask(fleet, random_prompt(5), max_tokens=20).tokens) == 20
        assert not crossing.done()
        fleet.prefills[0].thaw()
        assert crossing.result() == expected


def test_an_idle_prefill_worker_warms_the_long_kv_beforehand(smollm, tmp_path):
    model = checkpoints.write(tmp_path, "phi3", tokenizer=smollm, **checkpoints.longrope(8, 2000))
    with Fleet(model) as fleet:
        ask(fleet, random_prompt(10), max_tokens=2010)
        assert wait_for_counter(fleet, "prefill", "sent_tokens", 2000) == 2000
        assert counter(fleet, "prefill", "cached_tokens") == 1488  # all but the last 512
        assert counter(fleet, "prefill", "computed_tokens") == 2000
