"""The one place that hears what happens to requests. It logs, and counts for `/status` and `/metrics`."""

import logging
import time
from collections import Counter
from typing import Any, get_args

from baton_gateway.errors import ApiError, quoted
from baton_gateway.fleet.generation import Generation, SequenceState
from baton_gateway.metrics.traffic import OUTCOMES, Traffic
from baton_wire.messages import Judged, Need, Role
from baton_wire.sockets import Address

log = logging.getLogger(__name__)


class Events:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._accepted = 0
        self._refused: dict[str, Counter[str]] = {"recomputed": Counter(), "rejected": Counter()}
        self._resumed = 0
        self._malformed = 0
        self._requests = dict.fromkeys(OUTCOMES, 0)
        self._lost = dict.fromkeys(get_args(Role), 0)
        self._restarts = dict.fromkeys(get_args(Role), 0)

    def counts(self) -> dict[str, Any]:
        return {
            "transfers": {"accepted": self._accepted, **self._refused},
            "resumed": self._resumed,
            "malformed_messages": self._malformed,
            "requests": self._requests,
            "lost_workers": self._lost,
            "restarts": self._restarts,
        }

    def began(self) -> None:
        self._traffic.in_flight.inc()

    def placed(self, sequence: SequenceState, decode: Address) -> None:
        sequence.generation.worker_addresses[str(decode)] = None
        log.debug("%s: choice %d goes to %s", sequence.generation.request_id, sequence.index, decode)

    def needed(self, sequence: SequenceState, need: Need, prefill: Address | None) -> None:
        request = sequence.generation.request_id
        if prefill:
            sequence.generation.worker_addresses[str(prefill)] = None
        log.debug("%s: tokens %d to %d come from %s", request, need.start, need.end, prefill or "decode")

    def judged(self, judged: Judged) -> None:
        if judged.verdict == "accepted":
            reason = ""
            self._accepted += 1
        else:
            reason = judged.reason or "unknown"
            self._refused[judged.verdict][reason] += 1
        self._traffic.transfers.labels(judged.verdict, reason).inc()

    def first_token(self, sequence: SequenceState) -> None:
        """Called once a request, with the choice that was the first to answer."""
        phases = sequence.generation.ttft_phases = sequence.stopwatch.read()
        for phase, seconds in phases.items():
            self._traffic.phase.labels(phase).observe(seconds)
        self._traffic.first_token.observe(waited := sum(phases.values()))
        log.debug("%s: first token after %.3f s", sequence.generation.request_id, waited)

    def generated(self, sequences: list[SequenceState]) -> None:
        """Called once a step, with the sequence of each token. Most of them have waited equally long."""
        now, gaps = time.monotonic(), []
        for sequence in sequences:
            if sequence.last_token_at is not None:
                gaps.append(now - sequence.last_token_at)
            sequence.last_token_at = now
        for gap, count in Counter(gaps).items():
            self._traffic.token_gap.observe(gap, count)
        self._traffic.generated_tokens.inc(len(sequences))

    def lost(self, role: Role) -> None:
        self._lost[role] += 1
        self._traffic.lost_workers.labels(role).inc()

    def restarted(self, role: Role) -> None:
        self._restarts[role] += 1
        self._traffic.restarts.labels(role).inc()

    def resumed(self, sequence: SequenceState, decode: Address) -> None:
        self._resumed += 1
        self._traffic.resumes.inc()
        request = sequence.generation.request_id
        log.warning(
            "%s: choice %d resumes on %s after %d tokens",
            request,
            sequence.index,
            decode,
            len(sequence.output),
        )

    def ended(self, generation: Generation) -> None:
        if generation.error:
            outcome = "failed"
        else:
            outcome = (
                "finished" if all(sequence.is_done for sequence in generation.sequences) else "cancelled"
            )
        prompt_tokens, seconds = sum(map(len, generation.prompts)), time.monotonic() - generation.arrival_time
        cached = sum(generation.cached_tokens.values())
        self._requests[outcome] += 1
        self._traffic.in_flight.dec()
        self._traffic.requests.labels(outcome).inc()
        if outcome == "finished":
            self._traffic.duration.observe(seconds)
        if generation.has_first_token:
            self._traffic.prompt_tokens.inc(prompt_tokens)
            self._traffic.cached_tokens.inc(cached)
        waited = generation.ttft_phases or generation.sequences[0].stopwatch.read()
        log.info(
            "%s%s %s: %d tokens in (%d cached), %d out; queued %.3f s, %s, %.2f s in all; on %s",
            generation.request_id,
            _client(generation.client_id),
            f"failed ({generation.error.code})" if generation.error else outcome,
            prompt_tokens,
            cached,
            sum(len(sequence.output) for sequence in generation.sequences),
            waited["queue"],
            f"first token after {sum(waited.values()):.3f} s" if generation.ttft_phases else "no token",
            seconds,
            ", ".join(generation.worker_addresses) or "no worker",
        )

    def refused(self, error: ApiError, route: str | None = None, client_id: str | None = None) -> None:
        self._traffic.errors.labels(error.status, error.code or "").inc()
        # Probes ask for /health all the time. The message is left out, because it may quote the prompt.
        level = logging.DEBUG if route == "/health" else logging.INFO
        which = f"{route or 'an unknown route'}{_client(client_id)}"
        log.log(level, "Refused a request to %s: %d (%s)", which, error.status, error.code)

    def malformed(self, worker: Address, problem: str) -> None:
        self._malformed += 1
        self._traffic.malformed.inc()
        if self._malformed.bit_count() == 1:  # ever more rarely, so that a flood cannot fill the log
            log.warning("Dropped a message from %s (%d so far): %r", worker, self._malformed, problem)


def _client(client_id: str | None) -> str:
    return f" (the client's {quoted(client_id, 128)})" if client_id else ""
