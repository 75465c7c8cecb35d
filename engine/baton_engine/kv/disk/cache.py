"""The engine's interface to the disk cache. No method touches a file, or waits without a deadline."""

import logging
import threading
import time
from collections import Counter
from pathlib import Path

from baton_config.settings import StartupError
from baton_engine.kv.disk.folder import Folder
from baton_engine.kv.disk.reading import DiskReader
from baton_engine.kv.disk.writing import DiskWriter
from baton_engine.kv.transfer import KVCache
from baton_engine.sequence import Sequence

logger = logging.getLogger(__name__)

_OPEN_SECONDS = 2.0
_IDLE_WAIT_SECONDS = 0.005  # between an idle worker's looks at its socket
_STALLED_SECONDS = 2.5  # of one write, after which an idle or exiting worker stops waiting for it
_FLUSH_SECONDS = 10.0

# Until a prefill step has been timed, loading a block is taken to be worth this much time.
_ASSUMED_BLOCK_SECONDS, _ASSUMED_BYTES_PER_SECOND = 0.004, 100e6
_MIN_TIMED_TOKENS = 64  # a smaller step mostly waits for the weights, and says little about prefill
_SMOOTHING = 0.2


def open_folder(root: Path, size: int) -> Folder:
    """Create the cache's folder. One that cannot be used stops the start, but a disk that hangs does not."""
    folder, errors = Folder(root, size), list[OSError]()

    def create() -> None:
        try:
            folder.create()
        except OSError as error:
            errors.append(error)

    thread = threading.Thread(target=create, name="disk opener", daemon=True)
    thread.start()
    thread.join(_OPEN_SECONDS)
    if errors:
        raise StartupError(
            f"Cannot keep KV in {folder.path}: {errors[0].strerror}. Choose another --kv-disk-cache."
        )
    if thread.is_alive():
        logger.warning("The disk of %s does not answer. It will be used once it does.", folder.path)
    return folder


class DiskCache:
    def __init__(self, folder: Folder, cache: KVCache, counters: Counter[str]) -> None:
        """`counters` are the engine's: this adds its own, and follows `computed_tokens`."""
        self._job_finished = threading.Event()
        self._writer = DiskWriter(folder, cache, counters, self._job_finished)
        self._reader = DiskReader(folder, cache, counters, self._job_finished, self._writer.discard)
        self._counters = counters
        self._block_size = cache.shape.block_size
        self._assumed_seconds = _ASSUMED_BLOCK_SECONDS + cache.entry_bytes(0) / _ASSUMED_BYTES_PER_SECOND
        self._block_seconds: float | None = None  # to compute one, as measured
        self._last_admit = time.monotonic(), counters["computed_tokens"]

    def admit(self, admitted: list[Sequence], preempted: list[Sequence]) -> list[Sequence]:
        """Hold admitted sequences back while their KV loads, and return those that can now run.

        Call it before every step, and while idle.
        """
        self._time_last_step()
        self._job_finished.clear()
        for sequence in preempted:
            self._reader.forget(sequence)
        self._writer.advance()
        ready = self._reader.advance(admitted, self._block_seconds or self._assumed_seconds)
        self._last_admit = time.monotonic(), self._counters["computed_tokens"]
        return ready

    def _time_last_step(self) -> None:
        started, computed_before = self._last_admit
        if (tokens := self._counters["computed_tokens"] - computed_before) >= _MIN_TIMED_TOKENS:
            seconds = (time.monotonic() - started) * self._block_size / tokens
            average = self._block_seconds or seconds
            self._block_seconds = average + _SMOOTHING * (min(seconds, 2 * average) - average)

    def remove(self, sequence: Sequence) -> None:
        """Save the KV of a sequence that has ended. Call it before the sequence loses its blocks."""
        self._reader.forget(sequence)
        self._writer.save(sequence)

    def reset(self) -> None:
        """Empty the cache. From now on lookups miss, and the files are deleted in the background."""
        self._writer.reset()

    def wait(self) -> bool:
        """Wait up to 5 ms for a pending read or write. Returns whether to call `admit` again at once."""
        is_pending = self._reader.has_work or self._is_writing()
        if is_pending and not self._writer.can_copy:
            self._job_finished.wait(_IDLE_WAIT_SECONDS)
        return is_pending

    def _is_writing(self) -> bool:
        return self._writer.has_work and self._writer.stalled_seconds < _STALLED_SECONDS

    def flush(self) -> None:
        """Save what is queued before the worker exits, for up to 10 s, or until the disk stalls."""
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._is_writing() and time.monotonic() < deadline:
            self.wait()
            self._job_finished.clear()
            self._writer.advance()
        if self._writer.has_work:
            logger.warning("The KV disk is too slow, so the worker exits without finishing its writes")
