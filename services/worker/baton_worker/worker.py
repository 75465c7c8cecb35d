"""What prefill and decode workers have in common, and what they need from the code that runs them."""

import contextlib
import platform
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from baton_engine.adapters.adapter import Adapter
from baton_engine.engine import Engine
from baton_engine.hooks import StepHooks
from baton_wire.codec import Message
from baton_wire.messages import ContextBound, Role
from baton_wire.metadata import Fingerprint, digest
from baton_wire.versions.messages import Holdings


@cache
def host_id() -> str:
    """Identify this machine by its boot id, which its containers share. Their host names differ."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return digest(boot.read_text() if boot.exists() else platform.node())


class WorkerHost(Protocol):
    """Where a worker's messages go: to an `Endpoint`, or to `baton.LLM`, which has no socket."""

    def send(self, gateway: bytes, message: Message) -> None: ...

    def wake(self, *_: object) -> None: ...


class WorkerState(NamedTuple):
    """The fields of a heartbeat that come from the worker, and not from its socket."""

    fingerprint: Fingerprint
    context_limit: int
    context_bound: ContextBound
    vocab_size: int
    steps: int
    running: int
    waiting: int
    blocks_in_use: int
    blocks_total: int
    counters: dict[str, int]
    device: str
    ranks: int
    unreachable: tuple[str, ...]
    holdings: Holdings | None = None


class Worker(ABC):
    """What the main loop and the endpoint drive."""

    def __init__(self, role: Role) -> None:
        self.role = role
        # The thread that steps the engine holds this, except while a step computes.
        self.lock = threading.Lock()
        self.lock.acquire()

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()

    @abstractmethod
    def receive(self, peer: bytes, message: Message, payload: memoryview) -> None: ...

    @abstractmethod
    def drop_requests_of(self, gateway: bytes) -> None: ...

    @abstractmethod
    def has_requests(self) -> bool: ...

    @abstractmethod
    def check_timeouts(self) -> None:
        """Check on the peers of KV transfers. It is called before each round of heartbeats."""

    @abstractmethod
    def step(self) -> float:
        """Step the engine and send the results. Return how many seconds the next call can wait."""

    @abstractmethod
    def state(self) -> WorkerState: ...

    @abstractmethod
    def close(self) -> None: ...

    def poll(self) -> bool:
        """Take in what other threads have done. Return whether gateways should hear of it at once."""
        return False

    def on_session_end(self, gateway: bytes) -> None:  # noqa: B027 (few workers keep more than requests)
        """Forget a gateway, whose requests have been dropped."""


class BaseWorker(Worker, StepHooks):
    """A worker with one engine, and so one version of the weights."""

    def __init__(self, role: Role, engine: Engine) -> None:
        super().__init__(role)
        self.engine = engine

    def under(self, outer: Worker) -> Self:
        """Make this a part of another worker, whose lock it then releases while it computes."""
        self.lock = outer.lock
        return self

    @abstractmethod
    def receive(
        self, peer: bytes, message: Message, payload: memoryview, adapter: Adapter | None = None
    ) -> None:
        """Handle a message. `adapter` is the one that the message names."""

    def awaits(self, transfer: str) -> bool:
        return False

    def unreachable_workers(self) -> tuple[str, ...]:
        return ()

    def state(self) -> WorkerState:
        engine, stats = self.engine, self.engine.stats()
        return WorkerState(
            fingerprint=engine.fingerprint,
            context_limit=engine.spec.context_limit,
            context_bound=engine.spec.context_bound,
            vocab_size=engine.spec.config.vocabulary,
            steps=stats.num_steps,
            running=stats.num_running,
            waiting=stats.num_waiting,
            blocks_in_use=stats.num_blocks_in_use,
            blocks_total=engine.spec.blocks,
            counters=engine.counters,
            device=engine.runner.device,
            ranks=engine.spec.ranks,
            unreachable=self.unreachable_workers(),
        )

    def close_sockets(self) -> None:
        """Close the worker's own connections. Unlike the rest of `close`, this never waits."""

    def close(self) -> None:
        self.close_sockets()
        self.engine.close()
