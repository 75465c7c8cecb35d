"""Starts attempts on decode workers, and queues the generations that no worker can take yet."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable

from baton_gateway.errors import ApiError
from baton_gateway.events import Events
from baton_gateway.fleet.attempt import RemoteAttempt
from baton_gateway.fleet.generation import Generation, PromptGroup, SequenceState, wake_readers
from baton_gateway.fleet.poison import PoisonRequestDetector
from baton_gateway.fleet.roster import Roster
from baton_gateway.fleet.worker import RemoteWorker, choose_worker
from baton_wire.messages import Choice, Generate, PromptChoices
from baton_wire.tokens import Token

# A large request is sent in parts, so that it stalls neither the event loop nor a worker's heartbeat.
_PART_TOKENS = 65_536
_TIME_SLICE_SECONDS = 0.005
# The pause after a part, as a multiple of the time it took to send. A worker reads it far more slowly.
_PAUSE_FACTOR = 20

_Timers = dict[Generation, asyncio.TimerHandle | None]


def _cancel_timer(timers: _Timers, generation: Generation) -> None:
    if timer := timers.pop(generation, None):
        timer.cancel()


class Placement:
    def __init__(
        self,
        roster: Roster,
        events: Events,
        poison: PoisonRequestDetector,
        worker_wait: float,
        fail: Callable[[Generation, ApiError], None],
    ):
        self.attempts: dict[str, RemoteAttempt] = {}
        self._roster = roster
        self._events = events
        self._poison = poison
        self._worker_wait = worker_wait
        self._fail = fail
        self._pending: dict[Generation, None] = {}
        self._between_parts: _Timers = {}
        self._next_slice: asyncio.Handle | None = None
        # A generation that only waits for another suspect's trial has no timeout.
        self._waiting: _Timers = {}
        self._trials: dict[RemoteWorker, Generation] = {}  # the poison suspect that each worker is running

    def place(self, *generations: Generation) -> None:
        """Start an attempt for every unfinished sequence that has none."""
        self._pending |= dict.fromkeys(generations)
        if self._next_slice is None:
            self._place_pending()

    def retry(self) -> None:
        """Place the waiting generations again, the smallest first, because a suspect blocks the others."""
        self.place(*sorted(self._waiting, key=lambda generation: generation.num_context_tokens))

    def withdraw(self, generation: Generation) -> None:
        self._pending.pop(generation, None)
        _cancel_timer(self._between_parts, generation)
        _cancel_timer(self._waiting, generation)
        for sequence in generation.sequences:
            self.end_attempt(sequence, cancel=True)
        self.end_trial(generation)

    def end_trial(self, generation: Generation) -> None:
        if generation in self._trials.values():
            self._trials = {worker: each for worker, each in self._trials.items() if each is not generation}
            asyncio.get_running_loop().call_soon(self.retry)

    def end_attempt(self, sequence: SequenceState, *, cancel: bool, error: str | None = None) -> None:
        if sequence.attempt_id:
            self.attempts.pop(sequence.attempt_id).end(cancel=cancel, error=error)

    def no_worker_error(self, fingerprint: str | None) -> ApiError:
        which = f" with the fingerprint {fingerprint}, which this answer needs," if fingerprint else ""
        message = (
            f"No decode worker{which} could take the request within {self._worker_wait:g} s. See /status."
        )
        return ApiError(503, message, code="no_decode_worker")

    def _place_pending(self) -> None:
        deadline, loop = time.monotonic() + _TIME_SLICE_SECONDS, asyncio.get_running_loop()
        while self._pending and time.monotonic() < deadline:
            generation = next(iter(self._pending))
            del self._pending[generation]
            if not (generation.error or generation.is_paused):
                self._place_part(generation)
        self._next_slice = loop.call_soon(self._place_pending) if self._pending else None

    def _place_part(self, generation: Generation) -> None:
        _cancel_timer(self._between_parts, generation)
        started, loop = time.thread_time(), asyncio.get_running_loop()
        if not generation.has_begun:
            generation.fingerprint = generation.pinned_fingerprint or self._roster.served_fingerprint
            generation.is_accepted = False
        by_worker: defaultdict[RemoteWorker, list[PromptChoices]] = defaultdict(list)
        num_tokens, lacks_worker, is_blocked, has_more = 0, False, False, False
        for group in generation.groups:
            if not (sequences := group.startable_sequences()):
                continue
            if has_more := num_tokens >= _PART_TOKENS:
                break
            eligible = self._eligible_workers(generation, group)
            if not (free := self._free_workers(generation, eligible)):
                lacks_worker, is_blocked = lacks_worker or not eligible, True
                continue
            decode = choose_worker(free, group.prefix_keys)
            if self._poison.is_suspect(generation):
                self._trials[decode] = generation
            if choices := [choice for each in sequences if (choice := self._start_attempt(each, decode))]:
                by_worker[decode].append(
                    PromptChoices(group.prompt, group.max_tokens, choices, group.ordinal, generation.images)
                )
                num_tokens += len(group.prompt) + sum(len(choice.output) for choice in choices)
        for decode, prompts in by_worker.items():
            message = Generate(
                generation.request_id,
                prompts,
                generation.sampling,
                generation.cache_key.salt,
                generation.scheduling,
                generation.fingerprint or "",
                generation.cache_key.adapter,
            )
            decode.send(message)
        if has_more:
            pause = _PAUSE_FACTOR * (time.thread_time() - started)
            self._between_parts[generation] = loop.call_later(pause, self.place, generation)
        if not lacks_worker:
            _cancel_timer(self._waiting, generation)
            if is_blocked:
                self._waiting[generation] = None
        elif self._waiting.get(generation) is None:
            needed = generation.fingerprint if generation.has_begun else generation.pinned_fingerprint
            error = self.no_worker_error(needed)
            self._waiting[generation] = loop.call_later(self._worker_wait, self._fail, generation, error)

    def _eligible_workers(self, generation: Generation, group: PromptGroup) -> list[RemoteWorker]:
        """Return the workers that can run a group. One that has begun falls back to draining workers."""
        alive = [
            worker
            for worker in self._roster
            if worker.role == "decode"
            and worker.heartbeat
            and worker.can_run(generation.fingerprint, generation.cache_key.adapter)
            and worker.heartbeat.context_limit >= group.max_length
        ]
        if ready := [worker for worker in alive if worker.is_ready]:
            return ready
        return alive if generation.has_begun else []

    def _free_workers(self, generation: Generation, workers: list[RemoteWorker]) -> list[RemoteWorker]:
        """Keep a suspect on one worker, which runs no other suspect."""
        if not self._poison.is_suspect(generation):
            return workers
        assigned = [worker for worker in workers if self._trials.get(worker) is generation]
        return assigned or [worker for worker in workers if worker not in self._trials]

    def _start_attempt(self, sequence: SequenceState, decode: RemoteWorker) -> Choice | None:
        if sequence.next_index == sequence.group.max_length:  # an echo with nothing to score or generate
            sequence.is_done = sequence.generation.has_first_token = True
            last = Token("", len(sequence.prompt) - 1, sequence.prompt[-1], finish="length")
            sequence.generation.unread_tokens.append((sequence, last))
            wake_readers([sequence.generation])
            return None
        choice = sequence.begin_attempt()
        self.attempts[choice.attempt] = RemoteAttempt(choice.attempt, sequence, decode)
        self._events.on_placed(sequence, decode.address)
        if sequence.is_interrupted:
            sequence.is_interrupted = False
            self._events.on_resumed(sequence, decode.address)
        return choice
