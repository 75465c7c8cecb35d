"""The transfers that decode waits for: asking for them, passing verdicts on, and giving up."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal

from baton_decode.attempt import Attempt
from baton_decode.transfer import Transfer
from baton_engine.engine import Engine
from baton_engine.intake import Payload
from baton_kernels.backend import Overlapping
from baton_wire.endpoint import Endpoint
from baton_wire.host import host_id
from baton_wire.messages import SILENCE_SECONDS, Abandon, Accepted, Blocks, Judged, Need, Offer, Pending
from baton_wire.metadata import Mismatch
from baton_wire.verdict import Accept, MismatchPolicy, Recompute, Reject

logger = logging.getLogger(__name__)

_REORDERING_SECONDS = 1.0  # by which one gateway's order may overtake another's on the way to prefill
_EXAMINERS, _MOST_ARRIVED = 2, 16


class Transfers:
    """However a transfer ends, its sequence keeps the blocks that were accepted and computes the rest."""

    def __init__(
        self,
        engine: Engine,
        endpoint: Endpoint,
        policy: MismatchPolicy,
        reject: Callable[[Attempt, Mismatch], None],
    ) -> None:
        self._engine = engine
        self._endpoint = endpoint
        self._policy = policy
        self._reject = reject
        self._open: dict[str, tuple[Attempt, Transfer]] = {}
        self._heard: dict[bytes, float] = {}  # from each prefill worker
        self._arrived: deque[tuple[bytes, Offer | Blocks | Pending, Future[Payload] | None]] = deque()
        self._examiners = ThreadPoolExecutor(_EXAMINERS, "examiner")
        self._may_lag = _MOST_ARRIVED if isinstance(engine.runner, Overlapping) else 0

    def ask(self, attempt: Attempt, end: int) -> None:
        sequence = attempt.sequence
        if not self._engine.scheduler.begin_receiving(sequence, end):
            return
        policy = "recompute" if attempt.answered else self._policy
        transfer = Transfer(sequence, end, self._engine.cache, policy)
        self._open[transfer.id] = attempt, transfer
        need = Need(attempt.id, transfer.id, sequence.computed, end, sequence.regime)
        self._endpoint.send(attempt.request.gateway, need)

    def withdraw(self, attempt: Attempt) -> None:
        """Its blocks are gone, so whatever still arrives for it is late."""
        for transfer in [transfer for owner, transfer in self._open.values() if owner is attempt]:
            del self._open[transfer.id]
            self._endpoint.send(attempt.request.gateway, Abandon(attempt.id, transfer.id))

    def abandoned(self, message: Abandon) -> None:
        if message.transfer in self._open and message.reason is None:
            attempt, _ = self._open.pop(message.transfer)
            self._engine.scheduler.end_receiving(attempt.sequence)
        elif message.transfer in self._open:
            self._close(message.transfer, "recomputed", message.reason, "the transfer was abandoned")

    def receive(self, peer: bytes, message: Offer | Blocks | Pending, payload: memoryview) -> None:
        """Payloads are examined on another thread. Messages are still acted on in their order."""
        self._heard[peer], examined = time.monotonic(), None
        if isinstance(message, Blocks) and (position := message.metadata.position).transfer in self._open:
            examined = self._examiners.submit(self._engine.cache.examine, position.group, payload)
            examined.add_done_callback(self._endpoint.wake)
        self._arrived.append((peer, message, examined))
        self._act(_MOST_ARRIVED)

    def catch_up(self) -> None:
        """Before a step. On a CPU it waits for the examiners, since the step would take their cores."""
        self._act(self._may_lag)

    def _act(self, may_remain: int) -> None:
        while self._arrived:
            peer, message, examined = self._arrived[0]
            if examined and not examined.done() and len(self._arrived) <= may_remain:
                return
            self._arrived.popleft()
            if isinstance(message, Pending):
                self._pending(peer, message)
            else:
                self._judge(peer, message, examined.result() if examined else None)

    def _judge(self, peer: bytes, message: Offer | Blocks, payload: Payload | None) -> None:
        if isinstance(message, Blocks):
            self._excuse_those_behind(message.metadata.position.transfer)
        if message.metadata.position.transfer not in self._open:
            self._engine.counters["late_messages"] += 1
            return
        attempt, transfer = self._open[message.metadata.position.transfer]
        transfer.sender = peer
        if isinstance(message, Offer) and message.host == host_id():
            self._engine.scheduler.make_way_for(attempt.sequence)
        metadata = message.metadata
        if transfer.has(metadata.position):
            self._engine.counters["late_messages"] += 1
            return
        before = attempt.sequence.computed
        verdict = transfer.take(metadata, payload) if payload else transfer.consider(metadata)
        if received := attempt.sequence.computed - before:
            self._engine.counters["received_tokens"] += received
        match verdict:
            case Accept() if not transfer.parts:
                self._close(transfer.id, "accepted")
            case Accept() if isinstance(message, Offer) and self._policy == "reject":
                self._endpoint.send(attempt.request.gateway, Accepted(attempt.id))
            case Recompute(mismatch):
                self._close(transfer.id, "recomputed", mismatch.reason, str(mismatch))
            case Reject(mismatch):
                self._close(transfer.id, "rejected", mismatch.reason, str(mismatch))
                self._reject(attempt, mismatch)

    def _excuse_those_behind(self, arriving: str) -> None:
        """Blocks that were asked for much later hold up no offer, or steady traffic would hide a lost one."""
        asked = self._open[arriving][1].asked if arriving in self._open else -math.inf
        now = time.monotonic()
        for _, transfer in self._open.values():
            if asked < transfer.asked + _REORDERING_SECONDS:
                transfer.held_up = now

    def _pending(self, peer: bytes, message: Pending) -> None:
        """Messages from one peer arrive in order, so a transfer that it no longer lists has lost its end."""
        listed = set(message.transfers)
        for _, transfer in list(self._open.values()):
            if transfer.id in listed:
                transfer.sender = peer
            elif transfer.sender == peer:
                self._close(
                    transfer.id, "recomputed", "incomplete", "prefill has ended it, and blocks are missing"
                )

    def give_up_on_stalled(self) -> None:
        """Never because of queueing: a queued transfer is listed as pending, or waits behind blocks."""
        self._act(_MOST_ARRIVED)
        overdue = time.monotonic() - SILENCE_SECONDS
        self._heard = {peer: heard for peer, heard in self._heard.items() if heard > overdue}
        for _, transfer in list(self._open.values()):
            if transfer.sender is None:
                stalled = transfer.held_up < overdue
            else:
                stalled = transfer.sender not in self._heard
            if stalled:
                self._close(transfer.id, "recomputed", "stalled", f"nothing came for {SILENCE_SECONDS:.0f} s")

    def _close(
        self,
        transfer: str,
        verdict: Literal["accepted", "recomputed", "rejected"],
        reason: str | None = None,
        detail: str = "",
    ) -> None:
        attempt, _ = self._open.pop(transfer)
        self._engine.scheduler.end_receiving(attempt.sequence)
        self._endpoint.send(attempt.request.gateway, Judged(attempt.id, transfer, verdict, reason))
        if verdict == "accepted":
            logger.info("%s: accepted KV up to token %d", attempt.request.id, attempt.sequence.computed)
        else:
            logger.warning("%s: %s KV (%s): %.300s", attempt.request.id, verdict, reason, detail)
