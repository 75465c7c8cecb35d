"""Every run's figures, as they are kept in results.json."""

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.limit import Limit, ModelCost
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Run:
    server: str
    workload: str
    round: int
    figures: dict[str, float]


@dataclass
class BenchmarkResults:
    model: str
    machine: str
    cost: ModelCost
    peers: dict[str, str]  # each peer's `Recipe.category`, by name
    workloads: dict[str, Workload]
    commands: dict[str, str] = field(default_factory=dict)
    limits: list[Limit] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)

    @property
    def limit(self) -> Limit:
        """The machine's best figures over all rounds, so that a share of them is never overstated."""
        return Limit(
            max(each.bytes_per_second for each in self.limits),
            max(each.flops_per_second for each in self.limits),
            self.limits[0].arithmetic,
            max(each.int8_ops_per_second for each in self.limits),
            statistics.median(each.typical_bytes_per_second for each in self.limits),
        )

    def values(self, server: str, workload: str, figure: str) -> list[float]:
        runs = (run for run in self.runs if (run.server, run.workload) == (server, workload))
        return [run.figures[figure] for run in runs if figure in run.figures]

    def median(self, server: str, workload: str, figure: str) -> float:
        """Return a figure's median over the rounds. Raises `StatisticsError` if it was never measured."""
        return statistics.median(self.values(server, workload, figure))

    def servers(self, workload: str) -> list[str]:
        return list(dict.fromkeys(run.server for run in self.runs if run.workload == workload))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")
