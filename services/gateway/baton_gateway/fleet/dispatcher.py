"""Runs generations on decode workers, and moves them when a worker is lost."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

from baton_gateway.errors import ApiError
from baton_gateway.events import Events
from baton_gateway.fleet.attempt import Attempt
from baton_gateway.fleet.generation import Generation, Sequence
from baton_gateway.fleet.roster import Roster
from baton_gateway.fleet.routing import choose
from baton_gateway.fleet.worker import Worker
from baton_wire.messages import Abandon, Entered, Failed, Judged, Message, Nearing, Need, Token, Tokens

log = logging.getLogger(__name__)

MAX_FAILOVERS = 3
MAX_UNREAD_TOKENS = 4096  # beyond this a generation is paused until its client reads again

_STATUS = {"invalid_request": 400, "kv_mismatch": 409, "not_finite": 500}


@dataclass(frozen=True)
class Capacity:
    """What every ready decode worker can take."""

    context_limit: int
    vocab_size: int


class Dispatcher:
    def __init__(self, roster: Roster, events: Events, worker_wait: float):
        self.roster = roster
        self.capacity: Capacity | None = None  # the last one known
        self._events = events
        self._worker_wait = worker_wait
        self._capacity_known = asyncio.Event()
        self._generations: set[Generation] = set()
        self._attempts: dict[str, Attempt] = {}
        self._waiting: dict[Generation, asyncio.TimerHandle] = {}  # for a worker, in arrival order

    async def wait_for_capacity(self) -> Capacity:
        if self.capacity is None:
            try:
                await asyncio.wait_for(self._capacity_known.wait(), self._worker_wait)
            except TimeoutError:
                raise self._unavailable(None) from None
        assert self.capacity
        return self.capacity

    @contextmanager
    def running(self, generation: Generation) -> Iterator[None]:
        """Whatever still runs when the block is left is cancelled."""
        self._generations.add(generation)
        self._events.began()
        try:
            self._place(generation)
            yield
        finally:
            self._generations.discard(generation)
            self._withdraw(generation)
            self._events.ended(generation)

    async def take(self, generation: Generation) -> list[tuple[Sequence, Token]]:
        if generation.paused and not generation.unread:
            generation.paused = False
            self._place(generation)
        return await generation.take()

    def stop(self, sequence: Sequence) -> None:
        sequence.done = True
        self._end_attempt(sequence, cancel=True)

    def fail_all(self, error: ApiError) -> None:
        for generation in self._generations:
            self._fail(generation, error)

    def on_message(self, worker: Worker, message: Message) -> None:
        if isinstance(message, Tokens):
            for token in message.tokens:
                attempt = self._attempts.get(token.attempt)
                if attempt is not None and attempt.decode is worker:
                    self._take_token(attempt.sequence, token)
        elif isinstance(message, Need | Nearing | Abandon | Judged | Entered | Failed):
            if isinstance(message, Judged):
                self._events.judged(message)
            if attempt := self._attempts.get(message.attempt):
                self._steer(attempt, worker, message)
        else:
            self.on_malformed(worker, f"{type(message).__name__} is not meant for a gateway")

    def on_malformed(self, worker: Worker, problem: str) -> None:
        self._events.malformed(worker.address, problem)

    def on_state(self, worker: Worker) -> None:
        if heartbeats := [ready.heartbeat for ready in self.roster.ready("decode") if ready.heartbeat]:
            capacity = Capacity(
                min(heartbeat.context_limit for heartbeat in heartbeats),
                min(heartbeat.vocab_size for heartbeat in heartbeats),
            )
            if capacity != self.capacity:
                log.info("The context limit is %s tokens", f"{capacity.context_limit:,}")
            self.capacity = capacity
            self._capacity_known.set()
            for generation in list(self._waiting):
                self._place(generation)

    def on_lost(self, worker: Worker, drained: bool) -> None:
        if not drained:
            self._events.lost(worker.role)
        if worker.role == "prefill":
            for attempt in self._attempts.values():
                attempt.lose_prefill(worker)
        else:
            self._fail_over([one.sequence for one in self._attempts.values() if one.decode is worker])
            self.on_state(worker)

    def _take_token(self, sequence: Sequence, token: Token) -> None:
        if token.index != sequence.next_index:
            if token.index > sequence.next_index:  # one was lost on the way
                self._fail_over([sequence])
            return
        generation = sequence.generation
        sequence.next_index += 1
        if token.index >= len(sequence.prompt):
            sequence.output.append(token.id)
            self._events.generated(sequence)
        if token.cached_tokens and sequence.attempts == 1:
            sequence.cached_tokens = token.cached_tokens
        if not generation.started:
            generation.started = True
            self._events.first_token(sequence)
        generation.deliver(sequence, token)
        if token.finish:
            sequence.done = True
            self._end_attempt(sequence, cancel=False)
        if len(generation.unread) > MAX_UNREAD_TOKENS and not generation.is_being_read:
            generation.paused = True
            self._withdraw(generation)

    def _steer(self, attempt: Attempt, worker: Worker, message: Message) -> None:
        match message:
            case Need():
                prefill = attempt.start_transfer(message, self.roster.ready("prefill"))
                self._events.needed(attempt.sequence, message, prefill.address if prefill else None)
            case Nearing():
                attempt.warm(message, self.roster.ready("prefill"))
            case Entered():
                attempt.enter(message.phase, worker)
            case Abandon():
                attempt.relay(message, worker)
            case Judged(verdict="accepted"):
                attempt.end_transfer(message.transfer)
            case Judged():
                attempt.relay(Abandon(attempt.id, message.transfer, message.reason), worker)
            case Failed():
                self._end_attempt(attempt.sequence, cancel=False)
                error = ApiError(_STATUS[message.code], message.message, code=message.code)
                self._fail(attempt.sequence.generation, error)

    def _place(self, generation: Generation) -> None:
        """Start every sequence that has no attempt. The choices of one prompt share a worker."""
        if generation.error:
            return
        if not generation.started and not any(sequence.attempt for sequence in generation.sequences):
            generation.fingerprint = None
        idle = [sequence for sequence in generation.sequences if not (sequence.done or sequence.attempt)]
        all_placed = True
        for _, group in groupby(idle, lambda sequence: sequence.index // generation.n):
            choices = list(group)
            if candidates := self._candidates(choices[0]):
                decode = choose(candidates, choices[0].prompt, generation.salt)
                generation.fingerprint = decode.fingerprint
                for sequence in choices:
                    self._start(sequence, decode)
            else:
                all_placed = False
        if all_placed:
            self._stop_waiting(generation)
        elif generation not in self._waiting:
            self._waiting[generation] = asyncio.get_running_loop().call_later(
                self._worker_wait, self._fail, generation, self._unavailable(generation.fingerprint)
            )

    def _candidates(self, sequence: Sequence) -> list[Worker]:
        return [
            worker
            for worker in self.roster.ready("decode")
            if sequence.generation.fingerprint in (None, worker.fingerprint)
            and worker.heartbeat
            and worker.heartbeat.context_limit >= sequence.final_length
        ]

    def _start(self, sequence: Sequence, decode: Worker) -> None:
        if sequence.next_index == sequence.final_length:  # an echo with nothing to score or to generate
            sequence.done = sequence.generation.started = True
            last = Token("", len(sequence.prompt) - 1, sequence.prompt[-1], finish="length")
            sequence.generation.deliver(sequence, last)
            return
        attempt = Attempt(sequence, decode)
        self._attempts[attempt.id] = attempt
        self._events.placed(sequence, decode.address)
        if sequence.interrupted:
            sequence.interrupted = False
            self._events.resumed(sequence, decode.address)

    def _fail_over(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._end_attempt(sequence, cancel=True)
            sequence.interrupted = True
            sequence.failovers += 1
            if sequence.failovers > MAX_FAILOVERS:
                message = f"The request lost its decode worker {sequence.failovers} times, and was given up."
                self._fail(sequence.generation, ApiError(503, message, code="too_many_failovers"))
        for generation in dict.fromkeys(sequence.generation for sequence in sequences):
            self._place(generation)

    def _fail(self, generation: Generation, error: ApiError) -> None:
        self._withdraw(generation)
        generation.fail(error)

    def _withdraw(self, generation: Generation) -> None:
        self._stop_waiting(generation)
        for sequence in generation.sequences:
            self._end_attempt(sequence, cancel=True)

    def _stop_waiting(self, generation: Generation) -> None:
        if timer := self._waiting.pop(generation, None):
            timer.cancel()

    def _end_attempt(self, sequence: Sequence, *, cancel: bool) -> None:
        if sequence.attempt:
            self._attempts.pop(sequence.attempt).end(cancel=cancel)

    def _unavailable(self, fingerprint: str | None) -> ApiError:
        which = f" with the fingerprint {fingerprint}, which began this answer," if fingerprint else ""
        message = (
            f"No decode worker{which} could take the request within {self._worker_wait:g} s. See /status."
        )
        return ApiError(503, message, code="no_decode_worker")
