"""What prefill and decode workers have in common, and what they need from the code that runs them."""

import contextlib
import platform
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Protocol

from baton_engine.engine import Engine, StepHooks
from baton_wire.codec import Message
from baton_wire.messages import Role
from baton_wire.metadata import digest


@cache
def host_id() -> str:
    """Identify this machine by its boot id, which its containers share. Their host names differ."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return digest(boot.read_text() if boot.exists() else platform.node())


class WorkerHost(Protocol):
    """Where a worker's messages go: to an `Endpoint`, or to `baton.LLM`, which has no socket."""

    def send(self, gateway: bytes, message: Message) -> None: ...

    def wake(self, *_: object) -> None: ...


class BaseWorker(StepHooks, ABC):
    def __init__(self, role: Role, engine: Engine) -> None:
        self.role = role
        self.engine = engine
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

    def unreachable_workers(self) -> tuple[str, ...]:
        return ()

    def close(self) -> None:
        self.engine.close()
