"""Whose sequences an encoder runs next."""

from baton_engine.pooling.engine import EncoderLimits
from baton_prefill.encoder_queue import EncoderQueue
from baton_wire.encoding import Encode, PackedSequence
from baton_wire.scheduling import SchedulingClass


def add(queue, name, lengths, tenant="", priority=0):
    sequences = [PackedSequence(bytes(4 * length)) for length in lengths]
    queue.add(b"gateway", Encode(name, sequences, sum(lengths), SchedulingClass(tenant, priority)))


def step(queue):
    """Return how many sequences each job has in the next step."""
    batch = queue.next_batch()
    for job, sequences in batch:
        job.rows += [b""] * len(sequences)
        if len(job.rows) == len(job.order.sequences):
            del queue.jobs[job.order.attempt]
    return {job.order.attempt: len(sequences) for job, sequences in batch}


def test_a_query_has_the_next_step_to_itself_however_many_requests_wait():
    queue = EncoderQueue(EncoderLimits(1024, 256))
    for number in range(50):
        add(queue, f"bulk {number}", [100] * 80, tenant=str(number % 3))
    for _ in range(40):
        assert sum(step(queue).values()) == 10
        add(queue, "query", [12])
        assert step(queue) == {"query": 1}


def test_a_step_keeps_to_its_limits_but_takes_one_sequence_of_any_length():
    queue = EncoderQueue(EncoderLimits(1024, 3))
    add(queue, "first", [2000, 1000, 24, 1, 1, 1, 1])
    add(queue, "second", [600])
    steps = [step(queue) for _ in range(5)]
    assert steps == [{"first": 1}, {"second": 1}, {"first": 2}, {"first": 3}, {"first": 1}]


def test_a_flood_of_queries_cannot_starve_a_long_request():
    queue = EncoderQueue(EncoderLimits(1024, 256))
    add(queue, "bulk", [1024] * 8)
    steps = []
    for number in range(10):
        add(queue, f"query {number}", [512])
        add(queue, f"other query {number}", [512])
        steps.append(step(queue))
    assert "bulk" in steps[4]


def test_tenants_take_turns_and_priority_orders_the_requests_of_one():
    queue = EncoderQueue(EncoderLimits(1024, 256))
    for name, tenant, priority in (("a1", "a", 0), ("a2", "a", 0), ("urgent", "a", -1), ("b", "b", 5)):
        add(queue, name, [1024] * 2, tenant, priority)
    order = [name for _ in range(8) for name in step(queue)]
    assert order == ["urgent", "b", "urgent", "b", "a1", "a2", "a1", "a2"]
