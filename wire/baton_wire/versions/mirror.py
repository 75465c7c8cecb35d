"""Keeps a hold on each copy that a service wants, and fetches from its peers those that its host lacks."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue

from baton_wire.versions.messages import Fetch, Piece
from baton_wire.versions.store import PIECE_BYTES, Copy, Files, Store

_FETCHING_THREADS = 4
_PIECE_SECONDS = 2.0  # after which a piece is asked for again
_MAX_ASKS = 3


class _NotDelivered(Exception):
    """No peer has sent the copy whole. It is fetched again for as long as it is wanted."""


class Mirror:
    """Its methods never block: files are read and written on its own threads, which call the callbacks."""

    def __init__(self, store: Store, ask: Callable[[Fetch], None], on_change: Callable[[], None]) -> None:
        """`ask` sends a `Fetch` to a peer that has the copy, if there is one."""
        self.folder = store.folder
        self._store = store
        self._ask = ask
        self._on_change = on_change
        self._jobs: dict[str, Future[Copy]] = {}
        self._arrivals: dict[str, SimpleQueue[Piece]] = {}  # of the fetches that are under way
        self._fetchers = ThreadPoolExecutor(_FETCHING_THREADS, "fetching copies")
        self._disk = ThreadPoolExecutor(1, "copies")  # one, so that no read follows its copy's release
        self._disk.submit(store.sweep)

    @property
    def held(self) -> frozenset[str]:
        return frozenset(digest for digest, job in self._jobs.items() if job.done() and not job.exception())

    def get(self, digest: str) -> Copy | None:
        """Return a wanted copy once it is here. Raises `OSError` if the disk cannot take it."""
        job = self._jobs.get(digest)
        with contextlib.suppress(_NotDelivered):
            return job.result() if job and job.done() else None
        return None

    def adopt(self, copy: Copy) -> None:
        """Take over the hold on a copy, until a call of `want` leaves it out."""
        self._release(copy.digest)
        self._jobs[copy.digest] = Future()
        self._jobs[copy.digest].set_result(copy)

    def want(self, digests: Collection[str]) -> None:
        for digest, job in list(self._jobs.items()):
            if digest not in digests or (job.done() and isinstance(job.exception(), _NotDelivered)):
                self._release(digest)
        for digest in digests:
            if digest not in self._jobs:
                self._jobs[digest] = self._fetchers.submit(self._obtain, digest)
                self._jobs[digest].add_done_callback(lambda _: self._on_change())

    def receive(self, message: Fetch | Piece, reply: Callable[[Piece], None]) -> None:
        if isinstance(message, Piece):
            if arrivals := self._arrivals.get(message.asked.copy):
                arrivals.put(message)
        elif message.copy in self.held:
            self._disk.submit(_send_piece, self._jobs[message.copy].result(), message, reply)

    def close(self) -> None:
        self.want(())
        self._fetchers.shutdown(wait=False, cancel_futures=True)
        self._disk.shutdown(wait=False)

    def _release(self, digest: str) -> None:
        def release(job: Future[Copy]) -> None:
            if not (job.cancelled() or job.exception()):
                with contextlib.suppress(RuntimeError):  # the process is ending, and so are its holds
                    self._disk.submit(job.result().release)

        if job := self._jobs.pop(digest, None):
            job.cancel()
            job.add_done_callback(release)

    def _obtain(self, digest: str) -> Copy:
        if copy := self._store.hold(digest):
            return copy
        arrivals = self._arrivals[digest] = SimpleQueue()
        try:
            copy = self._store.add(_fetched_files(partial(self._fetch, digest, arrivals)))
        finally:
            if self._arrivals.get(digest) is arrivals:  # else the copy was dropped, and is wanted anew
                self._arrivals.pop(digest, None)
        if copy.digest != digest:
            copy.release()
            raise _NotDelivered
        return copy

    def _fetch(self, digest: str, arrivals: SimpleQueue[Piece], file: int, offset: int) -> Piece:
        fetch = Fetch(digest, file, offset)
        for _ in range(_MAX_ASKS):
            if digest not in self._jobs:
                break
            self._ask(fetch)
            with contextlib.suppress(Empty):
                while (piece := arrivals.get(timeout=_PIECE_SECONDS)).asked != fetch:
                    pass
                return piece
        raise _NotDelivered


def _fetched_files(fetch: Callable[[int, int], Piece]) -> Files:
    def content(piece: Piece) -> Iterator[bytes]:
        while piece.data:
            yield piece.data
            piece = fetch(piece.asked.file, piece.asked.offset + len(piece.data))

    for file in count():
        if not (first := fetch(file, 0)).name:
            return
        yield first.name, content(first)


def _send_piece(copy: Copy, fetch: Fetch, reply: Callable[[Piece], None]) -> None:
    if not 0 <= fetch.file < len(copy.names):
        reply(Piece(fetch, "", b""))
        return
    name = copy.names[fetch.file]
    with (copy.folder / name).open("rb") as file:
        reply(Piece(fetch, name, os.pread(file.fileno(), PIECE_BYTES, fetch.offset)))
