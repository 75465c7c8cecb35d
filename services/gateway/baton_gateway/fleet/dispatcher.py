"""Runs generations on decode workers: it handles the workers' messages, and fails over when one is lost."""

import asyncio
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from baton_gateway.errors import ApiError
from baton_gateway.events import Events
from baton_gateway.fleet.attempt import RemoteAttempt
from baton_gateway.fleet.generation import Generation, ReadTokens, SequenceState, T, wake_readers
from baton_gateway.fleet.placement import Placement
from baton_gateway.fleet.poison import PoisonRequestDetector
from baton_gateway.fleet.roster import Roster
from baton_gateway.fleet.worker import RemoteWorker
from baton_gateway.versions.keeper import VersionKeeper
from baton_wire.codec import Message
from baton_wire.messages import Abandon, Accepted, ContextBound, Entered, Failed, Judged, Nearing, Need
from baton_wire.tokens import Token, Tokens
from baton_wire.versions.messages import Fetch, Piece

log = logging.getLogger(__name__)

MAX_UNREAD_TOKENS = 4096  # beyond this a generation is paused until its client reads again
MAX_RESENDS = 16  # of one sequence after lost messages, without a new token in between

_HTTP_STATUS = {"invalid_request": 400, "kv_mismatch": 409, "not_finite": 500, "step_failed": 500}


@dataclass(frozen=True)
class Capacity:
    """The limits that every ready decode worker meets."""

    context_limit: int
    vocab_size: int
    context_bound: ContextBound


