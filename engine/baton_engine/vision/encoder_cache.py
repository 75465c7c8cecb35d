"""Decides which images the vision tower encodes next, and keeps its outputs in a cache of bounded size.

A sequence computes up to its first image that is not yet encoded, and waits there while others go on. So
the language model works on a picture's first tiles while the tower encodes the next.
"""

import logging
from collections import Counter, OrderedDict
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import count
from typing import NamedTuple

from baton_config.settings import StartupError
from baton_engine.batch import Batch, Status
from baton_engine.hooks import StepHooks
from baton_engine.sequence import Sequence
from baton_engine.step import Failure
from baton_engine.vision.tower import CACHE_BYTES, LazyTower
from baton_engine.vision.tower_thread import TowerThread
from baton_kernels.weights import Floats
from baton_wire.images import Image, ImageError, PromptImage

logger = logging.getLogger(__name__)

_MAX_JOBS = 2  # one runs and one is queued, so that the tower never waits for a step to end
_WAIT_SECONDS = 0.01


class _Key(NamedTuple):
    salt: str  # without it, the time to the first token would tell a tenant which images others have sent
    digest: str


class _Job(NamedTuple):
    embeddings: Future[Floats]
    num_bytes: int


class Readiness(NamedTuple):
    waits_at: dict[int, int]  # for a sequence's slot, the position of its first image that is not encoded
    failures: list[Failure]


def _key(sequence: Sequence, image: Image) -> _Key:
    return _Key(sequence.prompt.cache_key.salt, image.digest)


def _images_ahead(sequence: Sequence) -> Iterator[PromptImage]:
    position = sequence.num_scheduled_tokens
    return (placed for placed in sequence.prompt.images if placed.end > position)


class EncoderCache:
    def __init__(
        self, tower: LazyTower, counters: Counter[str], keeps_unused: bool, runs_beside_steps: bool
    ) -> None:
        self._spec = tower.spec
        self._counters = counters
        self._keeps_unused = keeps_unused
        self._runs_beside_steps = runs_beside_steps
        self._entries: OrderedDict[_Key, Floats] = OrderedDict()  # least recently used first
        self._num_bytes = 0
        self._jobs: dict[_Key, _Job] = {}
        self._last_turns: dict[str, int] = {}  # by tenant
        self._turns = count(1)
        self._is_reset_due = False
        self._thread = TowerThread(tower)
        counters["tower_runs"] = 0

    def embeddings(self, sequence: Sequence, image: Image) -> Floats:
        """Return an image's embeddings. It must lie before where the last `update` made its sequence wait."""
        return self._entries[_key(sequence, image)]

    def lacks_any(self, sequence: Sequence, end: int) -> bool:
        """Whether an image that the sequence has yet to compute, and that begins before `end`, is absent."""
        images = (placed.image for placed in _images_ahead(sequence) if placed.start < end)
        return any(_key(sequence, image) not in self._entries for image in images)

    def update(self, batch: Batch, hooks: StepHooks) -> Readiness:
        """Collect what the tower has finished, and give it the next images that running sequences need."""
        if self._jobs:
            self._thread.check(hooks)
        errors = self._collect()
        readiness, waiting, in_use = Readiness({}, []), [], set[_Key]()
        is_running = batch.status == Status.RUNNING.value
        for sequence in batch.sequences[is_running & (batch.num_scheduled_tokens < batch.images_end)]:
            for placed in _images_ahead(sequence):
                if (key := _key(sequence, placed.image)) in self._entries:
                    self._entries.move_to_end(key)
                    in_use.add(key)
                    continue
                if key in errors:
                    readiness.failures.append(_failure(sequence, errors[key]))
                else:
                    readiness.waits_at[sequence.slot] = placed.start
                    waiting.append(sequence)
                break
        self._evict_all_but(in_use)
        self._cancel_all_but(waiting)
        self._submit(waiting, sum(self._entries[key].nbytes for key in in_use))
        return readiness

    def wait(self) -> bool:
        """Wait up to 10 ms for the tower. Return whether it has any work."""
        if self._jobs:
            wait([job.embeddings for job in self._jobs.values()], _WAIT_SECONDS, FIRST_COMPLETED)
        return bool(self._jobs)

    def reset(self) -> None:
        """Forget the embeddings that no sequence needs. That waits for `update`, as a step may read them."""
        self._is_reset_due = True

    def close(self) -> None:
        self._jobs.clear()
        self._thread.close()

    def _collect(self) -> dict[_Key, BaseException]:
        errors = {}
        for key in [key for key, job in self._jobs.items() if job.embeddings.done()]:
            embeddings = self._jobs.pop(key).embeddings
            if error := embeddings.exception():
                errors[key] = error
            else:
                self._entries[key] = embeddings.result()
                self._num_bytes += self._entries[key].nbytes
                self._counters["tower_runs"] += 1
        return errors

    def _evict_all_but(self, in_use: set[_Key]) -> None:
        """Evict the least recently used embeddings, until the rest fit."""
        max_bytes = CACHE_BYTES if self._keeps_unused and not self._is_reset_due else 0
        self._is_reset_due = False
        while self._num_bytes > max_bytes and (oldest := next(iter(self._entries))) not in in_use:
            self._num_bytes -= self._entries.pop(oldest).nbytes

    def _cancel_all_but(self, waiting: list[Sequence]) -> None:
        """Drop a queued image whose request has left. One that has begun cannot be stopped."""
        for key, job in list(self._jobs.items()):
            wanted = (_key(each, placed.image) for each in waiting for placed in _images_ahead(each))
            if key not in wanted and job.embeddings.cancel():
                del self._jobs[key]

    def _submit(self, waiting: list[Sequence], bytes_in_use: int) -> None:
        """Tenants take turns, and each one's most urgent and then oldest sequence goes first."""
        while len(self._jobs) < _MAX_JOBS:
            wanted = [(sequence, image) for sequence in waiting if (image := self._next_image(sequence))]
            if not wanted:
                self._last_turns.clear()
                return
            sequence, image = min(wanted, key=lambda pair: self._turn(pair[0]))
            taken = bytes_in_use + sum(job.num_bytes for job in self._jobs.values())
            num_bytes = self._spec.embedding_bytes(image)
            if taken and taken + num_bytes > CACHE_BYTES:
                return  # the embeddings in use can all be computed on, so room will come
            self._jobs[_key(sequence, image)] = _Job(self._start(image), num_bytes)
            self._last_turns[sequence.prompt.scheduling.tenant] = next(self._turns)

    def _next_image(self, sequence: Sequence) -> Image | None:
        for placed in _images_ahead(sequence):
            if (key := _key(sequence, placed.image)) not in self._entries and key not in self._jobs:
                return placed.image
        return None

    def _turn(self, sequence: Sequence) -> tuple[int, ...]:
        scheduling = sequence.prompt.scheduling
        last_turn = self._last_turns.get(scheduling.tenant, 0)
        return sequence.is_background, last_turn, scheduling.priority, sequence.arrival

    def _start(self, image: Image) -> Future[Floats]:
        embeddings = self._thread.submit(image)
        if not self._runs_beside_steps:
            self._thread.drain()
        return embeddings


def _failure(sequence: Sequence, error: BaseException) -> Failure:
    if isinstance(error, ImageError):
        return Failure(sequence, "invalid_request", str(error))
    if isinstance(error, StartupError):  # its message may hold paths, which are not for the client
        logger.error("Cannot load the vision tower. %s", error)
        reason = "The model's vision tower could not be loaded. The worker's log has the cause."
        return Failure(sequence, "step_failed", reason)
    return Failure.from_exception(sequence, error)
