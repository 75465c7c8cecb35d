"""What this gateway has seen of its own requests. Several gateways' figures add up."""

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from baton_gateway.metrics.histogram import WeightedHistogram
from baton_wire.messages import Phase, Role

_SECONDS = tuple(
    float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)
)  # 1 ms to 700 s

_MISMATCHES = ("protocol", "model", "rope", "kv_format", "numerics")
_DAMAGE = ("position", "checksum", "payload", "scales", "incomplete")
_NO_SENDER = ("stalled", "prefill_died", "refused", "not_finite", "step_failed")
OUTCOMES = ("finished", "cancelled", "failed")
REASONS = (*_MISMATCHES, *_DAMAGE, *_NO_SENDER)


class Traffic:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"baton_{name}_total", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"baton_{name}_seconds", meaning, labels, registry=registry, buckets=_SECONDS)

        self.in_flight = Gauge("baton_requests_in_flight", "Requests running or queued", registry=registry)
        self.requests = counter("requests", "Generation requests that have ended", "outcome")
        self.errors = counter("http_errors", "Responses with an error status", "status", "code")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that were answered")
        self.cached_tokens = counter("cached_prompt_tokens", "Prompt tokens found in decode's prefix cache")
        self.generated_tokens = counter("generated_tokens", "Tokens generated")
        self.transfers = counter("transfers", "Transfers of KV that were judged", "verdict", "reason")
        self.resumes = counter("resumes", "Choices that moved to another decode worker")
        self.lost_workers = counter("lost_workers", "Workers that died or froze without draining", "role")
        self.restarts = counter("restarts", "Workers that came back as a new process", "role")
        self.malformed = counter("malformed_messages", "Messages from workers that the gateway dropped")
        self.duration = seconds("request_duration", "From a finished request's tokenization to its end")
        self.first_token = seconds("time_to_first_token", "From a request's tokenization to its first token")
        self.phase = seconds("first_token_phase", "The time to the first token, by what it went on", "phase")
        self.token_gap = WeightedHistogram(
            "baton_token_gap_seconds", "Between two generated tokens of one choice", _SECONDS
        )
        registry.register(self.token_gap)
        self._start_at_zero()

    def _start_at_zero(self) -> None:
        """Prometheus sees no increase in a series that is born at 1, so an alert would miss a first fault."""
        for outcome in OUTCOMES:
            self.requests.labels(outcome)
        for role in get_args(Role):
            self.lost_workers.labels(role)
            self.restarts.labels(role)
        for phase in get_args(Phase):
            self.phase.labels(phase)
        self.transfers.labels("accepted", "")
        for verdict, reasons in (("recomputed", REASONS), ("rejected", _MISMATCHES)):
            for reason in reasons:
                self.transfers.labels(verdict, reason)
