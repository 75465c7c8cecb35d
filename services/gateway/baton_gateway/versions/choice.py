"""Resolves a request's `model` to the base model or to one version of an adapter."""

import time
from dataclasses import replace

from baton_gateway.errors import ApiError, quoted, unknown_model_error
from baton_gateway.model import ServedModel
from baton_gateway.versions.keeper import Lease, VersionKeeper
from baton_gateway.versions.sources import VersionSetup

_PAUSE_SECONDS = 1800.0


class ModelChoice:
    def __init__(
        self, base: ServedModel, keeper: VersionKeeper, setup: VersionSetup, worker_wait: float
    ) -> None:
        self.base = base
        self.may_learn_names = setup.allows_updates  # from the first worker to answer
        self.lease = keeper.lease
        self._keeper = keeper
        self._default_adapter = setup.default_adapter
        self._worker_wait = worker_wait

    @property
    def names(self) -> list[str]:
        """All that `model` may be, the default first, since clients take the first."""
        names = dict.fromkeys((*self.base.names, *self._keeper.adapters))
        return sorted(names, key=lambda name: name != self._default_adapter)

    def current(self, name: str) -> ServedModel | None:
        """Return what a name stands for now, or None for an adapter that is gone or not yet read."""
        if name in self.base.names:
            return self.base
        return self._adapted(name, copy) if (copy := self._keeper.adapters.get(name)) else None

    async def choose(self, name: str | None, lease: Lease) -> ServedModel:
        """Fix the request's adapter, and have the workers keep it. While the fleet is paused, wait first."""
        keeper, name = self._keeper, name or self._default_adapter or self.base.name
        if name not in self.base.names:
            if name not in keeper.adapters:
                raise unknown_model_error(name, self.names)
            lease.adapter = keeper.adapters[name]
        deadline = time.monotonic() + _PAUSE_SECONDS
        while keeper.roster.catalog.is_paused:
            await self._wait(deadline, "The server has been paused for 30 minutes. POST /resume.", "paused")
        lease.is_past_pause = True
        if lease.adapter is None:
            return self.base
        lease.adapter = keeper.adapters.get(name, lease.adapter)  # it may have been replaced during a pause
        deadline = time.monotonic() + self._worker_wait
        while (model := self._adapted(name, lease.adapter)) is None:
            await self._wait(
                deadline, f"No worker has loaded the adapter {quoted(name)}.", "no_decode_worker"
            )
        return model

    async def wait_for_running_requests(self) -> None:
        """Wait for the requests that began before a pause, or until the pause has ended."""
        deadline = time.monotonic() + _PAUSE_SECONDS
        while self._keeper.roster.catalog.is_paused and self._keeper.has_running_requests:
            message = "The server is paused, but requests still run after 30 minutes. Use mode=abort."
            await self._wait(deadline, message, "requests_running")

    def _adapted(self, name: str, copy: str) -> ServedModel | None:
        digest = self._keeper.digest_of(copy)
        return replace(self.base, names=(name,), adapter=digest) if digest else None

    async def _wait(self, deadline: float, message: str, code: str) -> None:
        if time.monotonic() > deadline:
            raise ApiError(503, message, code=code)
        await self._keeper.changed()
