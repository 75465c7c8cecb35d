"""Results as Markdown tables."""

import contextlib
import statistics
from collections.abc import Iterable, Sequence
from types import MappingProxyType

from benchmarks.measures import COLD_WORKLOAD, MEASURES, best_rate
from benchmarks.results import BenchmarkResults

FIGURES = MappingProxyType({
    "tokens_per_second": "Output tokens/s",
    "first_token_ms": "TTFT p50, ms",
    "gap_ms": "ITL p50, ms",
    "longest_gap_ms": "Max ITL, ms",
})  # fmt: skip


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _spread(values: Sequence[float]) -> str:
    if not values:
        return ""
    middle = statistics.median(values)
    form = ",.0f" if middle >= 100 else ".1f"
    return f"{middle:{form}}" + (
        f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    )


def _row(results: BenchmarkResults, server: str, workload: str) -> list[str]:
    best = best_rate(results, server, workload)
    share = f"{results.median(server, workload, 'tokens_per_second') / best:.0%}" if best else ""
    cells = [_spread(results.values(server, workload, figure)) for figure in FIGURES]
    return [f"`{workload}`", server, *cells, share]


def report(results: BenchmarkResults, measures: Sequence[str]) -> str:
    limit = results.limit
    rounds = 1 + max(run.round for run in results.runs)
    parts = [
        f"{results.model} on {results.machine}. Medians and ranges over {rounds} round{'s' * (rounds > 1)}.\n"
        f"Measured roofline: {limit.bytes_per_second / 1e9:.1f} GB/s "
        f"(typically {limit.typical_bytes_per_second / 1e9:.1f}), "
        f"{limit.flops_per_second / 1e9:,.0f} GFLOP/s in {limit.arithmetic}, "
        f"and {limit.int8_ops_per_second / 1e9:,.0f} GOP/s in int8."
    ]
    workloads = [name for name in results.workloads if name != COLD_WORKLOAD]
    if rows := [_row(results, server, name) for name in workloads for server in results.servers(name)]:
        parts.append(_table(["Workload", "Server", *FIGURES.values(), "Share of the roofline"], rows))
    lines: list[tuple[str, str]] = []
    for name in measures:
        with contextlib.suppress(statistics.StatisticsError):  # a run that it needs was left out
            lines.extend(MEASURES[name].lines(results))
    if lines:
        parts.append(_table(["Measure", "Baton"], lines))
    return "\n\n".join(parts) + "\n"
