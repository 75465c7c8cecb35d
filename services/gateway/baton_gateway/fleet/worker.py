"""The gateway's session with one worker: its connection, heartbeats and state."""

import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any, Protocol

import zmq

from baton_gateway.fleet.link import WorkerLink
from baton_gateway.fleet.routing import PrefixTracker
from baton_wire import codec
from baton_wire.codec import Message
from baton_wire.identity import Identity
from baton_wire.messages import DEAD_LINK_SECONDS, SILENCE_SECONDS, Heartbeat, Ping, Reset, Role, Served
from baton_wire.metadata import PROTOCOL
from baton_wire.sockets import Address
from baton_wire.versions.messages import ORIGINAL_WEIGHTS, PATH, Holdings, Wants

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0  # before reconnecting to a worker that hung up without answering

OpenLink = Callable[[Address, Callable[[list[bytes]], None], Callable[[str], None]], WorkerLink]


class WorkerListener(Protocol):
    def on_message(self, worker: "RemoteWorker", message: Message) -> None: ...
    def on_malformed(self, worker: "RemoteWorker", problem: str) -> None: ...
    def on_state(self, worker: "RemoteWorker") -> None: ...
    def on_gap(self, worker: "RemoteWorker") -> None: ...
    def on_tick(self) -> None: ...
    def on_restart(self, worker: "RemoteWorker") -> None: ...
    def on_dead_link(self, prefill: "RemoteWorker") -> None: ...
    def on_lost(self, worker: "RemoteWorker", has_failed: bool) -> None: ...


def absent_status(role: Role, address: Address, state: str) -> dict[str, Any]:
    unknown = dict.fromkeys(("pid", "backend", "fingerprint", "reason"))
    return {
        "role": role,
        "address": str(address),
        "state": state,
        **unknown,
        "running": 0,
        "blocks_in_use": 0,
        "unreachable": [],
        "standby": False,
    }


def incompatibility(heartbeat: Heartbeat, role: Role, identity: Identity) -> str | None:
    """Return why a gateway for the model `identity` cannot use this worker in this role, or None."""
    if heartbeat.role != role or heartbeat.protocol != PROTOCOL:
        return (
            f"is a {heartbeat.role} worker of protocol {heartbeat.protocol}, "
            f"but was given as --{role} to a gateway of protocol {PROTOCOL}"
        )
    if heartbeat.identity is None:
        return None
    if (task := heartbeat.identity.task) != identity.task:
        return (
            f"is loaded to {task}, and the gateway's model to {identity.task}. Start both with the same "
            "MODEL, --runner and --convert"
        )
    # Whether a prefill worker's KV fits is for decode to judge, under --on-mismatch.
    shape = heartbeat.identity.shape_difference(identity) if role == "decode" or task != "generate" else None
    difference = shape or heartbeat.identity.tokenizer_difference(identity)
    return difference and f"{difference}. Start both with the same MODEL"


