"""Exports the figures of each worker's last heartbeat. Every gateway shows the same values."""

from collections.abc import Callable, Iterator
from types import MappingProxyType

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton_gateway.fleet.roster import Roster
from baton_wire.messages import Heartbeat

_LABELS = ("role", "worker")

_GAUGES: tuple[tuple[str, str, Callable[[Heartbeat], int]], ...] = (
    ("running_sequences", "Sequences that hold blocks", lambda beat: beat.running),
    ("waiting_sequences", "Sequences that wait for blocks", lambda beat: beat.waiting),
    ("blocks_in_use", "KV blocks held, leaving out those only cached", lambda beat: beat.blocks_in_use),
    ("ranks", "Processes that the model is divided among", lambda beat: beat.ranks),
    ("pool_blocks", "KV blocks in the pool", lambda beat: beat.blocks_total),
)

# Listed here, so that a worker's new counter does not become a public name by accident.
_COUNTERS = MappingProxyType(
    {
        "steps": "Steps of the model",
        "computed_tokens": "Tokens run through the model, leaving out drafts that missed",
        "drafted_tokens": "Tokens guessed by speculation and run through the model",
        "accepted_draft_tokens": "Guessed tokens that the sampler then drew",
        "speculative_microseconds": "Time of the steps that had drafts, writing those included",
        "replaced_microseconds": "Time that their tokens would have taken without drafts, by estimate",
        "cached_tokens": "Tokens whose KV was reused: from the prefix cache, the disk or another choice",
        "overlapped_steps": "Steps that were queued on a GPU while the one before was still running",
        "disk_tokens": "Tokens whose KV was read from disk and accepted",
        "disk_written_bytes": "KV saved to disk",
        "disk_rejected_entries": "Entries on disk that were damaged or foreign, and so removed",
        "disk_skipped_reads": "Sequences that computed their KV because the disk was too slow",
        "disk_failed_writes": "Entries that could not be saved, as on a full disk",
        "sent_bytes": "KV and state sent",
        "sent_tokens": "Tokens whose KV was sent",
        "received_tokens": "Tokens whose KV was received and accepted",
        "crossings": "Sequences that crossed the LongRoPE boundary",
        "preemptions": "Sequences that lost their blocks to another",
        "late_messages": "Messages of blocks dropped as late or repeated",
        "malformed_messages": "Messages dropped as malformed",
    }
)


class WorkerCollector(Collector):
    def __init__(self, roster: Roster) -> None:
        self._roster = roster

    def collect(self) -> Iterator[Metric]:
        ready = GaugeMetricFamily("baton_worker_ready", "1 if the worker takes new work", labels=_LABELS)
        info = GaugeMetricFamily("baton_worker_info", "Always 1", labels=(*_LABELS, "backend", "fingerprint"))
        help_text = "Ready decode workers that a prefill worker gets no answer from"
        dead_links = GaugeMetricFamily("baton_worker_dead_links", help_text, labels=_LABELS)
        help_text = "1 if a ready decode worker has another fingerprint than the one that new requests get"
        standby = GaugeMetricFamily("baton_worker_standby", help_text, labels=_LABELS)
        alive = []
        for worker in self._roster:
            labels = [worker.role, str(worker.address)]
            ready.add_metric(labels, worker.is_ready)
            standby.add_metric(labels, self._roster.is_standby(worker))
            if beat := worker.heartbeat:
                info.add_metric([*labels, beat.fingerprint.numerics.backend, worker.fingerprint or ""], 1)
                dead_links.add_metric(labels, len(self._roster.unreachable_from(worker)))
                alive.append((labels, beat))
        yield from (ready, standby, info, dead_links)
        help_text = "Fingerprints among the ready decode workers; all but one of them stand by"
        yield GaugeMetricFamily("baton_fingerprints", help_text, len(self._roster.fingerprints()))
        for name, help_text, read in _GAUGES:
            gauge = GaugeMetricFamily(f"baton_worker_{name}", help_text, labels=_LABELS)
            for labels, beat in alive:
                gauge.add_metric(labels, read(beat))
            yield gauge
        for name, help_text in _COUNTERS.items():
            counter = CounterMetricFamily(f"baton_worker_{name}", help_text, labels=_LABELS)
            for labels, beat in alive:
                counter.add_metric(labels, beat.steps if name == "steps" else beat.counters.get(name, 0))
            yield counter
