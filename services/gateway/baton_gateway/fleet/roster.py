"""Discovers the workers behind the configured addresses, and resolves their DNS names periodically."""

import asyncio
import ipaddress
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from baton_gateway.fleet.differences import differences
from baton_gateway.fleet.rollout import Rollout
from baton_gateway.fleet.worker import OpenLink, RemoteWorker, WorkerListener, absent_status
from baton_wire.identity import Identity
from baton_wire.messages import HEARTBEAT_SECONDS, Ping, Role
from baton_wire.sockets import Address
from baton_wire.versions.messages import Catalog, Wants

log = logging.getLogger(__name__)

_LOOKUP_SECONDS = 2.0
_GREETING_SECONDS = 2.0  # how long a new gateway waits to hear from every worker

Resolver = Callable[[Address], Awaitable[set[Address]]]


async def resolve(name: Address) -> set[Address]:
    """Resolve a name to its IPv4 addresses, or else its IPv6 ones, so that no worker is counted twice."""
    found = await asyncio.get_running_loop().getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM)
    addresses = {Address(str(entry[4][0]), name.port) for entry in found}
    return {address for address in addresses if not address.is_ipv6} or addresses


def _is_ip_address(address: Address) -> bool:
    try:
        ipaddress.ip_address(address.host)
    except ValueError:
        return False
    return True


class Roster:
    def __init__(
        self,
        names: Mapping[Role, Sequence[Address]],
        identity: Identity,
        open_link: OpenLink,
        rollout: Rollout,
        resolver: Resolver = resolve,
    ):
        # The workers that answer requests, and so choose the fingerprint.
        self.serving_role: Role = "decode" if "decode" in names else "prefill"
        self.catalog = Catalog()  # the latest that any worker has reported
        self._wants = Wants()
        self._identity = identity
        self._open_link = open_link
        self._rollout = rollout
        self._resolver = resolver
        self._started = time.monotonic()
        self._resolved = {
            (role, name): {name} if _is_ip_address(name) else set() for role in names for name in names[role]
        }
        self._failing: set[tuple[Role, Address]] = set()
        self._workers: dict[tuple[Role, Address], RemoteWorker] = {}

    def __iter__(self) -> Iterator[RemoteWorker]:
        return iter(list(self._workers.values()))

    def ready(self, role: Role) -> list[RemoteWorker]:
        return [worker for worker in self._workers.values() if worker.role == role and worker.is_ready]

    def fingerprints(self) -> list[str]:
        """Return the fingerprints of the ready decode workers. A request may pin any of them."""
        return sorted({worker.fingerprint or "" for worker in self.ready(self.serving_role)})

    @property
    def served_fingerprint(self) -> str | None:
        """The fingerprint that a request gets unless it pins another."""
        return self._rollout.served.fingerprint or None

    def announce(self, wants: Wants) -> None:
        """Set what the pings ask of the workers. A change is sent at once."""
        if wants != self._wants:
            self._wants = wants
            for worker in self:
                if worker.heartbeat:
                    worker.send(Ping(self._rollout.served, wants))

    def _follow_catalog(self) -> None:
        weights = self.catalog.weights
        self.catalog = max([self.catalog, *(worker.holdings.catalog for worker in self)])
        if self.catalog.weights != weights:
            self._rollout.allow_return()
        for worker in self:
            worker.weights = self.catalog.weights

    def choose_fingerprint(self) -> None:
        self._follow_catalog()
        decodes = [worker for worker in self if worker.role == self.serving_role]
        is_incomplete = any(worker.state == "connecting" for worker in decodes) or any(
            role == self.serving_role
            and not (addresses and all((role, each) in self._workers for each in addresses))
            for (role, _), addresses in self._resolved.items()
        )
        all_heard = not is_incomplete or time.monotonic() - self._started > _GREETING_SECONDS
        self._rollout.update(decodes, all_heard=all_heard)

    def is_standby(self, worker: RemoteWorker) -> bool:
        is_candidate = worker.role == self.serving_role and worker.is_ready
        return is_candidate and worker.fingerprint != self.served_fingerprint

    def status(self) -> dict[str, Any]:
        workers = [
            worker.status()
            | {"unreachable": self.unreachable_from(worker), "standby": self.is_standby(worker)}
            for worker in self
        ]
        workers += [
            absent_status(role, name, "unresolved")
            for (role, name), addresses in self._resolved.items()
            if not addresses
        ]
        return {
            "workers": workers,
            "served_fingerprint": self.served_fingerprint,
            "fingerprints": self.fingerprints(),
            "differences": differences(self),
        }

    def unreachable_from(self, prefill: RemoteWorker) -> list[str]:
        """Return the ready decode workers that a prefill worker gets no answer from."""
        return [str(decode.address) for decode in self.ready("decode") if not prefill.can_reach(decode)]

    async def run(self, listener: WorkerListener) -> None:
        """Ping the workers and follow their DNS names, until cancelled."""
        try:
            async with asyncio.TaskGroup() as lookups:
                for role, name in self._resolved:
                    if not _is_ip_address(name):
                        lookups.create_task(self._resolve_forever(role, name))
                while True:
                    self._reconcile(listener)
                    for worker in self:
                        worker.tick(self._rollout.served, self._wants)
                    listener.on_tick()
                    await asyncio.sleep(HEARTBEAT_SECONDS)
        finally:
            for worker in self:
                worker.close()

    async def _resolve_forever(self, role: Role, name: Address) -> None:
        while True:
            try:
                self._resolved[role, name] = await self._resolver(name)
                self._failing.discard((role, name))
            except (OSError, UnicodeError) as error:
                if (role, name) not in self._failing:
                    self._failing.add((role, name))
                    log.warning("Cannot look up %s, and will keep trying: %s", name.host, error)
                # A resolver's outage must not take away workers that still answer.
                alive = {worker.address for worker in self if worker.role == role and worker.heartbeat}
                self._resolved[role, name] &= alive
            await asyncio.sleep(_LOOKUP_SECONDS)

    def _reconcile(self, listener: WorkerListener) -> None:
        wanted = [(role, address) for (role, _), addresses in self._resolved.items() for address in addresses]
        for key in wanted:
            if key not in self._workers:
                self._workers[key] = RemoteWorker(*key, self._identity, self._open_link, listener)
        for key, worker in list(self._workers.items()):
            if worker.is_retired != (key not in wanted):
                worker.is_retired = not worker.is_retired
                listener.on_state(worker)
            if worker.is_retired and not worker.assigned:
                log.info("The %s worker at %s is no longer listed", worker.role, worker.address)
                worker.close()
                del self._workers[key]
