"""Counters and histograms of this gateway's own requests for one model. Those of several gateways add up."""

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from baton_gateway.metrics.histogram import WeightedHistogram
from baton_wire.messages import Phase, Role

# From 1 ms to 700 s.
_BUCKETS = tuple(float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7))

_MISMATCHES = ("protocol", "model", "rope", "kv_format", "numerics", "adapter")
_DAMAGE = ("position", "images", "checksum", "payload", "scales", "incomplete")
_NO_SENDER = ("stalled", "prefill_died", "refused", "not_finite", "step_failed")
OUTCOMES = ("finished", "cancelled", "failed")
_REASONS = (*_MISMATCHES, *_DAMAGE, *_NO_SENDER)


class Traffic:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, help_text: str, *labels: str) -> Counter:
            return Counter(f"baton_{name}_total", help_text, labels, registry=registry)

        def seconds(name: str, help_text: str, *labels: str) -> Histogram:
            return Histogram(f"baton_{name}_seconds", help_text, labels, registry=registry, buckets=_BUCKETS)

        self.in_flight = Gauge("baton_requests_in_flight", "Requests running or queued", registry=registry)
        self.requests = counter("requests", "Generation requests that have ended", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that were answered")
        self.cached_tokens = counter("cached_prompt_tokens", "Prompt tokens found in decode's prefix cache")
        self.generated_tokens = counter("generated_tokens", "Tokens generated")
        self.transfers = counter("transfers", "Transfers of KV that were judged", "verdict", "reason")
        self.resumes = counter("resumes", "Choices that moved to another decode worker")
        self.lost_workers = counter("lost_workers", "Workers that died or froze without draining", "role")
        self.restarts = counter("restarts", "Workers that came back as a new process", "role")
        self.malformed = counter("malformed_messages", "Messages from workers that the gateway dropped")
        self.duration = seconds("request_duration", "Time from a request's tokenization to its end")
        self.first_token = seconds("time_to_first_token", "Time from tokenization to the first token")
        by_phase = seconds("first_token_phase", "Time to the first token, by phase", "phase")
        self.phases = {phase: by_phase.labels(phase) for phase in get_args(Phase)}
        self.token_gap = WeightedHistogram(
            "baton_token_gap_seconds", "Time between two generated tokens of one choice", _BUCKETS
        )
        registry.register(self.token_gap)
        self._start_at_zero()

    def _start_at_zero(self) -> None:
        """Create every series at 0, because Prometheus sees no increase in one that starts at 1."""
        for outcome in OUTCOMES:
            self.requests.labels(outcome)
        for role in get_args(Role):
            self.lost_workers.labels(role)
            self.restarts.labels(role)
        self.transfers.labels("accepted", "")
        for verdict, reasons in (("recomputed", _REASONS), ("rejected", _MISMATCHES)):
            for reason in reasons:
                self.transfers.labels(verdict, reason)
