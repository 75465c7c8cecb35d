"""The worker that a process runs. It hands each request to the engine of its version, with its adapter.

Where memory allows, old and new weights run side by side. On a GPU, whose pool takes the whole card, and with
ranks, they take turns: requests for the new weights wait here until those on the old ones have finished.
"""

import math
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple, Protocol

from baton_engine.adapters.adapter import Adapter
from baton_engine.engine import Engine
from baton_wire.codec import Message
from baton_wire.messages import (
    Abandon,
    Blocks,
    Cancel,
    Failed,
    Generate,
    Offer,
    Ping,
    Prefill,
    Reset,
    Role,
    Warm,
)
from baton_wire.versions.messages import Fetch, Holdings, Piece, Room
from baton_wire.versions.mirror import Mirror
from baton_wire.versions.store import Copy, Store
from baton_worker.versions.engines import EngineLoader, LoadedVersions
from baton_worker.versions.library import Library, VersionReader
from baton_worker.worker import BaseWorker, Worker, WorkerHost, WorkerState

_NO_PAYLOAD = memoryview(b"")


class ModelSource(VersionReader, EngineLoader, Protocol):
    store: Store
    room: Room

    def load_first(self, cleanup: ExitStack) -> tuple[Copy | None, Engine]:
        """Load the weights to start on. They are the original ones, unless a restart follows an update."""


class _Waiting(NamedTuple):
    gateway: bytes
    message: Generate
    adapter: Adapter | None


