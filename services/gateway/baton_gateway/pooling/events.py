"""Logs and counts what happens to an encoder's requests, under the names that generations have."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from baton_gateway.events import Events, client_suffix
from baton_gateway.pooling.encoding import Encoding
from baton_wire.sockets import Address

log = logging.getLogger(__name__)


class EncoderEvents(Events):
    @contextmanager
    def running(self, encoding: Encoding, headers: Mapping[str, str]) -> Iterator[None]:
        trace = self._tracing and self._tracing.start(encoding.request_id, headers)
        self._traffic.in_flight.inc()
        try:
            yield
        finally:
            self._traffic.in_flight.dec()
            error, seconds = encoding.error, time.monotonic() - encoding.arrival_time
            outcome = "failed" if error else "cancelled" if encoding.num_missing_rows else "finished"
            self.count_outcome(outcome)
            if outcome == "finished":
                self._traffic.duration.observe(seconds)
                self._traffic.prompt_tokens.inc(encoding.num_tokens)
            if trace:
                attributes = {"gen_ai.usage.input_tokens": encoding.num_tokens}
                trace.end({**attributes, "baton.outcome": outcome}, error.code if error else None)
            log.info(
                "%s%s %s: %d tokens in %d sequences; %.3f s in all; on %s",
                encoding.request_id,
                client_suffix(headers.get("X-Request-Id")),
                f"failed ({error.code})" if error else outcome,
                encoding.num_tokens,
                encoding.num_sequences,
                seconds,
                ", ".join(encoding.worker_addresses) or "no worker",
            )

    def on_parts_lost(self, encoding: Encoding, worker: Address) -> None:
        self.counts["resumed"] += 1
        self._traffic.resumes.inc()
        log.warning("%s: the sequences that %s held are sent again", encoding.request_id, worker)
