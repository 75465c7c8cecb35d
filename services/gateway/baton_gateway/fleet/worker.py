"""One worker's address, and whether anything is alive there."""

import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any, Protocol

import zmq

from baton_gateway.fleet.link import WorkerLink
from baton_gateway.fleet.routing import PrefixMemory
from baton_wire import codec
from baton_wire.codec import Message
from baton_wire.identity import Identity
from baton_wire.messages import DEAD_LINK_SECONDS, SILENCE_SECONDS, Heartbeat, Ping, Reset, Role, Served
from baton_wire.metadata import PROTOCOL
from baton_wire.sockets import Address

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0  # after a worker hung up without a word

OpenLink = Callable[[Address, Callable[[list[bytes]], None], Callable[[str], None]], WorkerLink]


class Listener(Protocol):
    def on_message(self, worker: "RemoteWorker", message: Message) -> None: ...
    def on_malformed(self, worker: "RemoteWorker", problem: str) -> None: ...
    def on_state(self, worker: "RemoteWorker") -> None: ...
    def on_gap(self, worker: "RemoteWorker") -> None: ...
    def on_tick(self) -> None: ...
    def on_restart(self, worker: "RemoteWorker") -> None: ...
    def on_dead_link(self, prefill: "RemoteWorker") -> None: ...
    def on_lost(self, worker: "RemoteWorker", drained: bool) -> None: ...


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


def incompatibility(heartbeat: Heartbeat, role: Role, own: Identity) -> str | None:
    """Why a gateway of the model `own` cannot use this worker in this role."""
    if heartbeat.role != role or heartbeat.protocol != PROTOCOL:
        return (
            f"is a {heartbeat.role} worker of protocol {heartbeat.protocol}, "
            f"but was given as --{role} to a gateway of protocol {PROTOCOL}"
        )
    if heartbeat.identity is None:
        return None
    # Whether a prefill worker's KV fits is for decode to judge, under --on-mismatch.
    shape = heartbeat.identity.shape_difference(own) if role == "decode" else None
    difference = shape or heartbeat.identity.tokenizer_difference(own)
    return difference and f"{difference}. Start both with the same MODEL"