class Dispatcher:
    def __init__(self, roster: Roster, events: Events, versions: VersionKeeper, worker_wait: float):
        self.roster = roster
        self.capacity: Capacity | None = None  # stays at its last value while no decode worker is ready
        self._events = events
        self._versions = versions
        self._worker_wait = worker_wait
        self._capacity_known = asyncio.Event()
        self._generations: set[Generation] = set()
        self._fingerprint: str | None = None  # the one that new requests get
        self._poison = PoisonRequestDetector()
        self._placement = Placement(roster, events, self._poison, worker_wait, self._fail)
        self._attempts = self._placement.attempts

    async def wait_for_capacity(self) -> Capacity:
        if self.capacity is None:
            try:
                with self._events.awaiting_first_worker():
                    await asyncio.wait_for(self._capacity_known.wait(), self._worker_wait)
            except TimeoutError:
                self._events.count_outcome("failed")
                raise self._placement.no_worker_error(None) from None
        assert self.capacity
        return self.capacity

    @contextmanager
    def running(self, generation: Generation, headers: Mapping[str, str]) -> Iterator[None]:
        """Run a generation for the duration of the block, and cancel whatever is left of it afterwards."""
        self._generations.add(generation)
        self._events.on_request_start(generation, headers)
        try:
            self._placement.place(generation)
            yield
        finally:
            self._generations.discard(generation)
            self._placement.withdraw(generation)
            self._poison.forget(generation)
            self._events.on_request_end(generation)

    async def read_tokens(
        self, generation: Generation, read: ReadTokens[T], max_wait: float | None = None
    ) -> T | None:
        """Call `Generation.read_tokens`, after resuming a paused generation whose client has caught up."""
        if generation.is_paused and not generation.unread_tokens:
            generation.is_paused = False
            self._placement.place(generation)
        return await generation.read_tokens(read, max_wait)

    def stop(self, sequence: SequenceState) -> None:
        sequence.is_done = True
        self._placement.end_attempt(sequence, cancel=True)
        self._record_progress(sequence)

    def fail_all(self, error: ApiError) -> None:
        for generation in self._generations:
            self._fail(generation, error)

    def on_message(self, worker: RemoteWorker, message: Message) -> None:
        if isinstance(message, Tokens):
            self._on_tokens(worker, message.tokens)
        elif isinstance(message, Accepted | Need | Nearing | Abandon | Judged | Entered | Failed):
            if isinstance(message, Judged):
                self._events.on_verdict(message)
            if attempt := self._attempts.get(message.attempt):
                self._on_attempt_message(attempt, worker, message)
        elif isinstance(message, Fetch | Piece):
            self._versions.on_message(worker, message)
        else:
            self.on_malformed(worker, f"{type(message).__name__} is not meant for a gateway")

    def on_malformed(self, worker: RemoteWorker, problem: str) -> None:
        self._events.on_malformed(worker.address, problem)

    def on_state(self, worker: RemoteWorker) -> None:
        self._follow_rollout()
        self._versions.refresh()
        if heartbeats := [decode.heartbeat for decode in self.roster.ready("decode") if decode.heartbeat]:
            shortest = min(heartbeats, key=lambda heartbeat: heartbeat.context_limit)
            vocab_size = min(heartbeat.vocab_size for heartbeat in heartbeats)
            capacity = Capacity(shortest.context_limit, vocab_size, shortest.context_bound)
            if capacity != self.capacity:
                log.info("The context limit is %s tokens", f"{capacity.context_limit:,}")
            self.capacity = capacity
            self._capacity_known.set()
        self._placement.retry()

    def on_tick(self) -> None:
        if self._follow_rollout():
            self._placement.retry()

    def _follow_rollout(self) -> bool:
        """Update the fingerprint that new requests get, and return whether it changed."""
        self.roster.choose_fingerprint()
        previous, self._fingerprint = self._fingerprint, self.roster.served_fingerprint
        if previous and previous != self._fingerprint:
            log.warning(
                "New requests now get the fingerprint %.12s, and no longer %.12s", self._fingerprint, previous
            )
        return previous != self._fingerprint

    def on_gap(self, worker: RemoteWorker) -> None:
        """Redo all of a worker's work after a lost message, since it could have been about any of it."""
        if not worker.assigned:
            return
        log.warning("A message to or from %s was lost, so its work is sent again", worker.address)
        if worker.role == "prefill":
            for attempt in self._attempts.values():
                attempt.abandon_prefill(worker, "incomplete")
        else:
            self._resend(self._sequences_on(worker))

    def on_restart(self, worker: RemoteWorker) -> None:
        self._events.on_restarted(worker.role)

    def on_dead_link(self, prefill: RemoteWorker) -> None:
        for attempt in self._attempts.values():
            if not prefill.can_reach(attempt.decode):
                attempt.abandon_prefill(prefill, "stalled")

    def on_lost(self, worker: RemoteWorker, has_failed: bool) -> None:
        if has_failed:
            self._events.on_lost(worker.role)
        if worker.role == "prefill":
            for attempt in self._attempts.values():
                attempt.abandon_prefill(worker, "prefill_died")
        else:
            self._fail_over(self._sequences_on(worker))
            self.on_state(worker)

    def _sequences_on(self, decode: RemoteWorker) -> list[SequenceState]:
        return [attempt.sequence for attempt in self._attempts.values() if attempt.decode is decode]

    def _on_tokens(self, worker: RemoteWorker, tokens: list[Token]) -> None:
        generating, advanced = [], []
        for token in tokens:
            attempt = self._attempts.get(token.attempt)
            if attempt is None or attempt.decode is not worker:
                continue
            sequence = attempt.sequence
            if token.index > sequence.next_index:  # an earlier token was lost
                self._resend([sequence])
            elif token.index == sequence.next_index:
                if token.index >= len(sequence.prompt):
                    sequence.output.append(token.id)
                    generating.append(sequence)
                elif token.logprob is not None:
                    sequence.scores.append(token)
                self._advance(sequence, token)
                if token.finish or not token.index % sequence.generation.wake_interval:
                    advanced.append(sequence.generation)
        wake_readers(advanced)
        self._events.on_tokens(generating)

    def _advance(self, sequence: SequenceState, token: Token) -> None:
        generation = sequence.generation
        sequence.next_index += 1
        sequence.num_resends = 0
        if token.cached_tokens > 0 and sequence.num_attempts == 1 and sequence.index % generation.n == 0:
            generation.record_cache_hit(sequence, token.cached_tokens)
        if not generation.has_first_token:
            generation.has_first_token = generation.is_accepted = True
            self._events.on_first_token(sequence)
        generation.unread_tokens.append((sequence, token))
        if token.finish:
            sequence.is_done = True
            self._placement.end_attempt(sequence, cancel=False)
        if generation.has_lost_worker:
            self._record_progress(sequence)
        if generation.n > 1 and sequence.next_index == len(sequence.prompt):
            self._placement.place(generation)  # the other choices were waiting for the prompt's scores
        if not generation.reader and len(generation.unread_tokens) > MAX_UNREAD_TOKENS:
            generation.is_paused = True
            self._placement.withdraw(generation)

    def _record_progress(self, sequence: SequenceState) -> None:
        if self._poison.record_progress(sequence):
            self._placement.end_trial(sequence.generation)

    def _on_attempt_message(self, attempt: RemoteAttempt, worker: RemoteWorker, message: Message) -> None:
        match message:
            case Accepted():
                attempt.generation.is_accepted = True
            case Need():
                prefill = attempt.start_transfer(message, self.roster.ready("prefill"))
                self._events.on_kv_needed(attempt.sequence, message, prefill.address if prefill else None)
            case Nearing():
                attempt.warm(message, self.roster.ready("prefill"))
            case Entered():
                attempt.enter_phase(message.phase, worker)
                attempt.generation.is_accepted |= worker is attempt.decode
            case Abandon():
                attempt.relay_abandon(message, worker)
            case Judged(verdict="accepted"):
                attempt.end_transfer(message.transfer)
            case Judged():
                attempt.relay_abandon(Abandon(attempt.id, message.transfer, message.reason), worker)
            case Failed(code="version_unavailable"):
                self._resend([attempt.sequence])
            case Failed():
                self._placement.end_attempt(attempt.sequence, cancel=False)
                error = ApiError(_HTTP_STATUS[message.code], message.message, code=message.code)
                self._fail(attempt.generation, error)

    def _fail_over(self, sequences: list[SequenceState]) -> None:
        for sequence in sequences:
            self._placement.end_attempt(sequence, cancel=True, error="worker_lost")
            sequence.is_interrupted = sequence.generation.has_lost_worker = True
        generations = list(dict.fromkeys(sequence.generation for sequence in sequences))
        if culprit := self._poison.record_loss(generations):
            self._fail(*culprit)
        self._placement.place(*sorted(generations, key=lambda generation: generation.num_context_tokens))

    def _resend(self, sequences: list[SequenceState]) -> None:
        """Start new attempts after a message was lost. No worker died, so no request is a suspect."""
        for sequence in sequences:
            self._placement.end_attempt(sequence, cancel=True)
            sequence.is_interrupted = True
            sequence.num_resends += 1
        for sequence in sequences:
            if sequence.num_resends > MAX_RESENDS and not sequence.generation.error:
                message = "Messages between the gateway and its decode workers keep being lost or damaged."
                self._fail(sequence.generation, ApiError(503, message, code="messages_lost"))
        self._placement.place(*(sequence.generation for sequence in sequences))

    def _fail(self, generation: Generation, error: ApiError) -> None:
        self._placement.withdraw(generation)
        generation.fail(error)
