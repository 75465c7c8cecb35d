"""Starts attempts on decode workers, and holds the generations that have to wait for one."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable

from baton_gateway.errors import ApiError
from baton_gateway.events import Events
from baton_gateway.fleet.attempt import RemoteAttempt
from baton_gateway.fleet.generation import Generation, PromptGroup, SequenceState
from baton_gateway.fleet.poison import PoisonRequestDetector
from baton_gateway.fleet.roster import Roster
from baton_gateway.fleet.routing import choose
from baton_gateway.fleet.worker import RemoteWorker
from baton_wire.messages import Choice, Generate, PromptChoices
from baton_wire.tokens import Token

# Large requests go out in parts, so that they hold up neither the event loop nor a worker's heartbeat.
_PART_TOKENS = 65_536
_TURN_SECONDS = 0.005
# A worker reads a part several times slower than it is written, and other requests queue behind it.
_REST_FACTOR = 20


class Placement:
    def __init__(
        self,
        roster: Roster,
        events: Events,
        suspicion: PoisonRequestDetector,
        worker_wait: float,
        fail: Callable[[Generation, ApiError], None],
    ):
        self.attempts: dict[str, RemoteAttempt] = {}
        self._roster = roster
        self._events = events
        self._suspicion = suspicion
        self._worker_wait = worker_wait
        self._fail = fail
        self._due: dict[Generation, None] = {}
        self._resting: dict[Generation, asyncio.TimerHandle] = {}  # between two parts
        self._next_turn: asyncio.Handle | None = None
        self._waiting: dict[Generation, asyncio.TimerHandle | None] = {}  # no timer behind another suspect
        self._trials: dict[RemoteWorker, Generation] = {}  # the last suspect that each worker was given

    def place(self, *generations: Generation) -> None:
        """Start every sequence that has no attempt."""
        self._due |= dict.fromkeys(generations)
        if self._next_turn is None:
            self._take_turn()

    def retry(self) -> None:
        """A worker may have room now. Small requests go first, since a suspect holds up the others."""
        self.place(*sorted(self._waiting, key=lambda generation: generation.num_context_tokens))

    def withdraw(self, generation: Generation) -> None:
        self._due.pop(generation, None)
        self._stop_resting(generation)
        self._stop_waiting(generation)
        for sequence in generation.sequences:
            self.end_attempt(sequence, cancel=True)
        self.end_trial(generation)

    def end_trial(self, generation: Generation) -> None:
        if generation in self._trials.values():
            self._trials = {
                worker: other for worker, other in self._trials.items() if other is not generation
            }
            asyncio.get_running_loop().call_soon(self.retry)

    def end_attempt(self, sequence: SequenceState, *, cancel: bool) -> None:
        if sequence.attempt_id:
            self.attempts.pop(sequence.attempt_id).end(cancel=cancel)

    def unavailable(self, fingerprint: str | None) -> ApiError:
        which = f" with the fingerprint {fingerprint}, which this answer needs," if fingerprint else ""
        message = (
            f"No decode worker{which} could take the request within {self._worker_wait:g} s. See /status."
        )
        return ApiError(503, message, code="no_decode_worker")

    def _take_turn(self) -> None:
        deadline = time.monotonic() + _TURN_SECONDS
        while self._due and time.monotonic() < deadline:
            generation = next(iter(self._due))
            del self._due[generation]
            if not (generation.error or generation.is_paused):
                self._place_part(generation)
        self._next_turn = asyncio.get_running_loop().call_soon(self._take_turn) if self._due else None

    def _place_part(self, generation: Generation) -> None:
        self._stop_resting(generation)
        started, loop = time.thread_time(), asyncio.get_running_loop()
        if not generation.has_begun:
            generation.fingerprint = generation.pinned_fingerprint or self._roster.served_fingerprint
            generation.is_accepted = False
        orders: defaultdict[RemoteWorker, list[PromptChoices]] = defaultdict(list)
        tokens, unfit, held, more = 0, False, False, False
        for group in generation.groups:
            if not (sequences := group.startable_sequences()):
                continue
            if more := tokens >= _PART_TOKENS:
                break
            fit = self._fit_workers(generation, group)
            if not (free := self._free_workers(generation, fit)):
                unfit, held = unfit or not fit, True
                continue
            decode = choose(free, group.prefix_keys)
            if self._suspicion.suspects(generation):
                self._trials[decode] = generation
            if choices := [choice for one in sequences if (choice := self._start(one, decode))]:
                orders[decode].append(PromptChoices(group.prompt, group.max_tokens, choices, group.ordinal))
                tokens += len(group.prompt) + sum(len(choice.output) for choice in choices)
        for decode, prompts in orders.items():
            decode.send(
                Generate(generation.request_id, prompts, generation.sampling, generation.cache_key.salt)
            )
        if more:
            rest = _REST_FACTOR * (time.thread_time() - started)
            self._resting[generation] = loop.call_later(rest, self.place, generation)
        if not unfit:
            self._stop_waiting(generation)
            if held:
                self._waiting[generation] = None
        elif self._waiting.get(generation) is None:
            error = self.unavailable(
                generation.fingerprint if generation.has_begun else generation.pinned_fingerprint
            )
            self._waiting[generation] = loop.call_later(self._worker_wait, self._fail, generation, error)

    def _fit_workers(self, generation: Generation, group: PromptGroup) -> list[RemoteWorker]:
        """An answer that has begun needs its fingerprint, so it takes a draining worker if it has to."""
        alive = [
            worker
            for worker in self._roster
            if worker.role == "decode"
            and worker.heartbeat
            and worker.fingerprint == generation.fingerprint
            and worker.heartbeat.context_limit >= group.max_length
        ]
        if ready := [worker for worker in alive if worker.is_ready]:
            return ready
        return alive if generation.has_begun else []

    def _free_workers(self, generation: Generation, workers: list[RemoteWorker]) -> list[RemoteWorker]:
        """A suspect keeps to one worker, which runs no other suspect."""
        if not self._suspicion.suspects(generation):
            return workers
        own = [worker for worker in workers if self._trials.get(worker) is generation]
        return own or [worker for worker in workers if worker not in self._trials]

    def _start(self, sequence: SequenceState, decode: RemoteWorker) -> Choice | None:
        if sequence.next_index == sequence.group.max_length:  # an echo with nothing to score or to generate
            sequence.is_done = sequence.generation.has_first_token = True
            last = Token("", len(sequence.prompt) - 1, sequence.prompt[-1], finish="length")
            sequence.generation.deliver(sequence, last)
            return None
        choice = sequence.begin_attempt()
        self.attempts[choice.attempt] = RemoteAttempt(choice.attempt, sequence, decode)
        self._events.placed(sequence, decode.address)
        if sequence.is_interrupted:
            sequence.is_interrupted = False
            self._events.resumed(sequence, decode.address)
        return choice

    def _stop_resting(self, generation: Generation) -> None:
        if timer := self._resting.pop(generation, None):
            timer.cancel()

    def _stop_waiting(self, generation: Generation) -> None:
        if timer := self._waiting.pop(generation, None):
            timer.cancel()