class RemoteWorker:
    def __init__(
        self, role: Role, address: Address, identity: Identity, open_link: OpenLink, listener: Listener
    ):
        self.role = role
        self.address = address
        self.state = "connecting"  # then the heartbeat's, "incompatible" or "lost"
        self.reason: str | None = None  # why it is incompatible
        self.retired = False  # its name no longer resolves to it, so it only finishes what it has
        self.heartbeat: Heartbeat | None = None
        self.fingerprint: str | None = None
        self.work: set[str] = set()  # this gateway's attempts or transfers
        self.prefixes = PrefixMemory(0)
        self.last_chosen = 0.0
        self._other_work = 0
        self._resets_due = 0  # what the heartbeat's `resets` reaches if no `Reset` is lost
        self._resets_done = 0
        self._boot: str | None = None
        self._since = 0.0  # when this session began
        self._identity = identity
        self._open_link = open_link
        self._listener = listener
        self._link: WorkerLink | None = None
        self._heard = 0.0
        self._retry_at = 0.0
        self._complaint = ""

    @property
    def is_ready(self) -> bool:
        return self.state == "ready" and not self.retired

    @property
    def load(self) -> int:
        """This gateway's share is exact; that of other gateways is as old as the last heartbeat."""
        return len(self.work) + self._other_work

    def reaches(self, decode: "RemoteWorker") -> bool:
        """Of a prefill worker. Its word on a decode worker that has only just appeared is out of date."""
        down = self.heartbeat is not None and str(decode.address) in self.heartbeat.unreachable
        return not down or time.monotonic() - decode._since < DEAD_LINK_SECONDS

    def send(self, message: Message) -> None:
        if self._link:
            self._link.send(message)

    def reset_cache(self) -> None:
        """If the message is lost, or the worker is out of reach, it is sent again."""
        self._resets_due += 1
        if self.heartbeat:
            self.send(Reset())

    def tick(self, served: Served) -> None:
        """Call once a heartbeat."""
        if self._link is None:
            self._connect()
            return
        self._link.drain()  # if the gateway itself was held up, the worker is not to blame
        if time.monotonic() - self._heard <= SILENCE_SECONDS:
            self.send(Ping(served))
        elif self.heartbeat:
            self._lose(f"silent for {SILENCE_SECONDS:g} s")
        else:
            self._complain("has not answered yet", logging.INFO)
            self.close()
            self._connect()

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    def status(self) -> dict[str, Any]:
        if self.heartbeat is None:
            return absent_status(self.role, self.address, self.state) | {"reason": self.reason}
        fields = dataclasses.asdict(self.heartbeat)
        for private in ("identity", "boot", "served", "gaps", "resets"):
            del fields[private]
        return fields | {
            "address": str(self.address),
            "reason": None,
            "backend": self.heartbeat.fingerprint.numerics.backend,
            "fingerprint": self.fingerprint,
            "fingerprint_fields": fields["fingerprint"],
        }

    def _connect(self) -> None:
        self._heard = time.monotonic()
        if self._heard < self._retry_at:
            return
        try:
            self._link = self._open_link(self.address, self._receive, self._lose)
        except zmq.ZMQError as error:
            self._retry_at = self._heard + _RETRY_SECONDS
            self._complain(f"cannot be connected to: {error}")

    def _receive(self, frames: list[bytes]) -> None:
        try:
            message = codec.decode(frames)
        except codec.MalformedMessage as error:
            self._listener.on_malformed(self, str(error))
            return
        self._heard = time.monotonic()
        if isinstance(message, Heartbeat) and self.heartbeat and message.session != self.heartbeat.session:
            self._lose("it began a new session")
            return
        if self._link and self._link.numbering.follows_gap(frames):
            self._listener.on_gap(self)
        if isinstance(message, Heartbeat):
            self._take_heartbeat(message)
        elif self.heartbeat:
            self._listener.on_message(self, message)

    def _take_heartbeat(self, heartbeat: Heartbeat) -> None:
        if problem := incompatibility(heartbeat, self.role, self._identity):
            self.state, self.reason = "incompatible", f"It {problem}."
            self._complain(problem)
            return
        if self.heartbeat is None:
            self.fingerprint = heartbeat.fingerprint.digest
            self.prefixes = PrefixMemory(heartbeat.blocks_total * heartbeat.fingerprint.kv_format.block_size)
            self._complaint, self.reason, self._since = "", None, time.monotonic()
            if self._boot not in (None, heartbeat.boot):
                self._listener.on_restart(self)
            self._boot = heartbeat.boot
        last, self.heartbeat = self.heartbeat, heartbeat
        if last is None or heartbeat.gaps != last.gaps:
            owed = self._resets_due > (heartbeat.resets if last else self._resets_done)
            self._resets_due = heartbeat.resets
            if owed:
                self.reset_cache()
            if last:
                self._listener.on_gap(self)
        self._resets_done = heartbeat.resets
        if set(heartbeat.unreachable).difference(last.unreachable if last else ()):
            self._listener.on_dead_link(self)
        self._other_work = max(0, heartbeat.running + heartbeat.waiting - len(self.work))
        if heartbeat.state != self.state:
            self.state = heartbeat.state
            log.info("The %s worker at %s is %s", self.role, self.address, self.state)
            self._listener.on_state(self)

    def _lose(self, reason: str) -> None:
        self.close()
        if self.heartbeat is None:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            if self.state == "connecting":
                self._complain("hung up without an answer. Do both sides have the same transport secret?")
            return
        drained = self.state == "draining" and not (self.role == "decode" and self.work)
        level = logging.INFO if drained else logging.WARNING
        log.log(level, "Lost the %s worker at %s: %s", self.role, self.address, reason)
        self.state, self.heartbeat, self.fingerprint = "lost", None, None
        self._listener.on_lost(self, drained)

    def _complain(self, complaint: str, level: int = logging.WARNING) -> None:
        if complaint != self._complaint:
            self._complaint = complaint
            log.log(level, "The worker at %s %s", self.address, complaint)
