"""Changes the catalog, in two phases: every worker gets the copy ready, and only then does it get a name.

So a copy that any worker refuses changes nothing, and the old version goes on serving.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from baton_config.settings import StartupError
from baton_gateway.errors import ApiError, invalid, quoted
from baton_gateway.fleet.worker import RemoteWorker
from baton_gateway.versions.keeper import VersionKeeper
from baton_gateway.versions.sources import Copied, Sources
from baton_wire.versions.messages import PATH, Catalog

log = logging.getLogger(__name__)

_UPDATE_SECONDS = 3600.0  # a large checkpoint may have to cross the network, and wait for long requests


class Updater:
    def __init__(self, keeper: VersionKeeper, sources: Sources, worker_wait: float) -> None:
        self._keeper = keeper
        self._roster = keeper.roster
        self._sources = sources
        self._worker_wait = worker_wait
        self._committing = asyncio.Lock()
        self._updating_weights = asyncio.Lock()

    async def check_initial_adapters(self, paths: dict[str, str]) -> None:
        """Stop the gateway if the first workers to answer refuse an adapter that its flags name."""
        for name, path in paths.items():
            copy = self._keeper.initial_adapters[name]
            while self._keeper.adapters.get(name) == copy and not self._keeper.digest_of(copy):
                reasons = [worker.holdings.refused.get(copy) for worker in self._workers()]
                if self._has_serving_worker() and all(reasons):
                    raise StartupError(f"{name}: {str(reasons[0]).replace(PATH, path)}")
                await self._keeper.changed()

    async def load_adapter(self, name: str, path: str, *, in_place: bool) -> list[str]:
        """Give an adapter a name, and return notices for the operator."""

        def check_name(catalog: Catalog, own: str | None = None) -> None:
            known = (self._keeper.initial_adapters | dict(catalog.adapters)).get(name)
            if known and known != own and not in_place:
                message = (
                    f"The adapter {quoted(name)} has already been loaded. Set load_inplace to replace it."
                )
                raise invalid("lora_name", message, "adapter_exists")

        def add(catalog: Catalog) -> Catalog:
            check_name(catalog, copy.digest)
            return _with_adapter(catalog, name, copy.digest)

        await self._check_workers()
        check_name(self._roster.catalog)
        copy, notices = await _copied(self._sources.copy_adapter, path, "lora_path")
        with self._keeper.lease() as lease:
            lease.adapter = copy.digest
            self._keeper.adopt(copy)
            await self._until_ready(copy.digest, path, "lora_path")
            await self._commit(add)
        log.info("Loaded the adapter %s from %s", quoted(name), quoted(path, 300))
        return notices

    async def unload_adapter(self, name: str) -> None:
        await self._check_workers()
        if name not in self._keeper.adapters:
            raise ApiError(
                404, f"No adapter {quoted(name)} is loaded.", param="lora_name", code="model_not_found"
            )
        hides_initial = name in self._keeper.initial_adapters
        await self._commit(lambda catalog: _with_adapter(catalog, name, "" if hides_initial else None))
        log.info("Unloaded the adapter %s", quoted(name))

    async def update_weights(self, path: str) -> list[str]:
        """Give new requests the weights of a checkpoint, and return notices for the operator."""
        async with self._updating_weights:
            await self._check_workers()
            copy, notices = await _copied(self._sources.copy_checkpoint, path, "model_path")
            with self._keeper.lease() as new, self._keeper.lease() as old:
                new.weights, old.weights = copy.digest, self._roster.catalog.weights
                self._keeper.adopt(copy)
                await self._switch(copy.digest, old.weights, path)
        log.info("New requests now get the weights from %s", quoted(path, 300))
        return notices

    async def set_paused(self, is_paused: bool) -> None:
        await self._check_workers()
        await self._commit(lambda catalog: replace(catalog, is_paused=is_paused))

    async def _switch(self, new: str, old: str, path: str) -> None:
        def has_loaded(worker: RemoteWorker) -> bool:
            return worker.holdings.ready[new] in worker.holdings.loaded

        def is_staged(worker: RemoteWorker) -> bool:
            return has_loaded(worker) or worker.holdings.room.max_loaded == 1

        def is_settled(worker: RemoteWorker) -> bool:
            return has_loaded(worker) or self._roster.catalog.weights != new

        self._keeper.next_weights = new
        try:
            await self._until_ready(new, path, "model_path", is_staged)
            await self._commit(lambda catalog: replace(catalog, weights=new))
        finally:
            self._keeper.next_weights = None
        try:  # a worker with room for one version loads the new one only now, and may yet fail to
            await self._until_ready(new, path, "model_path", is_settled)
        except ApiError as error:
            if error.status != 400:  # the workers are away or slow, and will come back on the new weights
                return
            await self._commit(lambda each: replace(each, weights=old) if each.weights == new else each)
            raise

    def _workers(self) -> list[RemoteWorker]:
        """List the workers that an update waits for: all that are up and staying."""
        return [worker for worker in self._roster if worker.state == "ready" and not worker.is_retired]

    def _has_serving_worker(self) -> bool:
        return any(worker.role == self._roster.serving_role for worker in self._workers())

    async def _check_workers(self) -> None:
        def allows(worker: RemoteWorker) -> bool:
            if not worker.holdings.room.takes_updates:
                message = f"The {worker.role} worker at {worker.address} needs --allow-runtime-updates too."
                raise invalid(None, message, "updates_not_allowed")
            return True

        await self._until_all(allows)

    async def _until_ready(
        self, copy: str, path: str, param: str, also: Callable[[RemoteWorker], bool] = bool
    ) -> None:
        def is_ready(worker: RemoteWorker) -> bool:
            if reason := worker.holdings.refused.get(copy):
                where = f"The {worker.role} worker at {worker.address} refused it, and nothing has changed."
                raise invalid(param, f"{reason.replace(PATH, path)} ({where})")
            return copy in worker.holdings.ready and also(worker)

        await self._until_all(is_ready)

    async def _commit(self, edit: Callable[[Catalog], Catalog]) -> None:
        """Propose the edited catalog until all workers have it. Another gateway's may have come first."""
        keeper = self._keeper

        def has_moved_on(worker: RemoteWorker) -> bool:
            holdings = worker.holdings
            return holdings.catalog.number >= keeper.proposal.number or not holdings.room.takes_updates

        async with self._committing:
            try:
                while True:
                    catalog = self._roster.catalog
                    keeper.proposal = replace(edit(catalog), number=catalog.number + 1)
                    await self._until_all(has_moved_on)
                    taken = {
                        each.holdings.catalog for each in self._workers() if each.holdings.room.takes_updates
                    }
                    if len(taken) <= 1 and all(edit(each) == each for each in taken):
                        return
            finally:
                keeper.proposal = Catalog()

    async def _until_all(self, is_done: Callable[[RemoteWorker], bool]) -> None:
        """Wait for every worker. One that is lost meanwhile catches up when it returns."""
        started = last_served = time.monotonic()
        self._keeper.refresh()
        while True:
            now, behind = time.monotonic(), [worker for worker in self._workers() if not is_done(worker)]
            if self._has_serving_worker():
                if not behind:
                    return
                last_served = now
            if now - last_served > self._worker_wait:
                message = (
                    f"No decode worker could take the update within {self._worker_wait:g} s. See /status."
                )
                raise ApiError(503, message, code="no_decode_worker")
            if behind and now - started > _UPDATE_SECONDS:
                message = f"The worker at {behind[0].address} has not finished the update in an hour."
                raise ApiError(504, message, code="update_timeout")
            await self._keeper.changed()


def _with_adapter(catalog: Catalog, name: str, copy: str | None) -> Catalog:
    adapters = {**dict(catalog.adapters), name: copy}
    return replace(catalog, adapters=tuple((key, each) for key, each in adapters.items() if each is not None))


async def _copied(copy: Callable[[str], Copied], path: str, param: str) -> Copied:
    try:
        copied = await asyncio.to_thread(copy, path)
    except (StartupError, OSError, ValueError, RuntimeError) as error:  # the last two for a malformed path
        raise invalid(param, str(error)) from None
    for notice in copied.notices:
        log.warning("%s: %s", quoted(path, 300), notice)
    return copied
