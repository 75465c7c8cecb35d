"""Resolves a request's `model` to the base model or to one version of an adapter."""

import time
from dataclasses import replace

from baton_gateway.errors import ApiError, quoted
from baton_gateway.model import ServedModel
from baton_gateway.versions.keeper import Lease, VersionKeeper
from baton_gateway.versions.sources import VersionSetup

_PAUSE_SECONDS = 1800.0
_LISTED_NAMES = 20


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

    def is_known(self, name: str | None) -> bool:
        name = name or self._default_adapter
        return not name or name in self.base.names or name in self._keeper.adapters

    def check_name(self, name: str | None) -> None:
        if not self.is_known(name):
            listed = ", ".join(map(repr, self.names[:_LISTED_NAMES]))
            message = (
                f"The model {quoted(name or self._default_adapter or '')} is not served here. "
                f"This server has {listed}, and --served-model-name can add names."
            )
            raise ApiError(404, message, param="model", code="model_not_found")

    def current(self, name: str) -> ServedModel | None:
        """Return what a known name stands for now, or None for an adapter that no worker has read yet."""
        return self.base if name in self.base.names else self._adapted(name, self._keeper.adapters[name])

    async def choose(self, name: str | None, lease: Lease) -> ServedModel:
        """Fix the request's adapter, and have the workers keep it. While the fleet is paused, wait first."""
        self.check_name(name)
        keeper, name = self._keeper, name or self._default_adapter or self.base.name
        lease.adapter = None if name in self.base.names else keeper.adapters[name]
        deadline = time.monotonic() + _PAUSE_SECONDS
        while keeper.roster.catalog.is_paused:
            await self._wait(deadline, "The server has been paused for 30 minutes. POST /resume.", "paused")
        if lease.adapter is None:
            return self.base
        lease.adapter = keeper.adapters.get(name, lease.adapter)  # it may have been replaced during a pause
        deadline = time.monotonic() + self._worker_wait
        while (model := self._adapted(name, lease.adapter)) is None:
            await self._wait(
                deadline, f"No worker has loaded the adapter {quoted(name)}.", "no_decode_worker"
            )
        return model

    def _adapted(self, name: str, copy: str) -> ServedModel | None:
        digest = self._keeper.digest_of(copy)
        return replace(self.base, names=(name,), adapter=digest) if digest else None

    async def _wait(self, deadline: float, message: str, code: str) -> None:
        if time.monotonic() > deadline:
            raise ApiError(503, message, code=code)
        await self._keeper.changed()
