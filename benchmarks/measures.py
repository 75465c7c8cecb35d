"""What can be measured: the runs that each measure needs, and the lines that it adds to the report."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from types import MappingProxyType

from benchmarks.limit import WEIGHT_FORMATS
from benchmarks.results import BenchmarkResults
from benchmarks.servers import Recipe
from benchmarks.workloads import ADAPTERS

# Small models loop under `ignore_eos`, which would flatter speculation. Only its own measures turn it on.
_PLAIN = "--no-speculation"
BATON = Recipe.baton("Baton", _PLAIN)
_SEEING = replace(BATON, name="Baton, images", images=True)
_UNSPLIT = Recipe.baton("Baton, no prefill worker", _PLAIN, "--prefill-workers", "0")
_EIGHT_BIT = tuple(
    Recipe.baton(f"Baton, {kind} KV", _PLAIN, "--kv-cache-dtype", kind) for kind in ("int8", "fp8")
)
_SPECULATING = Recipe.baton("Baton, speculating", drafts=True)
_INT8 = Recipe.baton("Baton, int8 weights", _PLAIN, "--quantization", "int8", weights="int8")
_INT4 = Recipe.baton("Baton, int4", _PLAIN, "--quantization", "int4", weights="4-bit")
_GGUF = Recipe.baton("Baton, Q4_K_M", _PLAIN, model="{name}-Q4_K_M.gguf", weights="4-bit")
_DRAFT = ("--speculative-model", "{draft}")
_DRAFTED = Recipe.baton("Baton, draft model", *_DRAFT, drafts=True)
_DRAFTED_INT4 = Recipe.baton(
    "Baton, int4, draft model", "--quantization", "int4", *_DRAFT, weights="4-bit", drafts=True
)
_RANKS = Recipe.baton("Baton, two ranks", _PLAIN, "--prefill-workers", "0", "--tensor-parallel-size", "2")
_DISK = Recipe.baton("Baton, KV on disk", _PLAIN, "--kv-disk-cache", "{scratch}")
_LORA_MODULES = ("--lora-modules", *(f"{name}={{adapters}}/{name}" for name in ADAPTERS))
WITH_ADAPTERS = Recipe.baton("Baton, adapters", _PLAIN, f"--max-loras={len(ADAPTERS)}", *_LORA_MODULES)
_GENERATE = Recipe("transformers", (sys.executable, "-m", "benchmarks.generate_server", "{folder}", "{port}"))

COLD_WORKLOAD = "wave"  # runs on a fresh server, with no other server that could share its memory pages

# Pairs of a workload that gives the decode rate, and one with equal prompts that gives the prefill rate.
_SIZED = (("batch", "single"), ("long", "prefill-3900"))
_CROSSING = ((BATON, "long-run-up"), (BATON, "long-alone"), (_UNSPLIT, "long-alone"), (BATON, "long"))
_USUAL = ("single", "batch")
_IMAGES = ("screenshot", "banner")
_FOUR_BIT_RUNS = tuple(product((_INT4, _GGUF), (*_USUAL, "agent")))
DRAFT_COUNTERS = ("drafted_tokens", "accepted_draft_tokens")

Lines = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class Measure:
    runs: Sequence[tuple[Recipe, str]]
    lines: Callable[[BenchmarkResults], Lines]
    with_peers: bool = False  # each run is repeated by the peers of its recipe's category
    on_request: bool = False  # left out by default, since it needs a particular model or file


def _against_peers(
    workload: str, results: BenchmarkResults, ours: Recipe = BATON, theirs: Recipe | None = None
) -> Lines:
    """Compare `ours` with the best peer of its own category, or of the category of `theirs`."""
    category, servers = (theirs or ours).category, results.servers(workload)
    peers = [name for name in servers if results.peers.get(name) == category]
    if not peers or ours.name not in servers:
        return
    rival = f"the best peer {'without' if theirs else 'with'} drafts" if ours.drafts else "the best peer"
    for figure, label, best in (
        ("tokens_per_second", "output tokens/s", max),
        ("first_token_ms", "TTFT", min),
        ("longest_gap_ms", "max ITL", min),
    ):
        if not results.values(ours.name, workload, figure):  # an answer of one token has no ITL
            continue
        value, peer = best((results.median(name, workload, figure), name) for name in peers)
        ratio = results.median(ours.name, workload, figure) / value
        yield f"{ours.name} on `{workload}`, {label}, against {rival}", f"{ratio:.2f}x {peer}"


def _int8(results: BenchmarkResults) -> Lines:
    for workload in _USUAL:
        yield from _against_peers(workload, results, _INT8)


def _images(results: BenchmarkResults) -> Lines:
    for workload in filter(results.servers, _IMAGES):
        yield from _against_peers(workload, results, _SEEING)
        counts = (
            f"{each}: {results.median(each, workload, 'prompt_tokens'):.0f}"
            for each in results.servers(workload)
        )
        yield f"Tokens in a prompt of `{workload}`", "; ".join(counts)


def _four_bits(results: BenchmarkResults) -> Lines:
    for recipe, workload in _FOUR_BIT_RUNS:
        yield from _against_peers(workload, results, recipe)
    if results.cost.is_dense:
        read = results.cost.step_bytes(results.workloads["single"], _INT4.weights)
        yield "Decode of one stream in int4", _bandwidth(results, _INT4, read)


def _gain(
    ours: Recipe, plain: Recipe, *workloads: str, with_peers: bool = False, on_request: bool = False
) -> Measure:
    def lines(results: BenchmarkResults) -> Lines:
        for name in workloads:
            if with_peers:
                yield from _against_peers(name, results, ours, plain)
                yield from _against_peers(name, results, ours)
            if not {ours.name, plain.name} <= set(results.servers(name)):
                continue
            on, off = (results.median(each.name, name, "tokens_per_second") for each in (ours, plain))
            drafted, accepted = (sum(results.values(ours.name, name, each)) for each in DRAFT_COUNTERS)
            drafts = (
                f"; {accepted / drafted:.0%} of {drafted:,.0f} drafted tokens accepted" if drafted else ""
            )
            yield f"{ours.name} on `{name}`, tokens/s", f"{on / off:.2f}x {plain.name}{drafts}"

    return Measure(list(product((plain, ours), workloads)), lines, with_peers, on_request)


def _generate(results: BenchmarkResults) -> Lines:
    ours, theirs = (
        results.median(each.name, "single", "stream_tokens_per_second") for each in (BATON, _GENERATE)
    )
    yield (
        "Decode of one stream, against `generate`",
        f"{ours / theirs:.2f}x ({ours:.0f} and {theirs:.0f} tokens/s)",
    )


def _bandwidth(results: BenchmarkResults, recipe: Recipe, step_bytes: float) -> str:
    rate = step_bytes * results.median(recipe.name, "single", "stream_tokens_per_second")
    return (
        f"{rate / 1e9:.1f} GB/s: {rate / results.limit.bytes_per_second:.0%} of the best bandwidth, "
        f"{rate / results.limit.typical_bytes_per_second:.0%} of the typical"
    )


def _decode(results: BenchmarkResults) -> Lines:
    yield (
        "Decode of one stream",
        _bandwidth(results, BATON, results.cost.step_bytes(results.workloads["single"])),
    )


def _prefill(results: BenchmarkResults) -> Lines:
    for name in ("prefill-512", "prefill-3900"):
        tokens = results.workloads[name].prompt
        rate = results.cost.prefill_flops(tokens) / (
            results.median(BATON.name, name, "first_token_ms") / 1000
        )
        share = rate / results.limit.flops_per_second
        yield (
            f"Prefill of {tokens:,} tokens, by TTFT",
            f"{share:.0%} of peak ({rate / 1e9:.0f} GFLOP/s)",
        )


def _cost(recipe: Recipe, plain: str, *workloads: str, on_request: bool = False) -> Measure:
    """Measure what a kind of request costs, against the `plain` workload on the same server."""

    def lines(results: BenchmarkResults) -> Lines:
        for name in workloads:
            rate, usual = (results.median(recipe.name, each, "tokens_per_second") for each in (name, plain))
            yield f"`{name}` against `{plain}`, tokens/s", f"{rate / usual - 1:+.1%}"

    return Measure([(recipe, name) for name in (plain, *workloads)], lines, on_request=on_request)


def _shipping(results: BenchmarkResults) -> Lines:
    split, local = (results.median(each.name, "prefill-3900", "first_token_ms") for each in (BATON, _UNSPLIT))
    yield "Shipping KV against prefilling in decode, TTFT", f"{split / local - 1:+.1%}"


def _eight_bit(results: BenchmarkResults) -> Lines:
    plain = results.median(BATON.name, "long", "tokens_per_second")
    for recipe in _EIGHT_BIT:
        ratio = results.median(recipe.name, "long", "tokens_per_second") / plain
        yield f"{recipe.name} against bfloat16 KV on `long`, tokens/s", f"{ratio:.2f}x"


def _crossing(results: BenchmarkResults) -> Lines:
    """Report the pause at the LongRoPE boundary, which must be at 4,096 tokens."""
    for recipe, name in _CROSSING:
        pause = results.median(recipe.name, name, "longest_gap_ms")
        yield f"{recipe.name} on `{name}`, the pause at 4,096 tokens", f"{pause:,.0f} ms"


def _crowd(results: BenchmarkResults) -> Lines:
    for figure, label in (("tokens_per_second", "tokens/s"), ("gateway_us_per_token", "gateway µs a token")):
        many, few = (results.median(BATON.name, name, figure) for name in ("crowd", "batch"))
        yield f"160 streams against 16, {label}", f"{many:,.0f} against {few:,.0f}"


def _footprint(results: BenchmarkResults) -> Lines:
    values = results.values(BATON.name, COLD_WORKLOAD, "start_seconds")
    start = results.median(BATON.name, COLD_WORKLOAD, "start_seconds")
    yield "Start to first answer, files cached", f"{start:.1f} s ({min(values):.1f} to {max(values):.1f})"
    wave = results.workloads[COLD_WORKLOAD]
    total = results.median(BATON.name, COLD_WORKLOAD, "memory_bytes") / 1e6
    weights = results.cost.weight_bytes / 1e6
    # Decode's KV only. Prefill's copy counts under "besides".
    kv = results.cost.kv_bytes(wave.requests * (wave.prompt + wave.output)) / 1e6
    yield (
        f"Memory after {wave.requests} streams, summed PSS",
        f"{total:,.0f} MB: weights {weights:,.0f}, KV {kv:,.0f}, besides {total - weights - kv:,.0f}",
    )


def _sizing(results: BenchmarkResults) -> Lines:
    """Size a fleet. The median ITL is a step without concurrent prefill, as on a decode-only host."""
    for name, alone in _SIZED:
        load = results.workloads[name]
        prefill = 1000 * load.prompt / results.median(BATON.name, alone, "first_token_ms")
        decode = 1000 * load.streams / results.median(BATON.name, name, "gap_ms")
        ratio = (load.prompt / prefill) / (load.output / decode)
        yield (
            f"Sizing for {load.prompt:,} in and {load.output:,} out, {load.streams} streams a decode worker",
            f"prefill {prefill:,.0f} tokens/s, decode {decode:,.0f} tokens/s, {ratio:.1f} prefill workers a "
            f"decode worker, {results.cost.kv_bytes(prefill) / 1e6:,.0f} MB/s from each",
        )


MEASURES = MappingProxyType({
    **{
        name: Measure([(BATON, name)], partial(_against_peers, name), with_peers=True)
        for name in ("single", "batch", "agent", "long")
    },
    "generate": Measure([(BATON, "single"), (_GENERATE, "single")], _generate),
    "decode": Measure([(BATON, "single")], _decode),
    "prefill": Measure([(BATON, "prefill-512"), (BATON, "prefill-3900")], _prefill),
    "sampling": _cost(BATON, "batch", "batch-sampled"),
    "schema": _cost(BATON, "batch", "batch-schema"),
    "scoring": _cost(BATON, "prefill-512", "score-512"),
    "adapters": _cost(WITH_ADAPTERS, "batch", "batch-1-adapter", "batch-8-adapters", on_request=True),
    "shipping": Measure([(BATON, "prefill-3900"), (_UNSPLIT, "prefill-3900")], _shipping),
    "8-bit": Measure([(each, "long") for each in (BATON, *_EIGHT_BIT)], _eight_bit),
    "crossing": Measure(_CROSSING, _crossing, on_request=True),
    "crowd": Measure([(BATON, "batch"), (BATON, "crowd")], _crowd),
    "sizing": Measure([(BATON, name) for pair in _SIZED for name in pair], _sizing),
    "speculation": _gain(_SPECULATING, BATON, "quote", "noise"),
    "draft": _gain(_DRAFTED, BATON, "chat", on_request=True),
    "draft-sampled": _gain(_DRAFTED, BATON, "chat-sampled", on_request=True),
    "draft-16": _gain(_DRAFTED, BATON, "chat-16", on_request=True),
    "draft-int4": _gain(_DRAFTED_INT4, _INT4, "chat", "chat-sampled", with_peers=True, on_request=True),
    "ranks": _gain(_RANKS, _UNSPLIT, *_USUAL, on_request=True),
    "disk": _gain(_DISK, BATON, "batch"),
    "4-bit": Measure(_FOUR_BIT_RUNS, _four_bits, with_peers=True, on_request=True),
    "int8": Measure([(_INT8, "single"), (_INT8, "batch")], _int8, with_peers=True),
    "images": Measure([(_SEEING, name) for name in _IMAGES], _images, with_peers=True, on_request=True),
    "footprint": Measure([(BATON, COLD_WORKLOAD)], _footprint),
})  # fmt: skip


def best_rate(results: BenchmarkResults, server: str, workload: str) -> float | None:
    """Return the roofline's tokens per second, if the server reads all its weights for every token."""
    ours = {recipe.name: recipe.category for measure in MEASURES.values() for recipe, _ in measure.runs}
    category = (ours | results.peers)[server]
    if not results.cost.is_dense or category not in WEIGHT_FORMATS:
        return None
    return results.cost.best_rate(results.workloads[workload], results.limit, category)


def plan(measures: Sequence[str], peers: Sequence[Recipe]) -> list[tuple[Recipe, str]]:
    """Each server and workload once, however many measures use it, and what is compared side by side."""
    runs = {}
    for measure in (MEASURES[name] for name in measures):
        for recipe, workload in measure.runs:
            rivals = [peer for peer in peers if measure.with_peers and peer.category == recipe.category]
            for each in (recipe, *rivals):
                runs[each.name, workload] = (each, workload)
    order = [workload for _, workload in runs]
    return sorted(runs.values(), key=lambda run: order.index(run[1]))
