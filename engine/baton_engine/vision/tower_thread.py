"""The thread on which a vision tower loads and encodes, and what happens if it hangs.

`ThreadPoolExecutor` will not do, since the interpreter would join a hung thread at exit.
"""

import logging
import math
import threading
import time
import weakref
from concurrent.futures import Future, wait
from queue import SimpleQueue

from baton_engine.hooks import StepHooks
from baton_engine.vision.tower import LazyTower
from baton_engine.watchdog import Watchdog
from baton_kernels.weights import Floats
from baton_wire.images import Image

logger = logging.getLogger(__name__)

CHECK_SECONDS = 0.25
HUNG_CHECKS = 10
# While the tower loads, its thread may only be waiting for others that pack weights or compile kernels.
HUNG_CHECKS_WHILE_LOADING = round(600 / CHECK_SECONDS)
GIVE_UP_SECONDS = 30.0  # long enough for gateways to fail over, and less than the other ranks would wait

_Jobs = SimpleQueue[tuple[Image, Future[Floats]] | None]  # None ends the thread


class TowerHung(Exception):
    """The tower's thread cannot be stopped or replaced, so its engine has to end."""


class TowerThread:
    """Encodes images in the order that they are submitted."""

    def __init__(self, tower: LazyTower) -> None:
        self._tower = tower
        self._jobs: _Jobs = SimpleQueue()
        self._unfinished: list[Future[Floats]] = []  # oldest first
        self._thread = threading.Thread(target=_run, args=[tower, self._jobs], name="tower", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._jobs.put, None)
        self._stop.atexit = False  # a tower that is freed while the interpreter exits could crash it
        self._watchdog = Watchdog(self._thread)
        self._last_check_time = -math.inf

    def submit(self, image: Image) -> Future[Floats]:
        self._unfinished.append(embeddings := Future[Floats]())
        self._jobs.put((image, embeddings))
        return embeddings

    def check(self, hooks: StepHooks) -> None:
        """If the tower has hung, hang the step with it, and raise `TowerHung` unless it soon moves again.

        A worker is silent while its step hangs, so its requests fail over.
        """
        if self._has_hung():
            logger.warning("The vision tower has stopped using the processor, so the step waits for it")
            with hooks.computing():
                wait(self._unfinished[:1], GIVE_UP_SECONDS)
            if self._has_hung():
                raise TowerHung(f"The vision tower has not moved for {GIVE_UP_SECONDS:.0f} s.")

    def drain(self) -> bool:
        """Wait until every image is encoded or cancelled. Return False if the tower hangs first."""
        while not self._has_hung():
            if not self._unfinished:
                return True
            wait(self._unfinished[:1], CHECK_SECONDS)
        return False

    def close(self) -> None:
        """Finish the image in hand, and free the tower's memory. A hung tower keeps it."""
        for embeddings in self._unfinished:
            embeddings.cancel()
        if self.drain():
            self._tower.close()
        self._stop()

    def _has_hung(self) -> bool:
        self._unfinished = [embeddings for embeddings in self._unfinished if not embeddings.done()]
        if not self._unfinished or (now := time.monotonic()) < self._last_check_time + CHECK_SECONDS:
            return False
        self._last_check_time = now
        max_idle_checks = HUNG_CHECKS if self._tower.is_loaded else HUNG_CHECKS_WHILE_LOADING
        return not self._watchdog.is_making_progress(max_idle_checks)


def _run(tower: LazyTower, jobs: _Jobs) -> None:
    while _encode_next(tower, jobs):  # a call, so that no local keeps an image while the thread waits
        pass


def _encode_next(tower: LazyTower, jobs: _Jobs) -> bool:
    if (job := jobs.get()) is None:
        return False
    image, embeddings = job
    if embeddings.set_running_or_notify_cancel():
        try:
            embeddings.set_result(tower.encode(image))
        except Exception as error:
            embeddings.set_exception(error)
    return True
