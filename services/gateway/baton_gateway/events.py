"""Logs what happens to requests and workers, and counts it for `/status`, `/metrics` and traces."""

import logging
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, get_args

from baton_gateway.errors import quoted
from baton_gateway.fleet.generation import Generation, SequenceState
from baton_gateway.metrics.traffic import OUTCOMES, Traffic
from baton_wire.messages import Judged, Need, Role
from baton_wire.sockets import Address

if TYPE_CHECKING:
    from baton_gateway.tracing import Tracing

log = logging.getLogger(__name__)


class Events:
    def __init__(self, traffic: Traffic, tracing: "Tracing | None" = None) -> None:
        self._tracing = tracing
        self._traffic = traffic
        self.counts: dict[str, Any] = {  # as `/status` shows them
            "transfers": {"accepted": 0, "recomputed": Counter(), "rejected": Counter()},
            "resumed": 0,
            "malformed_messages": 0,
            "requests": dict.fromkeys(OUTCOMES, 0),
            "lost_workers": dict.fromkeys(get_args(Role), 0),
            "restarts": dict.fromkeys(get_args(Role), 0),
        }

    def awaiting_first_worker(self) -> AbstractContextManager[None]:
        """Count a request as in flight while it cannot even be tokenized, since no worker has been seen."""
        return self._traffic.in_flight.track_inprogress()

    def on_request_start(self, generation: Generation, headers: Mapping[str, str]) -> None:
        self._traffic.in_flight.inc()
        generation.client_id = headers.get("X-Request-Id")
        if self._tracing:
            generation.trace = self._tracing.start(generation.request_id, headers)

    def on_placed(self, sequence: SequenceState, decode: Address) -> None:
        sequence.generation.worker_addresses[str(decode)] = None
        log.debug("%s: choice %d goes to %s", sequence.generation.request_id, sequence.index, decode)

    def on_kv_needed(self, sequence: SequenceState, need: Need, prefill: Address | None) -> None:
        request_id = sequence.generation.request_id
        if prefill:
            sequence.generation.worker_addresses[str(prefill)] = None
        log.debug("%s: tokens %d to %d come from %s", request_id, need.start, need.end, prefill or "decode")

    def on_verdict(self, judged: Judged) -> None:
        if judged.verdict == "accepted":
            reason = ""
            self.counts["transfers"]["accepted"] += 1
        else:
            reason = judged.reason or "unknown"
            self.counts["transfers"][judged.verdict][reason] += 1
        self._traffic.transfers.labels(judged.verdict, reason).inc()

    def on_first_token(self, sequence: SequenceState) -> None:
        """Record a request's time to first token (TTFT). `sequence` is the choice that produced it."""
        phases = sequence.generation.ttft_phases = sequence.stopwatch.read()
        for phase, seconds in phases.items():
            self._traffic.phases[phase].observe(seconds)
        self._traffic.first_token.observe(ttft := sum(phases.values()))
        log.debug("%s: first token after %.3f s", sequence.generation.request_id, ttft)

    def on_tokens(self, sequences: list[SequenceState]) -> None:
        """Record the inter-token latency of a step's tokens. Most gaps are equal, so they are batched."""
        now, gaps = time.monotonic(), []
        for sequence in sequences:
            if sequence.last_token_at is not None:
                gaps.append(now - sequence.last_token_at)
            sequence.last_token_at = now
        for gap, count in Counter(gaps).items():
            self._traffic.token_gap.observe(gap, count)
        self._traffic.generated_tokens.inc(len(sequences))

    def on_lost(self, role: Role) -> None:
        self.counts["lost_workers"][role] += 1
        self._traffic.lost_workers.labels(role).inc()

    def on_restarted(self, role: Role) -> None:
        self.counts["restarts"][role] += 1
        self._traffic.restarts.labels(role).inc()

    def on_resumed(self, sequence: SequenceState, decode: Address) -> None:
        self.counts["resumed"] += 1
        self._traffic.resumes.inc()
        request_id, length = sequence.generation.request_id, len(sequence.output)
        log.warning("%s: choice %d resumes on %s after %d tokens", request_id, sequence.index, decode, length)

    def count_outcome(self, outcome: str) -> None:
        self.counts["requests"][outcome] += 1
        self._traffic.requests.labels(outcome).inc()

    def on_request_end(self, generation: Generation) -> None:
        is_done = all(sequence.is_done for sequence in generation.sequences)
        outcome = "failed" if generation.error else "finished" if is_done else "cancelled"
        prompt_tokens, seconds = generation.num_prompt_tokens, time.monotonic() - generation.arrival_time
        self._traffic.in_flight.dec()
        if generation.trace:
            error = generation.error.code if generation.error else None
            generation.trace.end(_span_attributes(generation, outcome), error)
        self.count_outcome(outcome)
        if outcome == "finished":
            self._traffic.duration.observe(seconds)
        if generation.has_first_token:
            self._traffic.prompt_tokens.inc(prompt_tokens)
            self._traffic.cached_tokens.inc(generation.num_cached_tokens)
        phases = generation.ttft_phases or generation.sequences[0].stopwatch.read()
        log.info(
            "%s%s %s: %d tokens in (%d cached), %d out; queued %.3f s, %s, %.2f s in all; on %s",
            generation.request_id,
            client_suffix(generation.client_id),
            f"failed ({generation.error.code})" if generation.error else outcome,
            prompt_tokens,
            generation.num_cached_tokens,
            sum(len(sequence.output) for sequence in generation.sequences),
            phases["queue"],
            f"first token after {sum(phases.values()):.3f} s" if generation.ttft_phases else "no token",
            seconds,
            ", ".join(generation.worker_addresses) or "no worker",
        )

    def on_malformed(self, worker: Address, problem: str) -> None:
        count = self.counts["malformed_messages"] = self.counts["malformed_messages"] + 1
        self._traffic.malformed.inc()
        if count.bit_count() == 1:  # only at powers of two, so a flood cannot fill the log
            log.warning("Dropped a message from %s (%d so far): %r", worker, count, problem)


def _span_attributes(generation: Generation, outcome: str) -> dict[str, str | int | float]:
    attributes: dict[str, str | int | float] = {
        "gen_ai.usage.input_tokens": generation.num_prompt_tokens,
        "gen_ai.usage.output_tokens": sum(len(sequence.output) for sequence in generation.sequences),
        "baton.cached_tokens": generation.num_cached_tokens,
        "baton.outcome": outcome,
    }
    if phases := generation.ttft_phases:
        attributes["gen_ai.latency.time_in_queue"] = phases["queue"]
        attributes["gen_ai.latency.time_to_first_token"] = sum(phases.values())
    return attributes


def client_suffix(client_id: str | None) -> str:
    """Word the client's own id of a request for a line of the log."""
    return f" (the client's {quoted(client_id, 128)})" if client_id else ""
