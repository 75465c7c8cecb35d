"""Tells the workers which copies to keep ready, and supplies those that they lack.

A copy is wanted while the catalog names it, an update is staging it, or a request holds a lease on it. So a
request can fail over to any worker, even one that has started since its version was replaced.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from baton_gateway.errors import ApiError
from baton_gateway.fleet.generation import Generation
from baton_gateway.fleet.roster import Roster
from baton_gateway.fleet.worker import RemoteWorker
from baton_wire.messages import HEARTBEAT_SECONDS
from baton_wire.versions.messages import ORIGINAL_WEIGHTS, Catalog, Fetch, Piece, Wants
from baton_wire.versions.mirror import Mirror
from baton_wire.versions.store import Copy, Store


@dataclass(eq=False, slots=True)
class Lease:
    """What one request or update needs the workers to keep."""

    adapter: str | None = None  # a copy
    weights: str | None = None  # a copy
    generation: Generation | None = None  # once it runs, its fingerprint says which weights it is on
    is_past_pause: bool = False  # a pause can no longer hold the request back
    abort: ApiError | None = None  # why it must not start, though it is past the pause


class VersionKeeper:
    def __init__(self, roster: Roster, store: Store) -> None:
        self.roster = roster
        self.initial_adapters: dict[str, str] = {}  # copies by name
        self.next_weights: str | None = None
        self.proposal = Catalog()
        self._leases: set[Lease] = set()
        self._digests: dict[str, str] = {}  # of each wanted adapter that a worker has read, by copy
        self._fingerprints: defaultdict[str, set[str]] = defaultdict(set)  # likewise, of each checkpoint
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._mirror = Mirror(
            store, partial(self._from_thread, self._ask), partial(self._from_thread, self.refresh)
        )

    @property
    def adapters(self) -> dict[str, str]:
        """The copy behind each adapter's name."""
        named = self.initial_adapters | dict(self.roster.catalog.adapters)
        return {name: copy for name, copy in named.items() if copy}

    def digest_of(self, adapter: str) -> str | None:
        """Return the digest by which workers know an adapter's copy, once one of them has read it."""
        return self._digests.get(adapter)

    @contextlib.contextmanager
    def lease(self) -> Iterator[Lease]:
        self._leases.add(lease := Lease())
        try:
            yield lease
        finally:
            self._leases.remove(lease)

    @property
    def has_running_requests(self) -> bool:
        return any(lease.is_past_pause for lease in self._leases)

    def abort_unstarted(self, error: ApiError) -> None:
        """Keep the requests from starting that are past a pause, but are still being prepared."""
        for lease in self._leases:
            if lease.is_past_pause:
                lease.abort = error

    def adopt(self, copy: Copy) -> None:
        """Take over a new copy. It must be wanted before the event loop next runs."""
        self._mirror.adopt(copy)

    async def changed(self) -> None:
        """Wait until a worker has reported something new, or for a heartbeat's interval."""
        await self._changed.wait()

    async def run(self) -> None:
        try:
            while True:
                self.refresh()
                await asyncio.sleep(HEARTBEAT_SECONDS)
        finally:
            self._mirror.close()

    def refresh(self) -> None:
        """Work out what is wanted now, and tell the workers at once if that has changed."""
        catalog, workers = self.roster.catalog, [worker for worker in self.roster if worker.heartbeat]
        adapters = {*self.adapters.values(), *(lease.adapter for lease in self._leases if lease.adapter)}
        weights = {lease.weights for lease in self._leases if lease.weights is not None}
        if workers or catalog.number:  # or the catalog is not known yet
            weights.add(catalog.weights)
        for worker in workers:
            for copy, digest in worker.holdings.ready.items():
                if copy in adapters:
                    self._digests[copy] = digest
                elif copy in weights:
                    self._fingerprints[copy].add(digest)
        in_use = {lease.generation.fingerprint for lease in self._leases if lease.generation}
        in_use -= self._fingerprints[catalog.weights]
        weights |= {copy for copy, own in self._fingerprints.items() if not in_use.isdisjoint(own)}
        self._digests = {copy: self._digests[copy] for copy in adapters & self._digests.keys()}
        self._fingerprints = defaultdict(set, {copy: self._fingerprints[copy] for copy in weights})
        self._mirror.want((adapters | weights) - {ORIGINAL_WEIGHTS})
        offered = self.proposal if self.proposal.number > catalog.number else catalog
        wants = Wants(offered, frozenset(adapters), frozenset(weights), self.next_weights, self._mirror.held)
        self.roster.announce(wants)
        self._changed.set()
        self._changed.clear()

    def on_message(self, worker: RemoteWorker, message: Fetch | Piece) -> None:
        self._mirror.receive(message, partial(self._from_thread, worker.send))

    def _ask(self, fetch: Fetch) -> None:
        if source := next((each for each in self.roster if fetch.copy in each.holdings.copies), None):
            source.send(fetch)

    def _from_thread(self, callback: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback, *arguments)
