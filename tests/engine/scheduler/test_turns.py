"""Tenants share a worker equally, urgent requests go first, and nothing starves."""

from collections import Counter
from itertools import count

import pytest

from baton_engine.scheduler.turns import MAX_OVERTAKINGS
from tests.engine.ledger import engine_of
from tests.engine.scheduler.test_scheduler import Traffic, no_step_raises  # noqa: F401

BATCH = 8
FULL = {"batch": 4000, "pool": 90}  # the number of blocks with which each is the bottleneck


def crowded(blocks, late=False, requests=200, output=40):
    """A worker that is busy with one tenant's requests, most of which wait."""
    traffic = Traffic(engine_of(blocks, (BATCH, 64, BATCH), late=late))
    for number in range(requests):
        traffic.add([number, 1, 2], output, tenant="crowd")
    for _ in range(20):
        traffic.step()
    assert traffic.engine.stats().num_waiting > requests // 2
    return traffic


def tokens_by_tenant(traffic, steps):
    tokens = [token for _ in range(steps) for token in traffic.step().tokens]
    return Counter(token.sequence.prompt.scheduling.tenant for token in tokens)


@pytest.mark.parametrize("late", [False, True], ids=["one at a time", "overlapped"])
@pytest.mark.parametrize("full", FULL)
@pytest.mark.parametrize("turn", [{"tenant": "crowd", "priority": -1}, {"tenant": "other"}], ids=str)
def test_an_urgent_request_or_another_tenants_starts_at_once_behind_a_full_queue(turn, full, late):
    traffic = crowded(FULL[full], late)
    (sequence,) = traffic.add([7] * 9, 20, **turn)
    traffic.steps_until(lambda: sequence.output, 3)


@pytest.mark.parametrize("full", FULL)
def test_a_request_like_the_others_waits_for_its_turn(full):
    traffic = crowded(FULL[full])
    (sequence,) = traffic.add([7] * 9, 20, tenant="crowd")
    tokens_by_tenant(traffic, 100)
    assert not sequence.output


@pytest.mark.parametrize("requests", [1, 3, 50])
def test_a_tenant_gets_all_that_it_asks_for_up_to_half_of_each_step(requests):
    traffic = crowded(FULL["batch"], output=400)
    for number in range(requests):
        traffic.add([number, 3, 4], 400, tenant="other")
    traffic.step()
    share = min(requests, BATCH // 2)
    assert tokens_by_tenant(traffic, 50) == {"other": 50 * share, "crowd": 50 * (BATCH - share)}


def test_priority_takes_nothing_from_another_tenant():
    traffic = crowded(FULL["batch"], output=400)
    for number in range(50):
        traffic.add([number, 3, 4], 400, tenant="other", priority=-number)
    tokens_by_tenant(traffic, 5)
    assert tokens_by_tenant(traffic, 50) == {"other": 25 * BATCH, "crowd": 25 * BATCH}


def test_more_tenants_than_the_batch_holds_are_all_served():
    traffic = Traffic(engine_of(4000, (BATCH, 64, BATCH)))
    for number in range(5 * BATCH):
        traffic.add([number, 1, 2], 10, tenant=str(number))
    traffic.steps_until(lambda: not traffic.live, 5 * 10)


def test_an_urgent_prompt_is_computed_before_a_shorter_one():
    traffic = Traffic(engine_of(4000, (BATCH, 64, BATCH)))
    (oldest,), (short,) = traffic.add([1] * 900, 1), traffic.add([2] * 200, 1)
    (urgent,) = traffic.add([3] * 400, 1, priority=-1)
    traffic.steps_until(lambda: urgent.output, 12)
    assert not short.output and oldest.num_computed_tokens > 0


def test_a_large_urgent_request_is_next_once_the_pool_has_room():
    traffic = crowded(FULL["pool"])
    (sequence,) = traffic.add([7] * 200, 1, tenant="crowd", priority=-1)
    traffic.steps_until(lambda: sequence.output, 40)


@pytest.mark.parametrize("ever_lower", [False, True])
@pytest.mark.parametrize("full", FULL)
def test_an_endless_flow_of_urgent_requests_starves_no_other(full, ever_lower):
    traffic, numbers = Traffic(engine_of(FULL[full], (BATCH, 64, BATCH))), count()

    def keep_busy():
        while traffic.engine.stats().num_waiting < 5:
            number = next(numbers)
            traffic.add([number, 1, 2], 10, priority=-number if ever_lower else 0)
        assert traffic.engine.stats().num_running <= 2 * BATCH

    traffic.steps_until(lambda: keep_busy() or next(numbers) > 60, 60)
    (patient,) = traffic.add([7] * 9, 10, priority=100)
    traffic.steps_until(lambda: keep_busy() or patient not in traffic.live, 20 * MAX_OVERTAKINGS)
