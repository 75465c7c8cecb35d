"""The engine's interface to the disk cache. No method touches a file, or waits without a deadline."""

import logging
import threading
import time
from collections import Counter
from pathlib import Path

from baton_config.settings import StartupError
from baton_engine.kv.disk.folder import Folder
from baton_engine.kv.disk.io_thread import DiskJob, IOThread, one_operation
from baton_engine.kv.disk.reading import DiskReader
from baton_engine.kv.disk.writing import DiskWriter
from baton_engine.kv.transfer import KVCache
from baton_engine.sequence import Sequence

logger = logging.getLogger(__name__)

_OPEN_SECONDS = 2.0
_IDLE_WAIT_SECONDS = 0.005  # so that a worker that waits for the disk still serves its socket
_FLUSH_SECONDS = 10.0

# Until a prefill step has been timed, computing a block is assumed to take 4 ms, plus its size at this rate.
_ASSUMED_BLOCK_SECONDS, _ASSUMED_BYTES_PER_SECOND = 0.004, 100e6
_MIN_TIMED_TOKENS = 64  # a smaller step mostly waits for the weights, and says little about prefill
_SMOOTHING = 0.2


def open_folder(root: Path, size: int) -> Folder:
    """Create the cache's folder. One that cannot be used stops the start, but a disk that hangs does not."""
    folder = Folder(root, size)
    job: DiskJob[None] = IOThread("disk opener", threading.Event()).submit(one_operation(folder.create))
    if not job.finished.wait(_OPEN_SECONDS):
        logger.warning("The disk of %s does not answer. It will be used once it does.", folder.path)
    elif job.error:
        cause = getattr(job.error, "strerror", job.error)
        raise StartupError(f"Cannot keep KV in {folder.path}: {cause}. Choose another --kv-disk-cache.")
    return folder


class DiskCache:
    def __init__(self, folder: Folder, cache: KVCache, counters: Counter[str]) -> None:
        """`counters` are the engine's. The cache adds its own, and times prefill by `computed_tokens`."""
        self._job_finished = threading.Event()
        self._writer = DiskWriter(folder, cache, counters, self._job_finished)
        self._reader = DiskReader(folder, cache, counters, self._job_finished, self._writer.discard)
        self._counters = counters
        self._block_size = cache.shape.block_size
        self._assumed_seconds = _ASSUMED_BLOCK_SECONDS + cache.entry_bytes(0) / _ASSUMED_BYTES_PER_SECOND
        self._block_seconds: float | None = None  # a moving average of the time to compute a block
        self._last_admit = time.monotonic(), counters["computed_tokens"]

    def admit(self, admitted: list[Sequence], preempted: list[Sequence]) -> list[Sequence]:
        """Hold admitted sequences back while their KV loads, and return those that can now run.

        Call it before every step, and while idle.
        """
        self._update_block_seconds()
        self._job_finished.clear()
        for sequence in preempted:
            self._reader.cancel(sequence)
        self._writer.advance()
        ready = self._reader.advance(admitted, self._block_seconds or self._assumed_seconds)
        self._last_admit = time.monotonic(), self._counters["computed_tokens"]
        return ready

    def _update_block_seconds(self) -> None:
        started, computed_before = self._last_admit
        if (tokens := self._counters["computed_tokens"] - computed_before) >= _MIN_TIMED_TOKENS:
            seconds = (time.monotonic() - started) * self._block_size / tokens
            average = self._block_seconds or seconds
            self._block_seconds = average + _SMOOTHING * (min(seconds, 2 * average) - average)

    def remove(self, sequence: Sequence) -> None:
        """Save the KV of a sequence that has ended. Call it before the sequence loses its blocks."""
        self._reader.cancel(sequence)
        self._writer.save(sequence)

    def reset(self) -> None:
        """Empty the cache. From now on lookups miss, and the files are deleted in the background."""
        self._writer.reset()

    def wait(self) -> bool:
        """Wait up to 5 ms for a pending read or write. Return whether to call `admit` again at once."""
        is_pending = self._reader.has_work or self._writer.is_progressing
        if is_pending and not self._writer.can_copy:
            self._job_finished.wait(_IDLE_WAIT_SECONDS)
        return is_pending

    def flush(self) -> None:
        """Save what is queued before the worker exits, for up to 10 s, or until the disk stalls."""
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._writer.is_progressing and time.monotonic() < deadline:
            self.wait()
            self._job_finished.clear()
            self._writer.advance()
        if self._writer.has_work:
            logger.warning("The KV disk is too slow, so the worker exits without finishing its writes")