class VersionedWorker(Worker):
    def __init__(
        self, role: Role, source: ModelSource, host: WorkerHost, new_worker: Callable[[Engine], BaseWorker]
    ) -> None:
        super().__init__(role)
        self._host = host
        copy, engine = source.load_first(cleanup := ExitStack())
        self._room = source.room
        self._loaded = LoadedVersions(source, lambda engine: new_worker(engine).under(self), self._on_change)
        self._loaded.add(engine, cleanup)
        self._workers = self._loaded.workers
        self._last_state = self._workers[engine.fingerprint_digest].state()
        self._outbox: deque[tuple[bytes | None, Fetch | Piece]] = deque()  # filled by the mirror's threads
        self._mirror = Mirror(source.store, lambda fetch: self._queue(None, fetch), self._on_change)
        self._library = Library(source, self._mirror, self._room.takes_updates, self._on_change)
        self._library.start_with(copy, engine.fingerprint)
        self._waiting: list[_Waiting] = []
        self._holdings = self._current_holdings()
        self._has_changed = False
        self._owes_reset = False

    # What the main loop calls

    def receive(self, peer: bytes, message: Message, payload: memoryview) -> None:
        match message:
            case Ping(wants=wants):
                if wants:
                    self._library.on_wants(peer, wants)
            case Fetch() | Piece():
                self._mirror.receive(message, lambda piece: self._queue(peer, piece))
            case Generate() if self.role == "decode":
                self._accept(peer, message)
            case Prefill() | Warm() if self.role == "prefill":
                self._start_prefill(peer, message)
            case Offer() | Blocks():
                transfer, workers = message.metadata.position.transfer, list(self._workers.values())
                for worker in [each for each in workers if each.awaits(transfer)] or workers[-1:]:
                    worker.receive(peer, message, payload)
            case _:
                if isinstance(message, Cancel) and self._waiting:
                    self._cancel_waiting(message.attempt)
                self._owes_reset |= isinstance(message, Reset) and not self._workers
                for worker in self._workers.values():
                    worker.receive(peer, message, payload)

    def drop_requests_of(self, gateway: bytes) -> None:
        self._waiting = [each for each in self._waiting if each.gateway != gateway]
        for worker in self._workers.values():
            worker.drop_requests_of(gateway)

    def on_session_end(self, gateway: bytes) -> None:
        self._library.wants.pop(gateway, None)
        self._on_change()

    def has_requests(self) -> bool:
        return bool(self._waiting) or any(worker.has_requests() for worker in self._workers.values())

    def check_timeouts(self) -> None:
        for worker in self._workers.values():
            worker.check_timeouts()

    def poll(self) -> bool:
        while self._outbox:
            gateway, message = self._outbox.popleft()
            if isinstance(message, Fetch):
                sources = (key for key, wants in self._library.wants.items() if message.copy in wants.copies)
                gateway = next(sources, None)
            if gateway is not None:
                self._host.send(gateway, message)
        if not self._has_changed:
            return False
        self._has_changed = False
        self._library.update()
        previous, self._holdings = self._holdings, self._current_holdings()
        return self._holdings != previous

    def step(self) -> float:
        library, num_loaded = self._library, len(self._workers)
        if self._waiting:
            self._start_waiting()
        needed = [each.message.fingerprint for each in self._waiting[:1]]
        needed += filter(None, (library.current, *library.upcoming))
        self._loaded.arrange(needed, library, self._room.max_loaded)
        if len(self._workers) != num_loaded:
            self._on_change()
            if self._owes_reset and self._workers:  # the disk cache outlives the engines
                self._owes_reset = False
                self.receive(b"", Reset(), _NO_PAYLOAD)
        idle_seconds = math.inf
        for worker in self._workers.values():
            was_busy = worker.has_requests()
            idle_seconds = min(idle_seconds, worker.step())
            if was_busy and not worker.has_requests():
                idle_seconds = 0  # it may now make room
            if len(self._workers) > 1:
                worker.engine.runner.on_idle()  # or its claim on the cores would halve the others' share
        return idle_seconds

    def state(self) -> WorkerState:
        """Add up the engines' figures. The limits and the fingerprint are those that new requests get."""
        states = [worker.state() for worker in self._workers.values()]
        self._last_state = states[-1] if states else self._last_state
        counters = Counter(self._loaded.past_counters)
        for state in states:
            counters.update(state.counters)
        current = self._library.fingerprints.get(self._library.current or "")
        return self._last_state._replace(
            fingerprint=current or self._last_state.fingerprint,
            steps=self._loaded.past_steps + sum(state.steps for state in states),
            running=sum(state.running for state in states),
            waiting=sum(state.waiting for state in states) + sum(map(len, map(_attempts, self._waiting))),
            blocks_in_use=sum(state.blocks_in_use for state in states),
            counters=dict(counters),
            unreachable=tuple({address: None for state in states for address in state.unreachable}),
            holdings=self._holdings,
        )

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        self._mirror.close()

    # What other threads call

    def _on_change(self) -> None:
        self._has_changed = True
        self._host.wake()

    def _queue(self, gateway: bytes | None, message: Fetch | Piece) -> None:
        self._outbox.append((gateway, message))
        self._host.wake()

    # Requests

    def _accept(self, gateway: bytes, message: Generate) -> None:
        if not message.fingerprint:
            message = replace(message, fingerprint=self._library.current or "")
        waiting = _Waiting(gateway, message, self._library.adapters.get(message.adapter))
        if message.adapter and not waiting.adapter:
            self._turn_away(waiting)
        else:
            self._waiting.append(waiting)
            self._start_waiting()

    def _start_waiting(self) -> None:
        """Start the requests whose weights are loaded. Where versions take turns, the oldest request's go."""
        everyone, self._waiting = self._waiting, []
        turn = everyone[0].message.fingerprint
        for each in everyone:
            fingerprint = each.message.fingerprint
            if fingerprint in self._workers and (fingerprint == turn or self._room.max_loaded > 1):
                self._workers[fingerprint].receive(each.gateway, each.message, _NO_PAYLOAD, each.adapter)
            elif fingerprint in self._library.ready.values():
                self._waiting.append(each)
            else:
                self._turn_away(each)

    def _turn_away(self, waiting: _Waiting) -> None:
        for attempt in _attempts(waiting):
            reason = "The worker no longer has the weights or the adapter that this request needs."
            self._host.send(waiting.gateway, Failed(attempt, "version_unavailable", reason))

    def _cancel_waiting(self, attempt: str) -> None:
        for waiting in self._waiting:
            for prompt in waiting.message.prompts:
                prompt.choices[:] = [choice for choice in prompt.choices if choice.attempt != attempt]
        self._waiting = [each for each in self._waiting if _attempts(each)]

    def _start_prefill(self, gateway: bytes, order: Prefill | Warm) -> None:
        """A prefill never waits for its weights, since decode can compute the KV itself."""
        worker, adapter = self._workers.get(order.fingerprint), self._library.adapters.get(order.adapter)
        if worker is None and order.fingerprint not in self._library.fingerprints:
            worker = next(iter(self._workers.values()), None)  # it makes an offer, which decode judges
        elif order.adapter and not adapter:
            worker = None
        if worker:
            worker.receive(gateway, order, _NO_PAYLOAD, adapter)
        elif isinstance(order, Prefill):
            self._host.send(gateway, Abandon(order.attempt, order.transfer))

    def _current_holdings(self) -> Holdings:
        library = self._library
        return Holdings(
            catalog=library.catalog,
            ready=dict(library.ready),
            refused=dict(library.refused),
            loaded=frozenset(self._workers),
            copies=self._mirror.held,
            room=self._room,
        )


def _attempts(waiting: _Waiting) -> list[str]:
    return [choice.attempt for prompt in waiting.message.prompts for choice in prompt.choices]
