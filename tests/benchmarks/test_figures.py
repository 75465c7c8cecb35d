"""The harness's arithmetic, and its refusal to time a server that did other work than was asked."""

import json
import math

import pytest
from safetensors import safe_open

from benchmarks import client
from benchmarks.client import BenchmarkError, StreamTiming
from benchmarks.limit import Limit, ModelCost
from benchmarks.loadtest import summarize
from benchmarks.measures import MEASURES, plan
from benchmarks.report import report
from benchmarks.results import BenchmarkResults, Run
from benchmarks.servers import read_peers
from benchmarks.workloads import WORKLOADS, Workload
from tests.baton.json_server import json_server
from tests.paths import ROOT


def test_figures_see_a_single_stall():
    figures = client.figures([StreamTiming(0, [1, 1.5, 2], 3, 7), StreamTiming(1, [4, 4.5, 10], 3, 9)])
    assert figures == pytest.approx({
        "tokens_per_second": 0.6,
        "first_token_ms": 2000,
        "prompt_tokens": 8,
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
    starts = {(body.get("cache_salt"), str(body.get("messages") or body["prompt"][:4])) for body in bodies}
    assert len(starts) == len(bodies)


def test_a_chats_opening_chunk_is_not_its_first_token():
    opening, token = {"delta": {"role": "assistant", "content": ""}}, {"delta": {"content": "A"}}
    events = [
        {"choices": [opening]},
        {"choices": [token]},
        {"usage": {"prompt_tokens": 340, "completion_tokens": 1}},
    ]
    sent = "".join(f"data: {json.dumps(each)}\n\n" for each in events).encode()
    with json_server(lambda *_: (200, sent)) as url:
        (stream,) = client.drive(url, WORKLOADS["banner"].bodies("m", 49152, "0")[:1], 1)
    assert (len(stream.arrivals), stream.prompt_tokens) == (1, 340)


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
    results.limits.append(Limit(1e10, 1e11, "bfloat16", 2e11))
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


@pytest.mark.parametrize(
    ("weights", "streams", "seconds"),
    [
        # A prompt has 2e11 operations in matmuls and 2.02e9 in attention. A step has 2e9 and 4.2e7 a stream.
        ("bfloat16", 1, 2.0202 + 9 * (2e9 + 4.2e7) / 1e10),
        ("4-bit", 1, 1.0101 + 9 * (6e8 + 2.1e7) / 1e10),
        ("4-bit", 16, 16 * (1.0101 + 9 * (2e9 + 4.2e7) / 2e11)),  # compute-bound
    ],
)
def test_the_roofline_multiplies_quantized_weights_at_the_int8_peak(weights, streams, seconds):
    cost = ModelCost(10**9, 0, 0, 10**5, 10**5, 1, int4_bytes=6 * 10**8)
    workload = Workload("w", streams, prompt=100, output=10, requests=streams)
    rate = cost.best_rate(workload, Limit(1e10, 1e11, "bfloat16", 2e11), weights)
    assert rate == pytest.approx(10 * streams / seconds)


def test_a_drafting_server_is_compared_with_peers_with_and_without_drafts_and_has_no_roofline():
    peers = read_peers(ROOT / "benchmarks/peers.example.toml")
    assert not any(recipe.drafts for recipe, _ in plan(["4-bit", "single"], peers))
    categories = {peer.name: peer.category for peer in peers}
    results = BenchmarkResults(
        "m", "a machine", ModelCost(10**9, 0, 0, 1, 1, 1, 10**8), categories, WORKLOADS
    )
    results.limits.append(Limit(1e10, 1e20, "bfloat16", 1e20))
    rates = {"Baton, int4, draft model": 60, "OpenVINO, int4": 20, "OpenVINO, int4, draft model": 40}
    for recipe, workload in plan(["draft-int4"], peers):
        if workload == "chat" and recipe.name in rates:
            figures = {"tokens_per_second": rates[recipe.name], "first_token_ms": 1, "longest_gap_ms": 1}
            results.runs.append(Run(recipe.name, workload, 0, figures))
    text = report(results, ["draft-int4"])
    assert "tokens/s, against the best peer without drafts | 3.00x OpenVINO, int4 |" in text
    assert "tokens/s, against the best peer with drafts | 1.50x OpenVINO, int4, draft model |" in text
    assert "| OpenVINO, int4 | 20.0 | 1.0 |  | 1.0 | 20% |" in text
    assert "| OpenVINO, int4, draft model | 40.0 | 1.0 |  | 1.0 |  |" in text


def test_a_cap_on_requests_keeps_every_stream_busy():
    assert [WORKLOADS[name].capped(3).requests for name in ("single", "batch", "agent")] == [3, 16, 2]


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
