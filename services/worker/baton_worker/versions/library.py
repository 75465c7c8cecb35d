"""Gets the copies that gateways want, and makes each ready: it fits an adapter, or checks a checkpoint."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from baton_config.settings import StartupError
from baton_engine.adapters.adapter import Adapter
from baton_wire.metadata import Fingerprint
from baton_wire.versions.messages import ORIGINAL_WEIGHTS, PATH, Catalog, Wants
from baton_wire.versions.mirror import Mirror
from baton_wire.versions.store import Copy

logger = logging.getLogger(__name__)


class VersionReader(Protocol):
    """Reads copies for this worker's model, off the step's thread. A refusal is a `StartupError`."""

    def read_adapter(self, copy: Copy) -> Adapter: ...

    def check_weights(self, copy: Copy | None) -> Fingerprint:
        """Return the fingerprint that a checkpoint would give. None stands for the original weights."""


class Library:
    def __init__(
        self, reader: VersionReader, mirror: Mirror, takes_updates: bool, on_change: Callable[[], None]
    ) -> None:
        self.catalog = Catalog()
        self.ready: dict[str, str] = {}  # as in `Holdings`
        self.refused: dict[str, str] = {}
        self.adapters: dict[str, Adapter] = {}  # by their own digests
        self.fingerprints: dict[str, Fingerprint] = {}  # by their digests
        self.wants: dict[bytes, Wants] = {}  # by gateway
        self._reader = reader
        self._mirror = mirror
        self._takes_updates = takes_updates
        self._on_change = on_change
        self._first_weights: str | None = None  # wanted until a gateway has said what it wants
        self._jobs: dict[str, Future[Adapter | Fingerprint]] = {}
        self._threads = ThreadPoolExecutor(2, "reading copies")  # so that a checkpoint holds up no adapter

    def start_with(self, copy: Copy | None, fingerprint: Fingerprint) -> None:
        self._first_weights = copy.digest if copy else ORIGINAL_WEIGHTS
        self._enter(self._first_weights, fingerprint)
        if copy:
            self._mirror.adopt(copy)

    @property
    def current(self) -> str | None:
        """The fingerprint of the weights that new requests get, if they are ready."""
        return self.ready.get(self.catalog.weights if self._first_weights is None else self._first_weights)

    @property
    def upcoming(self) -> list[str]:
        """The fingerprints of the weights that updates are about to put in the catalog."""
        staged = (wants.next_weights for wants in self.wants.values())
        return [self.ready[copy] for copy in staged if copy is not None and copy in self.ready]

    def weights_of(self, fingerprint: str) -> Copy | None:
        """Return a copy that gives this fingerprint, or None if only the original weights do."""
        digest = max(copy for copy, own in self.ready.items() if own == fingerprint)
        return self._mirror.get(digest)

    def on_wants(self, gateway: bytes, wants: Wants) -> None:
        if self.wants.get(gateway) != wants:
            self.wants[gateway] = wants
            if self._takes_updates and wants.catalog.number > self.catalog.number:
                self.catalog, self._first_weights = wants.catalog, None
            self._on_change()

    def refuse(self, fingerprint: str, error: BaseException) -> None:
        """Take back weights that passed their checks, and then could not be loaded."""
        for copy in [copy for copy, own in self.ready.items() if own == fingerprint]:
            del self.ready[copy]
            self._enter_refusal(copy, error)
        self._on_change()

    def update(self) -> None:
        """Start on the copies that are newly wanted, take in finished work, and drop what nobody wants."""
        adapters, weights = self._wanted()
        wanted = adapters | weights
        self._mirror.want((wanted if self._takes_updates else adapters) - {ORIGINAL_WEIGHTS})
        self.ready = {copy: own for copy, own in self.ready.items() if copy in wanted}
        self.refused = {copy: reason for copy, reason in self.refused.items() if copy in wanted}
        self._jobs = {copy: job for copy, job in self._jobs.items() if copy in wanted}
        for copy in wanted - self.ready.keys() - self.refused.keys():
            try:
                self._advance(copy, is_adapter=copy in adapters)
            except Exception as error:  # whatever a file makes the reader raise, the worker goes on
                self._enter_refusal(copy, error)
        in_use = set(self.ready.values())
        self.adapters = {digest: each for digest, each in self.adapters.items() if digest in in_use}
        self.fingerprints = {digest: each for digest, each in self.fingerprints.items() if digest in in_use}

    def _wanted(self) -> tuple[set[str], set[str]]:
        adapters = {copy for _, copy in self.catalog.adapters if copy}
        weights = {self.catalog.weights if self._first_weights is None else self._first_weights}
        for wants in self.wants.values():
            adapters |= wants.adapters
            weights |= wants.weights
        return adapters, weights

    def _advance(self, digest: str, *, is_adapter: bool) -> None:
        if job := self._jobs.get(digest):
            if job.done():
                self._enter(digest, self._jobs.pop(digest).result())
            return
        if not (is_adapter or self._takes_updates):
            raise StartupError("The worker was started without --allow-runtime-updates.")
        copy = self._mirror.get(digest)
        if copy and is_adapter:
            job = self._threads.submit(self._reader.read_adapter, copy)
        elif copy or digest == ORIGINAL_WEIGHTS:
            job = self._threads.submit(self._reader.check_weights, copy)
        if job:
            self._jobs[digest] = job
            job.add_done_callback(lambda _: self._on_change())

    def _enter(self, copy: str, prepared: Adapter | Fingerprint) -> None:
        self.ready[copy] = digest = prepared.digest
        if isinstance(prepared, Adapter):
            self.adapters[digest] = prepared
        else:
            self.fingerprints[digest] = prepared

    def _enter_refusal(self, copy: str, error: BaseException) -> None:
        if isinstance(error, StartupError):
            reason = str(error).replace(str(self._mirror.folder / copy), PATH) if copy else str(error)
        elif isinstance(error, OSError):
            reason = f"The worker cannot keep a copy of {PATH}: {error}. Check its --cache-dir."
        else:
            reason = f"Reading {PATH} raised {error!r:.300}. Save it again."
        logger.warning("Cannot use %s: %s", copy or "the original weights", reason)
        self.refused[copy] = reason
