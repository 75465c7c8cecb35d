"""The harness's arithmetic, and its refusal to time a server that did other work than was asked."""

import json
import math

import pytest
from safetensors import safe_open

from benchmarks import client
from benchmarks.client import BenchmarkError, StreamTiming
from benchmarks.limit import Limit, ModelCost
from benchmarks.loadtest import summarize
from benchmarks.measures import MEASURES
from benchmarks.report import report
from benchmarks.results import BenchmarkResults, Run
from benchmarks.workloads import WORKLOADS
from tests.baton.json_server import json_server


def test_figures_see_a_single_stall():
    figures = client.figures([StreamTiming(0, [1, 1.5, 2], 3), StreamTiming(1, [4, 4.5, 10], 3)])
    assert figures == pytest.approx({
        "tokens_per_second": 0.6,
        "first_token_ms": 2000,
        "gap_ms": 500,
        "longest_gap_ms": 5500,
        "stream_tokens_per_second": 4 / 7,
    })  # fmt: skip


def test_prompts_are_the_same_within_a_round_and_fresh_in_the_next():
    def starts(name, seed):
        return {tuple(body["prompt"][:4]) for body in WORKLOADS[name].bodies("m", 49152, seed)}

    assert starts("batch", "0") == starts("batch", "0")
    assert len(starts("batch", "0") | starts("batch", "1") | starts("batch-sampled", "0")) == 96


def test_no_request_can_find_another_in_the_cache():
    bodies = [
        body
        for workload in WORKLOADS.values()
        for seed in ("0", "1")
        for body in workload.bodies("m", 49152, seed, chat=lambda text: list(text.encode()))
    ]
    assert len({(body.get("cache_salt"), *body["prompt"][:4]) for body in bodies}) == len(bodies)


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ({"usage": {"prompt_tokens": 256, "completion_tokens": 5}}, "the server counted"),
        (
            {
                "usage": {
                    "prompt_tokens": 256,
                    "completion_tokens": 128,
                    "prompt_tokens_details": {"cached_tokens": 16},
                }
            },
            "cache",
        ),
        ({"error": "out of memory"}, "out of memory"),
    ],
)
def test_a_short_cached_or_failed_answer_gives_no_figure(event, message):
    stream = f'data: {{"choices": [{{}}]}}\n\ndata: {json.dumps(event)}\n\n'.encode()
    with json_server(lambda *_: (200, stream)) as url, pytest.raises(BenchmarkError, match=message):
        client.drive(url, WORKLOADS["single"].bodies("m", 49152, "0"), 1)


def test_the_cost_of_a_model_counts_every_matrix_in_its_checkpoint(smollm):
    with safe_open(smollm / "model.safetensors", "numpy") as file:
        shapes = [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118 (not a dict)
    assert ModelCost.read(smollm).weight_bytes == 2 * sum(
        math.prod(shape) for shape in shapes if len(shape) == 2
    )


def test_each_ratio_is_of_medians_and_against_the_peer_that_is_best_at_that_figure():
    results = BenchmarkResults(
        "m",
        "a machine",
        ModelCost(10**8, 0, 0, 1, 1, 1),
        {"a": "bfloat16", "b": "bfloat16", "c": "int8"},
        {"batch": WORKLOADS["batch"]},
    )
    results.limits.append(Limit(1e10, 1e11, "bfloat16"))
    for server, rates, first in (
        ("Baton", (10, 300, 310), 50),
        ("a", (100, 100, 900), 100),
        ("b", (200,) * 3, 400),
        ("c", (900,) * 3, 1),
    ):
        for number, rate in enumerate(rates):
            figures = {"tokens_per_second": rate, "first_token_ms": first, "longest_gap_ms": 1}
            results.runs.append(Run(server, "batch", number, figures))
    text = report(results, ["batch"])
    assert "| Baton | 300 (10 to 310) |" in text
    assert "output tokens/s, against the best peer | 1.50x b |" in text
    assert "TTFT, against the best peer | 0.50x a |" in text


def test_sizing_weighs_a_request_by_its_time_in_each_worker():
    figures = {
        "single": {"first_token_ms": 256},
        "batch": {"gap_ms": 40},
        "prefill-3900": {"first_token_ms": 7800},
        "long": {"gap_ms": 20},
    }
    results = BenchmarkResults("m", "a machine", ModelCost(1, 0, 0, 1, 5000, 1), [], dict(WORKLOADS))
    results.runs.extend(Run("Baton", name, 0, values) for name, values in figures.items())
    assert [line for _, line in MEASURES["sizing"].lines(results)] == [
        "prefill 1,000 tokens/s, decode 400 tokens/s, 0.8 prefill workers a decode worker, 20 MB/s from each",
        "prefill 500 tokens/s, decode 200 tokens/s, 3.1 prefill workers a decode worker, 10 MB/s from each",
    ]


@pytest.mark.parametrize("totals", [{"successful": 8, "errored": 1}, {"successful": 7, "errored": 0}])
def test_the_load_test_fails_on_an_errored_or_missing_request(totals):
    with pytest.raises(BenchmarkError, match="Not all 8"):
        summarize({"benchmarks": [{"metrics": {"request_totals": totals}}]}, 8)
