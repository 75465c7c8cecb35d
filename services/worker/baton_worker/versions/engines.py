"""The versions of the weights that a worker has loaded, each with an engine and a KV pool of its own."""

import gc
import logging
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Protocol

from baton_config.settings import StartupError
from baton_engine.engine import Engine
from baton_engine.loading.devices import release_memory
from baton_wire.versions.store import Copy
from baton_worker.versions.library import Library
from baton_worker.worker import BaseWorker

logger = logging.getLogger(__name__)


class EngineLoader(Protocol):
    def load(self, copy: Copy | None, cleanup: ExitStack) -> Engine:
        """Load a checkpoint, or the original weights for None. Unwinding `cleanup` stops its other ranks."""


class LoadedVersions:
    """One thread loads and frees engines, in order, so a new one finds the memory that the last one left."""

    def __init__(
        self, loader: EngineLoader, new_worker: Callable[[Engine], BaseWorker], wake: Callable[[], None]
    ) -> None:
        self.workers: dict[str, BaseWorker] = {}  # by fingerprint, in the order in which they were loaded
        self.past_counters: Counter[str] = Counter()  # of the engines that have been unloaded
        self.past_steps = 0
        self._loader = loader
        self._new_worker = new_worker
        self._wake = wake
        self._cleanups: dict[str, ExitStack] = {}
        self._loading: tuple[str, Future[tuple[Engine, ExitStack]]] | None = None
        self._thread = ThreadPoolExecutor(1, "loading weights")

    def add(self, engine: Engine, cleanup: ExitStack) -> None:
        self.workers[engine.fingerprint_digest] = self._new_worker(engine)
        self._cleanups[engine.fingerprint_digest] = cleanup

    def arrange(self, needed: Sequence[str], library: Library, max_loaded: int) -> None:
        """Work towards having the first `max_loaded` of these fingerprints loaded. Call it between steps.

        An engine goes only once its requests have finished: to make room, or when no gateway wants it.
        """
        if self._loading:
            if self._loading[1].done():
                self._finish_loading(library)
            return
        needed = list(dict.fromkeys(needed))[:max_loaded]
        missing = next((each for each in needed if each not in self.workers), None)
        for fingerprint in self._idle_besides(needed):
            lacks_room = missing and len(self.workers) >= max_loaded
            if lacks_room or (needed and fingerprint not in library.fingerprints):
                self._unload(fingerprint)
        if missing and len(self.workers) < max_loaded:
            job = self._thread.submit(self._load, library.weights_of(missing), missing)
            job.add_done_callback(lambda _: self._wake())
            self._loading = missing, job

    def _idle_besides(self, needed: Collection[str]) -> list[str]:
        return [key for key, worker in self.workers.items() if not (key in needed or worker.has_requests())]

    def _load(self, copy: Copy | None, fingerprint: str) -> tuple[Engine, ExitStack]:
        release_memory()
        try:
            with ExitStack() as cleanup:
                engine = self._loader.load(copy, cleanup)
                if engine.fingerprint_digest != fingerprint:
                    raise StartupError("The model's files have changed since they were checked.")
                return engine, cleanup.pop_all()
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # or they would keep the device's memory
            raise

    def _finish_loading(self, library: Library) -> None:
        assert self._loading
        (fingerprint, job), self._loading = self._loading, None
        if error := job.exception():
            library.refuse(fingerprint, error)
        else:
            self.add(*job.result())
        self._wake()

    def _unload(self, fingerprint: str) -> None:
        logger.info("Unloading the weights with the fingerprint %s", fingerprint)
        worker = self.workers.pop(fingerprint)
        self.past_counters.update(worker.engine.counters)
        self.past_steps += worker.engine.stats().num_steps
        worker.close_sockets()
        # In a list that the thread empties, since a job's arguments would keep the engine alive.
        self._thread.submit(_free, [worker.engine], self._cleanups.pop(fingerprint))


def _free(engines: list[Engine], cleanup: ExitStack) -> None:
    with cleanup:
        engines.pop().close()
    gc.unfreeze()  # the first engine was frozen with the imports
    release_memory()
