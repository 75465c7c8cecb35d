import random

from prometheus_client import CollectorRegistry, Histogram, generate_latest

from baton_gateway.metrics.histogram import WeightedHistogram

BUCKETS = (0.25, 0.5, 1.0, 1.5, 700.0)


def test_a_weighted_histogram_shows_what_the_librarys_shows_for_repeated_observations():
    rng, ours, theirs = random.Random(0), CollectorRegistry(), CollectorRegistry()
    ours.register(weighted := WeightedHistogram("gap_seconds", "A gap", BUCKETS))
    plain = Histogram("gap_seconds", "A gap", registry=theirs, buckets=BUCKETS)
    for value in (*BUCKETS, 0.0, 701.0, *(rng.randrange(32) / 16 for _ in range(50))):  # their sums are exact
        weighted.observe(value, count := rng.randrange(1, 9))
        for _ in range(count):
            plain.observe(value)
    expected = [line for line in generate_latest(theirs).splitlines() if b"_created" not in line]
    assert generate_latest(ours).splitlines() == expected
