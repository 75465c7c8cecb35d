"""Baton and its peers side by side: one row per workload, and one column per figure."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measures import BATON
from benchmarks.report import FIGURES
from benchmarks.results import BenchmarkResults

_COLUMNS = (("tokens_per_second", "higher"), ("first_token_ms", "lower"), ("longest_gap_ms", "lower"))


def plot(results: BenchmarkResults, workloads: Sequence[str], path: Path) -> None:
    """Save a bar chart of the medians, with whiskers for the range over the rounds."""
    figure = Figure(figsize=(11, 0.8 + 1.6 * len(workloads)), layout="constrained")
    figure.suptitle(f"{results.model} on {results.machine}", fontsize=11)
    grid = figure.subplots(len(workloads), len(_COLUMNS), squeeze=False, sharey="row")
    for row, workload in enumerate(workloads):
        peers = [name for name, category in results.peers.items() if category == BATON.category]
        servers = [name for name in (BATON.name, *peers) if name in results.servers(workload)]
        grid[row, 0].set_ylabel(workload, fontweight="bold")
        grid[row, 0].invert_yaxis()
        for axes, (name, better) in zip(grid[row], _COLUMNS, strict=True):
            for server in servers:
                if not (values := results.values(server, workload, name)):
                    continue
                middle = results.median(server, workload, name)
                whiskers = [[middle - min(values)], [max(values) - middle]]
                colour = "#d9480f" if server == BATON.name else "#adb5bd"
                bar = axes.barh(server, middle, xerr=whiskers, color=colour, capsize=2)
                axes.bar_label(bar, [f"{middle:,.0f}"], padding=4)
            axes.margins(x=0.2)
            axes.locator_params(axis="x", nbins=5)
            axes.spines[["top", "right"]].set_visible(False)
            if row == 0:
                axes.set_title(f"{FIGURES[name]} ({better} is better)", fontsize=10)
    figure.savefig(path, dpi=120)
