"""Keeps a gateway and its workers running, and stops them in order."""

import logging
import signal
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

import zmq

from baton.serve.children import Child
from baton_config.settings import StartupError, TransportSettings
from baton_engine.loading import restart
from baton_wire import codec, sockets
from baton_wire.messages import SILENCE_SECONDS, Heartbeat, Ping
from baton_wire.versions.messages import Catalog

log = logging.getLogger(__name__)

# Time is counted in the supervisor's own ticks, so a suspended machine makes no worker look frozen.
_TICK_SECONDS = 0.25
_POLL_SECONDS = 0.05  # while starting and stopping
_FROZEN_TICKS = round(2.5 * SILENCE_SECONDS / _TICK_SECONDS)  # long after gateways have failed over
_MAX_BACKOFF_TICKS = round(30 / _TICK_SECONDS)
_WORKER_EXIT_SECONDS = 3.0


class SupervisedWorker:
    """A worker process that the supervisor pings, as a gateway would, and restarts if it dies or freezes."""

    def __init__(self, child: Child, address: sockets.Address, transport: TransportSettings) -> None:
        self.child = child
        self.heartbeat: Heartbeat | None = None  # the latest from the current process
        self._connect = partial(sockets.connect, zmq.Context.instance(), address, transport, backlog=1)
        self._socket = self._connect()
        self.catalog = Catalog()  # the latest from any of its processes
        self._first_fingerprint = ""
        self._silent_ticks = 0
        self._failed_starts = 0
        self._ticks_to_restart: int | None = None

    def ping(self) -> None:
        self._silent_ticks += 1
        while self._socket.poll(0):
            if isinstance(message := codec.decode(self._socket.recv_multipart()), Heartbeat):
                self.heartbeat, self._silent_ticks, self._failed_starts = message, 0, 0
                self._first_fingerprint = self._first_fingerprint or message.fingerprint.digest
                self.catalog = max(self.catalog, message.holdings.catalog if message.holdings else Catalog())
        if self._socket.poll(0, zmq.POLLOUT):
            self._socket.send_multipart(codec.encode(Ping()), zmq.NOBLOCK)

    def keep_alive(self, weights: str) -> None:
        """Ping the worker, kill it if it is frozen, and restart it with backoff. Call this once a tick.

        `weights` is the copy that an update has brought, if any. Otherwise it must find the same model again.
        """
        if self.child.is_running:
            self.ping()
            if self.heartbeat is None or self._silent_ticks < _FROZEN_TICKS:
                return
            self.child.kill()
            self._plan_restart(f"The {self.child.name} is frozen.")
        elif self._ticks_to_restart is None:
            self.ping()  # its last heartbeats may tell of an update
            self._plan_restart(self.child.cause_of_death())
        elif self._ticks_to_restart:
            self._ticks_to_restart -= 1
        else:
            self._ticks_to_restart = None
            self._socket.close()  # drops the dead process's queued heartbeats
            self._socket = self._connect()
            self.child.start(
                {restart.WEIGHTS: weights} if weights else {restart.FINGERPRINT: self._first_fingerprint}
            )

    def _plan_restart(self, cause: str) -> None:
        self._failed_starts += self.heartbeat is None
        self.heartbeat = None
        self._ticks_to_restart = min(4**self._failed_starts - 1, _MAX_BACKOFF_TICKS)
        log.warning("%s Restarting it in %.0f s.", cause, self._ticks_to_restart * _TICK_SECONDS)


def keep_ranks_running(ranks: Sequence[Child]) -> NoReturn:
    """Supervise a node with no gateway. Its ranks exit with their worker, and must be up for its restart."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    while True:
        time.sleep(1)
        for child in (child for child in ranks if not child.is_running):
            if child.has_reported_fault:
                raise StartupError(child.cause_of_death())
            log.warning("%s Restarting it.", child.cause_of_death())
            child.start({})


class Supervisor:
    def __init__(
        self,
        gateway: Child,
        workers: Sequence[SupervisedWorker],
        drain_seconds: float,
        *,
        has_several_models: bool,
    ) -> None:
        self._has_several_models = has_several_models
        self._gateway = gateway
        self._workers = workers
        self._drain_seconds = drain_seconds
        self._children = [gateway, *(worker.child for worker in workers)]
        self._signals: list[int] = []

    def run(self, is_serving: Callable[[], bool], announce: Callable[[], None]) -> None:
        """Supervise until a signal comes, then stop every process. Call `announce` when all are up."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda received, _: self._signals.append(received))
        try:
            if self._wait_until_ready(is_serving):
                announce()
                self._watch()
                self._drain()
        finally:
            for child in self._children:
                child.kill()

    def _wait_until_ready(self, is_serving: Callable[[], bool]) -> bool:
        """Wait until all are up, or for a signal. Nothing is restarted yet, since it would fail again."""
        while not self._signals:
            for worker in self._workers:
                worker.ping()
            ready = all(worker.heartbeat for worker in self._workers) and is_serving()
            for child in self._children:
                if not child.is_running:
                    raise StartupError(child.cause_of_death())
            if ready:
                return True
            time.sleep(_POLL_SECONDS)
        return False

    def _watch(self) -> None:
        while not self._signals:
            if not self._gateway.is_running:
                raise StartupError(self._gateway.cause_of_death())
            for worker in self._workers:
                # Beside other models it is only restarted, and refuses again until its files are back.
                if worker.child.found_another_model and not self._has_several_models:
                    self._finish_requests()
                    raise StartupError(worker.child.cause_of_death())
                worker.keep_alive(max(each.catalog for each in self._workers).weights)
            time.sleep(_TICK_SECONDS)

    def _drain(self) -> None:
        """Let running requests finish after SIGTERM. After Ctrl-C, the user wants the terminal back."""
        if self._signals[0] != signal.SIGTERM:
            log.info("Stopping.")
            return
        log.info("Stopping once the running requests have finished. Signal again to stop at once.")
        self._finish_requests()

    def _finish_requests(self) -> None:
        """Stop the gateway and then the workers, which its requests need until they end."""
        self._stop([self._gateway], self._drain_seconds + _WORKER_EXIT_SECONDS)
        self._stop([worker.child for worker in self._workers], _WORKER_EXIT_SECONDS)

    def _stop(self, children: Sequence[Child], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for child in children:
            child.terminate()
        while any(child.is_running for child in children):
            if len(self._signals) > 1 or time.monotonic() > deadline:
                return
            time.sleep(_POLL_SECONDS)