class RemoteWorker:
    def __init__(
        self, role: Role, address: Address, identity: Identity, open_link: OpenLink, listener: WorkerListener
    ):
        self.role = role
        self.address = address
        self.state = "connecting"  # later the heartbeat's state, "incompatible" or "lost"
        self.reason: str | None = None  # why it is incompatible
        self.is_retired = False  # DNS no longer lists it, so it only finishes its current work
        self.heartbeat: Heartbeat | None = None
        self.holdings = Holdings()
        self.weights = ORIGINAL_WEIGHTS  # the copy that new requests get
        self._ready: frozenset[str] = frozenset()  # its fingerprints, and its adapters' digests
        self.assigned: set[str] = set()  # the ids of this gateway's attempts or transfers on it
        self.prefixes = PrefixTracker(0)
        self.last_chosen = 0.0
        self._other_load = 0  # from other gateways, as of the last heartbeat
        self._resets_expected = 0  # the value that `Heartbeat.resets` reaches if no `Reset` is lost
        self._resets_done = 0
        self._boot: str | None = None
        self._session_start = 0.0
        self._identity = identity
        self._open_link = open_link
        self._listener = listener
        self._link: WorkerLink | None = None
        self._unanswered_since: float | None = None  # the time of the first ping after its last message
        self._retry_at = 0.0
        self._last_problem = ""

    @property
    def fingerprint(self) -> str | None:
        """The fingerprint that it gives new requests, or None if it does not have their weights yet."""
        return self.holdings.ready.get(self.weights)

    @property
    def is_ready(self) -> bool:
        return self.state == "ready" and not self.is_retired and self.fingerprint is not None

    def can_run(self, fingerprint: str | None, adapter: str) -> bool:
        return fingerprint in self._ready and (not adapter or adapter in self._ready)

    def cost(self, keys: list[int]) -> float:
        """Rate the worker for a prompt. Having all of it cached is worth up to about twice the load."""
        load = len(self.assigned) + self._other_load
        return (load + 2) * (2 - self.prefixes.hit_ratio(keys))

    def can_reach(self, decode: "RemoteWorker") -> bool:
        """Whether this prefill worker reaches `decode`. A report on one that has just started is stale."""
        down = self.heartbeat is not None and str(decode.address) in self.heartbeat.unreachable
        return not down or time.monotonic() - decode._session_start < DEAD_LINK_SECONDS

    def send(self, message: Message) -> None:
        if self._link:
            self._link.send(message)

    def reset_cache(self) -> None:
        """Empty the worker's prefix cache. If the message is lost or cannot be sent, it is repeated later."""
        self._resets_expected += 1
        if self.heartbeat:
            self.send(Reset())

    def tick(self, served: Served, wants: Wants) -> None:
        """Connect, ping, or declare the worker lost. Call this once in every heartbeat interval."""
        if self._link is None:
            self._connect()
            return
        # A stall of the gateway must not count as silence. So read first, and count from an unanswered ping.
        self._link.receive()
        self._unanswered_since = self._unanswered_since or time.monotonic()
        if time.monotonic() - self._unanswered_since <= SILENCE_SECONDS:
            self.send(Ping(served, wants))
        elif self.heartbeat:
            self._mark_lost(f"silent for {SILENCE_SECONDS:g} s")
        else:
            self._log_problem("has not answered yet", logging.INFO)
            self.close()
            self._connect()

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    def status(self) -> dict[str, Any]:
        if self.heartbeat is None:
            return absent_status(self.role, self.address, self.state) | {"reason": self.reason}
        fields = dataclasses.asdict(dataclasses.replace(self.heartbeat, holdings=None))
        for private in ("identity", "boot", "served", "gaps", "resets", "context_bound", "holdings"):
            del fields[private]
        refusal = self.holdings.refused.get(self.weights, "").replace(PATH, "the latest update")
        if self.fingerprint is None:
            fields["state"] = "incompatible" if refusal else "loading"
        return fields | {
            "address": str(self.address),
            "reason": refusal or None,
            "backend": self.heartbeat.fingerprint.numerics.backend,
            "fingerprint": self.fingerprint,
            "fingerprint_fields": fields["fingerprint"],
        }

    def _connect(self) -> None:
        self._unanswered_since = now = time.monotonic()
        if now < self._retry_at:
            return
        try:
            self._link = self._open_link(self.address, self._on_frames, self._mark_lost)
        except zmq.ZMQError as error:
            self._retry_at = now + _RETRY_SECONDS
            self._log_problem(f"cannot be connected to: {error}")

    def _on_frames(self, frames: list[bytes]) -> None:
        try:
            message = codec.decode(frames)
        except codec.MalformedMessage as error:
            self._listener.on_malformed(self, str(error))
            return
        self._unanswered_since = None
        if isinstance(message, Heartbeat) and self.heartbeat and message.session != self.heartbeat.session:
            # The same process begins a new session when it has given up on this gateway, as on a frozen one.
            self._mark_lost("it began a new session", is_healthy=message.boot == self._boot)
            return
        if self._link and self._link.numbering.follows_gap(frames):
            self._listener.on_gap(self)
        if isinstance(message, Heartbeat):
            self._on_heartbeat(message)
        elif self.heartbeat:
            self._listener.on_message(self, message)

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        if problem := incompatibility(heartbeat, self.role, self._identity):
            self.state, self.reason = "incompatible", f"It {problem}."
            self._log_problem(problem)
            return
        if self.heartbeat is None:
            self.holdings = Holdings(ready={ORIGINAL_WEIGHTS: heartbeat.fingerprint.digest})
            self.prefixes = PrefixTracker(heartbeat.blocks_total * heartbeat.fingerprint.kv_format.block_size)
            self._last_problem, self.reason, self._session_start = "", None, time.monotonic()
            if self._boot not in (None, heartbeat.boot):
                self._listener.on_restart(self)
            self._boot = heartbeat.boot
        previous, self.heartbeat = self.heartbeat, heartbeat
        if has_news := previous is None or heartbeat.holdings != previous.holdings:
            self.holdings = heartbeat.holdings or self.holdings
            self._ready = frozenset(self.holdings.ready.values())
        if previous is None or heartbeat.gaps != previous.gaps:
            reset_was_lost = self._resets_expected > (heartbeat.resets if previous else self._resets_done)
            self._resets_expected = heartbeat.resets
            if reset_was_lost:
                self.reset_cache()
            if previous:
                self._listener.on_gap(self)
        self._resets_done = heartbeat.resets
        if set(heartbeat.unreachable).difference(previous.unreachable if previous else ()):
            self._listener.on_dead_link(self)
        self._other_load = max(0, heartbeat.running + heartbeat.waiting - len(self.assigned))
        if heartbeat.state != self.state:
            self.state = heartbeat.state
            log.info("The %s worker at %s is %s", self.role, self.address, self.state)
            self._listener.on_state(self)
        elif has_news:
            self._listener.on_state(self)

    def _mark_lost(self, reason: str, is_healthy: bool = False) -> None:
        self.close()
        if self.heartbeat is None:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            if self.state == "connecting":
                self._log_problem("hung up without an answer. Do both sides have the same transport secret?")
            return
        drained = self.state == "draining" and not (self.role == "decode" and self.assigned)
        level = logging.INFO if drained else logging.WARNING
        log.log(level, "Lost the %s worker at %s: %s", self.role, self.address, reason)
        self.state, self.heartbeat, self.holdings, self._ready = "lost", None, Holdings(), frozenset()
        self._listener.on_lost(self, has_failed=not (drained or is_healthy))

    def _log_problem(self, problem: str, level: int = logging.WARNING) -> None:
        if problem != self._last_problem:
            self._last_problem = problem
            log.log(level, "The worker at %s %s", self.address, problem)


def choose_worker(candidates: list[RemoteWorker], keys: list[int]) -> RemoteWorker:
    """Pick the cheapest worker, round-robin among equals, and record that it gets these prefixes."""
    if len(candidates) == 1:
        return candidates[0]
    best = min(candidates, key=lambda worker: (worker.cost(keys), worker.last_chosen))
    best.prefixes.remember(keys)
    best.last_chosen = time.monotonic()
    return best
