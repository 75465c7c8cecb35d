"""Runs requests on an encoder's workers, a few parts at a time, and sends again what a lost worker held."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from baton_gateway.errors import ApiError
from baton_gateway.fleet.dispatcher import MAX_RESENDS, Capacity
from baton_gateway.fleet.poison import MAX_FAILOVERS
from baton_gateway.fleet.roster import Roster
from baton_gateway.fleet.worker import RemoteWorker, choose_worker
from baton_gateway.pooling.encoding import Encoding, RequestPart
from baton_gateway.pooling.events import EncoderEvents
from baton_wire.codec import Message
from baton_wire.encoding import Encode, Encoded
from baton_wire.messages import Cancel, Failed

_PARTS_PER_WORKER = 2  # of one request: one to compute, and one to go on with


class _Attempt(NamedTuple):
    encoding: Encoding
    part: RequestPart
    worker: RemoteWorker


class TargetWorkers(NamedTuple):
    """The workers that a request is prepared for."""

    fingerprint: str
    max_length: int


class EncoderDispatcher:
    def __init__(self, roster: Roster, events: EncoderEvents, worker_wait: float):
        self.roster = roster
        self.capacity: Capacity | None = None  # stays at its last value while no worker is ready
        self._events = events
        self._worker_wait = worker_wait
        self._fleet_changed = asyncio.Event()
        self._attempts: dict[str, _Attempt] = {}
        self._encodings: dict[Encoding, asyncio.TimerHandle | None] = {}  # a timer while it has no worker

    async def wait_for_worker(self, pinned_fingerprint: str | None) -> TargetWorkers:
        if target := self._target(pinned_fingerprint):
            return target
        try:
            with self._events.awaiting_first_worker():
                async with asyncio.timeout(self._worker_wait):
                    while not (target := self._target(pinned_fingerprint)):
                        await self._fleet_changed.wait()
        except TimeoutError:
            self._events.count_outcome("failed")
            raise self._no_worker_error(pinned_fingerprint) from None
        return target

    async def run(self, encoding: Encoding, headers: Mapping[str, str]) -> None:
        """Return once every row has come. If the caller is cancelled, so are the workers' parts."""
        self._encodings[encoding] = None
        with self._events.running(encoding, headers):
            try:
                self._send_parts(encoding)
                await encoding.has_ended.wait()
            finally:
                self._withdraw(encoding)
        if encoding.error:
            raise encoding.error

    def fail_all(self, error: ApiError) -> None:
        for encoding in list(self._encodings):
            self._fail(encoding, error)

    # What the roster calls

    def on_message(self, worker: RemoteWorker, message: Message) -> None:
        if not isinstance(message, Encoded | Failed):
            self.on_malformed(worker, f"{type(message).__name__} is not an encoder's answer")
        elif (attempt := self._attempts.get(message.attempt)) and attempt.worker is worker:
            self._end_attempt(message.attempt)
            if isinstance(message, Failed):
                self._fail(attempt.encoding, ApiError(500, message.message, code=message.code))
                return
            try:
                attempt.encoding.fill(attempt.part, message.rows)
            except ValueError:
                problem = f"The worker at {worker.address} gave rows of another size than the model's."
                self._fail(attempt.encoding, ApiError(500, problem, code="step_failed"))
            self._send_parts(attempt.encoding)

    def on_malformed(self, worker: RemoteWorker, problem: str) -> None:
        self._events.on_malformed(worker.address, problem)

    def on_state(self, worker: RemoteWorker) -> None:
        self._follow_fleet()

    def on_tick(self) -> None:
        previous = self.roster.served_fingerprint
        self.roster.choose_fingerprint()
        if previous != self.roster.served_fingerprint:
            self._follow_fleet()

    def on_gap(self, worker: RemoteWorker) -> None:
        message = "Messages between the gateway and the model's workers keep being lost or damaged."
        self._resend(worker, MAX_RESENDS, ApiError(503, message, code="messages_lost"))

    def on_lost(self, worker: RemoteWorker, has_failed: bool) -> None:
        if has_failed:
            self._events.on_lost(worker.role)
        message = f"The request lost its worker {MAX_FAILOVERS + 1} times in a row, and was given up."
        self._resend(worker, MAX_FAILOVERS, ApiError(503, message, code="too_many_failovers"))
        self._follow_fleet()

    def on_restart(self, worker: RemoteWorker) -> None:
        self._events.on_restarted(worker.role)

    def on_dead_link(self, prefill: RemoteWorker) -> None:
        """An encoder's worker has no links to other workers."""

    # Parts

    def _target(self, pinned_fingerprint: str | None) -> TargetWorkers | None:
        wanted = pinned_fingerprint or self.roster.served_fingerprint
        for worker in self.roster.ready("prefill"):
            if wanted and worker.heartbeat and worker.fingerprint == wanted:
                return TargetWorkers(wanted, worker.heartbeat.context_limit)
        return None

    def _follow_fleet(self) -> None:
        self.roster.choose_fingerprint()
        for worker in self.roster.ready("prefill"):
            if (beat := worker.heartbeat) and not self.roster.is_standby(worker):
                self.capacity = Capacity(beat.context_limit, beat.vocab_size, beat.context_bound)
        self._fleet_changed.set()
        self._fleet_changed.clear()
        for encoding in list(self._encodings):
            self._send_parts(encoding)

    def _send_parts(self, encoding: Encoding) -> None:
        if not encoding.unsent or encoding not in self._encodings:
            return
        alive = [worker for worker in self.roster if worker.fingerprint == encoding.fingerprint]
        workers = [worker for worker in alive if worker.is_ready] or alive  # a draining one finishes requests
        timer = self._encodings[encoding]
        if workers and timer:
            timer.cancel()
            self._encodings[encoding] = None
        elif not (workers or timer):
            error, loop = self._no_worker_error(encoding.fingerprint), asyncio.get_running_loop()
            self._encodings[encoding] = loop.call_later(self._worker_wait, self._fail, encoding, error)
        while encoding.unsent and (
            free := [each for each in workers if len(each.assigned & encoding.attempts) < _PARTS_PER_WORKER]
        ):
            self._start_attempt(encoding, encoding.unsent.popleft(), choose_worker(free, []))

    def _start_attempt(self, encoding: Encoding, part: RequestPart, worker: RemoteWorker) -> None:
        encoding.num_attempts += 1
        name = f"{encoding.request_id}.{encoding.num_attempts}"
        self._attempts[name] = _Attempt(encoding, part, worker)
        encoding.attempts.add(name)
        encoding.worker_addresses[str(worker.address)] = None
        worker.assigned.add(name)
        worker.send(Encode(name, part.sequences, encoding.num_tokens, encoding.scheduling))

    def _end_attempt(self, name: str, *, cancel: bool = False) -> _Attempt:
        attempt = self._attempts.pop(name)
        attempt.encoding.attempts.discard(name)
        attempt.worker.assigned.discard(name)
        if cancel:
            attempt.worker.send(Cancel(name))
        return attempt

    def _resend(self, worker: RemoteWorker, max_losses: int, error: ApiError) -> None:
        attempts = [self._end_attempt(name, cancel=True) for name in list(worker.assigned)]
        for attempt in attempts:
            attempt.encoding.unsent.appendleft(attempt.part)
        for encoding in dict.fromkeys(attempt.encoding for attempt in attempts):
            encoding.losses[error.code] += 1
            if encoding.losses[error.code] > max_losses:
                self._fail(encoding, error)
            else:
                self._events.on_parts_lost(encoding, worker.address)
                self._send_parts(encoding)

    def _withdraw(self, encoding: Encoding) -> None:
        if timer := self._encodings.pop(encoding, None):
            timer.cancel()
        for name in list(encoding.attempts):
            self._end_attempt(name, cancel=True)

    def _fail(self, encoding: Encoding, error: ApiError) -> None:
        self._withdraw(encoding)
        encoding.error = error
        encoding.has_ended.set()

    def _no_worker_error(self, fingerprint: str | None) -> ApiError:
        which = f" with the fingerprint {fingerprint}" if fingerprint else ""
        message = f"No worker of this model{which} could take the request within {self._worker_wait:g} s."
        return ApiError(503, f"{message} See /status.", code="no_prefill_worker")
