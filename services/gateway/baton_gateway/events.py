"""The one place that hears what happens to requests. It logs, and keeps the counts that `/status` shows."""

import logging
import time
from collections import Counter
from typing import Any

from baton_gateway.errors import ApiError
from baton_gateway.fleet.generation import Generation, Sequence
from baton_wire.messages import Judged, Need
from baton_wire.sockets import Address

log = logging.getLogger(__name__)


class Events:
    def __init__(self) -> None:
        self._accepted = 0
        self._refused: dict[str, Counter[str]] = {"recomputed": Counter(), "rejected": Counter()}
        self._resumed = 0
        self._malformed = 0

    def counts(self) -> dict[str, Any]:
        return {
            "transfers": {"accepted": self._accepted, **self._refused},
            "resumed": self._resumed,
            "malformed_messages": self._malformed,
        }

    def placed(self, sequence: Sequence, decode: Address) -> None:
        log.debug("%s: choice %d goes to %s", sequence.generation.request, sequence.index, decode)

    def needed(self, sequence: Sequence, need: Need, prefill: Address | None) -> None:
        request = sequence.generation.request
        log.debug("%s: tokens %d to %d come from %s", request, need.start, need.end, prefill or "decode")

    def judged(self, judged: Judged) -> None:
        if judged.verdict == "accepted":
            self._accepted += 1
        else:
            self._refused[judged.verdict][judged.reason or "unknown"] += 1

    def first_token(self, generation: Generation) -> None:
        log.debug("%s: first token after %.3f s", generation.request, time.monotonic() - generation.arrived)

    def resumed(self, sequence: Sequence, decode: Address) -> None:
        self._resumed += 1
        request = sequence.generation.request
        log.warning(
            "%s: choice %d resumes on %s after %d tokens",
            request,
            sequence.index,
            decode,
            len(sequence.output),
        )

    def ended(self, generation: Generation) -> None:
        if generation.error:
            outcome = f"failed ({generation.error.code})"
        else:
            outcome = "finished" if all(sequence.done for sequence in generation.sequences) else "cancelled"
        log.info(
            "%s %s: %d tokens in, %d out, %.2f s",
            generation.request,
            outcome,
            sum(len(prompt) for prompt in generation.prompts),
            sum(len(sequence.output) for sequence in generation.sequences),
            time.monotonic() - generation.arrived,
        )

    def refused(self, error: ApiError) -> None:
        # The message may quote the prompt.
        log.debug("Answered %d (%s)", error.status, error.code)

    def malformed(self, worker: Address, problem: str) -> None:
        self._malformed += 1
        if self._malformed.bit_count() == 1:  # ever more rarely, so that a flood cannot fill the log
            log.warning("Dropped a message from %s (%d so far): %r", worker, self._malformed, problem)
