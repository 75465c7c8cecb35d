"""The KV transfers that decode waits for: it asks for them, reports verdicts, and gives up on stalled ones.

However a transfer ends, its sequence keeps the blocks that were accepted and computes the rest.
"""

import logging
import math
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from baton_decode.attempt import Attempt
from baton_engine.engine import Engine
from baton_engine.kv.transfer import KVReceiver, StagedPayload
from baton_wire.messages import SILENCE_SECONDS, Abandon, Accepted, Blocks, Judged, Need, Offer, Pending
from baton_wire.metadata import Mismatch
from baton_wire.verdict import Accept, MismatchPolicy, Recompute, Reject
from baton_worker.worker import WorkerHost, host_id

logger = logging.getLogger(__name__)

_REORDERING_SECONDS = 1.0  # by which one gateway's message may overtake another's on the way to prefill
_STAGING_THREADS = 2
_MAX_QUEUED_MESSAGES = 16


@dataclass
class _OpenTransfer:
    attempt: Attempt
    receiver: KVReceiver
    asked_at: float
    waiting_since: float  # when blocks last came that its offer may be queued behind
    sender: bytes | None = None  # known once a prefill worker has named it


class IncomingTransfers:
    def __init__(
        self,
        engine: Engine,
        endpoint: WorkerHost,
        policy: MismatchPolicy,
        reject: Callable[[Attempt, Mismatch], None],
    ) -> None:
        """`reject` fails an attempt whose KV was refused under `--on-mismatch reject`."""
        self._engine = engine
        self._endpoint = endpoint
        self._policy = policy
        self._reject = reject
        self._open: dict[str, _OpenTransfer] = {}
        self._last_heard: dict[bytes, float] = {}  # from each prefill worker
        self._queued: deque[tuple[bytes, Offer | Blocks | Pending, Future[StagedPayload] | None]] = deque()
        self._staging_threads = ThreadPoolExecutor(_STAGING_THREADS, "kv staging")

    def __contains__(self, transfer: str) -> bool:
        return transfer in self._open

    def ask(self, attempt: Attempt, end: int) -> None:
        """Reserve blocks for the attempt's KV up to `end`, and ask its gateway for a prefill worker."""
        sequence, now = attempt.sequence, time.monotonic()
        if not sequence.begin_receiving(end):
            return
        policy = "recompute" if attempt.has_answered else self._policy
        receiver = KVReceiver(uuid.uuid4().hex, sequence, end, self._engine.kv_cache, policy)
        self._open[receiver.id] = _OpenTransfer(attempt, receiver, now, now)
        need = Need(attempt.id, receiver.id, receiver.start, end, sequence.tokens.regime)
        self._endpoint.send(attempt.request.gateway, need)

    def withdraw(self, attempt: Attempt) -> None:
        """Abandon the transfer of an attempt that has lost its blocks. What still arrives is late."""
        for name in [name for name, transfer in self._open.items() if transfer.attempt is attempt]:
            del self._open[name]
            self._endpoint.send(attempt.request.gateway, Abandon(attempt.id, name))

    def on_abandoned(self, message: Abandon) -> None:
        if message.transfer in self._open and message.reason is None:
            self._open.pop(message.transfer).attempt.sequence.end_receiving()
        elif message.transfer in self._open:
            self._close(message.transfer, "recomputed", message.reason, "the transfer was abandoned")

    def receive(self, peer: bytes, message: Offer | Blocks | Pending, payload: memoryview) -> None:
        """Queue a prefill worker's message. Other threads stage the payloads, but all is judged in order."""
        self._last_heard[peer], staged = time.monotonic(), None
        if isinstance(message, Blocks) and (position := message.metadata.position).transfer in self._open:
            staged = self._staging_threads.submit(self._engine.kv_cache.stage, position.group, payload)
            staged.add_done_callback(self._endpoint.wake)
        self._queued.append((peer, message, staged))
        self._handle_queued(_MAX_QUEUED_MESSAGES)

    def catch_up(self) -> None:
        """Call this before a step. On a CPU it waits for the staging threads, which share its cores."""
        self._handle_queued(_MAX_QUEUED_MESSAGES if self._engine.runner.is_asynchronous else 0)

    def _handle_queued(self, max_left: int) -> None:
        while self._queued:
            peer, message, staged = self._queued[0]
            if staged and not staged.done() and len(self._queued) <= max_left:
                return
            self._queued.popleft()
            if isinstance(message, Pending):
                self._on_pending(peer, message)
            else:
                self._judge(peer, message, staged.result() if staged else None)

    def _judge(self, peer: bytes, message: Offer | Blocks, payload: StagedPayload | None) -> None:
        metadata, name = message.metadata, message.metadata.position.transfer
        if isinstance(message, Blocks):
            self._excuse_offers_behind(name)
        transfer = self._open.get(name)
        if transfer is None or transfer.receiver.is_repeat(metadata.position):
            self._engine.counters["late_messages"] += 1
            return
        attempt, receiver, transfer.sender = transfer.attempt, transfer.receiver, peer
        if isinstance(message, Offer) and message.host == host_id():
            self._engine.yield_to_prefill_of(attempt.sequence)
        computed_before = attempt.sequence.num_computed_tokens
        verdict = receiver.take(metadata, payload) if payload else receiver.judge_offer(metadata)
        if num_received := attempt.sequence.num_computed_tokens - computed_before:
            self._engine.counters["received_tokens"] += num_received
        match verdict:
            case Accept() if not receiver.parts:
                self._close(name, "accepted")
            case Accept() if isinstance(message, Offer) and self._policy == "reject":
                self._endpoint.send(attempt.request.gateway, Accepted(attempt.id))
            case Recompute(mismatch):
                self._close(name, "recomputed", mismatch.reason, str(mismatch))
            case Reject(mismatch):
                self._close(name, "rejected", mismatch.reason, str(mismatch))
                self._reject(attempt, mismatch)

    def _excuse_offers_behind(self, arriving: str) -> None:
        """Restart the timeout of each transfer whose offer may be queued behind the blocks that just came.

        Blocks that were asked for much later hold up no offer, or steady traffic would hide a lost one.
        """
        asked_at = self._open[arriving].asked_at if arriving in self._open else -math.inf
        for transfer in self._open.values():
            if asked_at < transfer.asked_at + _REORDERING_SECONDS:
                transfer.waiting_since = time.monotonic()

    def _on_pending(self, peer: bytes, message: Pending) -> None:
        """A peer's messages arrive in order, so a transfer that it no longer lists has lost its end."""
        listed = set(message.transfers)
        for name, transfer in list(self._open.items()):
            if name in listed:
                transfer.sender = peer
            elif transfer.sender == peer:
                self._close(name, "recomputed", "incomplete", "prefill has ended it, and blocks are missing")

    def give_up_on_stalled(self) -> None:
        """Recompute the transfers whose sender is silent. One that is only queued is listed as pending."""
        self._handle_queued(_MAX_QUEUED_MESSAGES)
        overdue = time.monotonic() - SILENCE_SECONDS
        self._last_heard = {peer: heard for peer, heard in self._last_heard.items() if heard > overdue}
        for name, transfer in list(self._open.items()):
            last_sign = self._last_heard.get(transfer.sender) if transfer.sender else transfer.waiting_since
            if last_sign is None or last_sign < overdue:
                self._close(name, "recomputed", "stalled", f"nothing came for {SILENCE_SECONDS:.0f} s")

    def _close(
        self,
        name: str,
        verdict: Literal["accepted", "recomputed", "rejected"],
        reason: str | None = None,
        detail: str = "",
    ) -> None:
        attempt = self._open.pop(name).attempt
        attempt.sequence.end_receiving()
        self._endpoint.send(attempt.request.gateway, Judged(attempt.id, name, verdict, reason))
        if verdict == "accepted":
            logger.info(
                "%s: accepted KV up to token %d", attempt.request.id, attempt.sequence.num_computed_tokens
            )
        else:
            logger.warning("%s: %s KV (%s): %.300s", attempt.request.id, verdict, reason, detail)
