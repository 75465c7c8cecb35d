"""The workers behind the configured addresses. Names are looked up again and again."""

import asyncio
import ipaddress
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from baton_gateway.fleet.differences import differences
from baton_gateway.fleet.rollout import Rollout
from baton_gateway.fleet.worker import Listener, OpenLink, RemoteWorker, absent_status
from baton_wire.identity import Identity
from baton_wire.messages import HEARTBEAT_SECONDS, Role
from baton_wire.sockets import Address

log = logging.getLogger(__name__)

_LOOKUP_SECONDS = 2.0
_GREETING_SECONDS = 2.0  # in which the workers that are up answer a gateway that has just started

Resolver = Callable[[Address], Awaitable[set[Address]]]


async def resolve(name: Address) -> set[Address]:
    """Every address behind a name, of one family, so that a worker with both is not counted twice."""
    found = await asyncio.get_running_loop().getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM)
    addresses = {Address(str(entry[4][0]), name.port) for entry in found}
    return {address for address in addresses if not address.is_ipv6} or addresses


def _is_numeric(address: Address) -> bool:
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
        self._identity = identity
        self._open_link = open_link
        self._rollout = rollout
        self._resolver = resolver
        self._started = time.monotonic()
        self._listed = {
            (role, name): {name} if _is_numeric(name) else set() for role in names for name in names[role]
        }
        self._unresolved: set[tuple[Role, Address]] = set()
        self._workers: dict[tuple[Role, Address], RemoteWorker] = {}

    def __iter__(self) -> Iterator[RemoteWorker]:
        return iter(list(self._workers.values()))

    def ready(self, role: Role) -> list[RemoteWorker]:
        return [worker for worker in self._workers.values() if worker.role == role and worker.is_ready]

    def fingerprints(self) -> list[str]:
        """Those of the ready decode workers. A request may ask for any of them."""
        return sorted({worker.fingerprint or "" for worker in self.ready("decode")})

    @property
    def served_fingerprint(self) -> str | None:
        """The one that a request gets unless it asks for another."""
        return self._rollout.served.fingerprint or None

    def choose_fingerprint(self) -> None:
        decodes = [worker for worker in self if worker.role == "decode"]
        awaited = any(worker.state == "connecting" for worker in decodes) or any(
            role == "decode" and not (addresses and all((role, one) in self._workers for one in addresses))
            for (role, _), addresses in self._listed.items()
        )
        self._rollout.update(
            decodes, all_heard=not awaited or time.monotonic() - self._started > _GREETING_SECONDS
        )

    def stands_by(self, worker: RemoteWorker) -> bool:
        return worker.role == "decode" and worker.is_ready and worker.fingerprint != self.served_fingerprint

    def status(self) -> dict[str, Any]:
        workers = [
            worker.status() | {"unreachable": self.cut_off(worker), "standby": self.stands_by(worker)}
            for worker in self
        ]
        workers += [
            absent_status(role, name, "unresolved")
            for (role, name), addresses in self._listed.items()
            if not addresses
        ]
        return {
            "workers": workers,
            "served_fingerprint": self.served_fingerprint,
            "fingerprints": self.fingerprints(),
            "differences": differences(self),
        }

    def cut_off(self, prefill: RemoteWorker) -> list[str]:
        """The decode workers that answer the gateway, but not this one."""
        return [str(decode.address) for decode in self.ready("decode") if not prefill.reaches(decode)]

    async def run(self, listener: Listener) -> None:
        """Keep in touch with every worker until cancelled."""
        try:
            async with asyncio.TaskGroup() as lookups:
                for role, name in self._listed:
                    if not _is_numeric(name):
                        lookups.create_task(self._follow(role, name))
                while True:
                    self._reconcile(listener)
                    for worker in self:
                        worker.tick(self._rollout.served)
                    listener.on_tick()
                    await asyncio.sleep(HEARTBEAT_SECONDS)
        finally:
            for worker in self:
                worker.close()

    async def _follow(self, role: Role, name: Address) -> None:
        while True:
            try:
                self._listed[role, name] = await self._resolver(name)
                self._unresolved.discard((role, name))
            except (OSError, UnicodeError) as error:
                if (role, name) not in self._unresolved:
                    self._unresolved.add((role, name))
                    log.warning("Cannot look up %s, and will keep trying: %s", name.host, error)
                # A resolver's outage must not take away workers that still answer.
                alive = {worker.address for worker in self if worker.role == role and worker.heartbeat}
                self._listed[role, name] &= alive
            await asyncio.sleep(_LOOKUP_SECONDS)

    def _reconcile(self, listener: Listener) -> None:
        wanted = [(role, address) for (role, _), addresses in self._listed.items() for address in addresses]
        for role, address in wanted:
            if (role, address) not in self._workers:
                self._workers[role, address] = RemoteWorker(
                    role, address, self._identity, self._open_link, listener
                )
        for key, worker in list(self._workers.items()):
            if worker.retired != (key not in wanted):
                worker.retired = not worker.retired
                listener.on_state(worker)
            if worker.retired and not worker.work:
                log.info("The %s worker at %s is no longer listed", worker.role, worker.address)
                worker.close()
                del self._workers[key]
