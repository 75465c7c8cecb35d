"""What a run found, and whether it exercised all that it is meant to."""

from collections import Counter
from dataclasses import dataclass, field

from benchmarks.chaos.faults import FAULTS
from benchmarks.chaos.models import ADAPTERS
from benchmarks.chaos.workload import PRIORITIES, TENANTS
from benchmarks.testbed.fleet import Json


@dataclass
class Report:
    requests: int = 0  # to generate
    cancelled: int = 0
    embedding_requests: int = 0
    vectors: int = 0
    lost: list[str] = field(default_factory=list)  # failed, hung, or differed from its reference
    faults: Counter[str] = field(default_factory=Counter)
    # Requests by feature, such as "image", "adapter red" or "adapter+crossing+image".
    checked: Counter[str] = field(default_factory=Counter)
    failed_over: Counter[str] = field(default_factory=Counter)
    # Pairs of one tenant's requests in which the later one began to answer first, by its relative urgency.
    overtakings: Counter[str] = field(default_factory=Counter)
    resumed: int = 0  # choices
    resent_embeddings: int = 0
    transfers: Json = field(default_factory=dict)
    counters: Counter[str] = field(
        default_factory=Counter
    )  # of the generator's workers that are never killed
    # Memory of the services that are never killed, keyed by the number of requests done.
    resident_mib: dict[int, dict[str, float]] = field(default_factory=dict)

    def unexercised(self) -> list[str]:
        """Name whatever never happened in the run, which therefore shows nothing about it."""
        features = [
            *(f"adapter {name}" for name in ADAPTERS),
            *(f"tenant {name}" for name in TENANTS),
            *(f"priority {priority}" for priority in PRIORITIES),
            "adapter+crossing+image",
        ]
        counters = ("crossings", "tower_runs", "received_tokens", "disk_tokens", "disk_skipped_reads")
        counts = {
            **{" ".join(fault): self.faults[" ".join(fault)] for fault in FAULTS},
            **{feature: self.checked[feature] for feature in features},
            **{f"a failover with an {each}": self.failed_over[each] for each in ("adapter", "image")},
            **{name: self.counters[name] for name in counters},
            "an urgent request that overtakes": self.overtakings["more urgent"],
            "an embedding that is sent again": self.resent_embeddings,
            "a recomputed transfer": len(self.transfers["recomputed"]),
            "a cancelled request": self.cancelled,
        }
        return [name for name, count in counts.items() if not count]
