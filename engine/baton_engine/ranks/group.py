"""The ranks' rendezvous and collectives, on `torch.distributed`. They send only plain tensors and JSON."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, TCPStore

from baton_config.settings import StartupError
from baton_engine.ranks.interfaces import bind_nccl
from baton_engine.settings import EngineSettings
from baton_kernels.cache import Bytes
from baton_kernels.weights import Floats

_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)  # another machine may still be downloading
_COLLECTIVE_TIMEOUT = timedelta(seconds=60)  # after which a rank takes the others for lost
_POLL_SECONDS = 0.02
_FIRST_BYTES = 4096  # a broadcast sends this much at once, so that most messages need no second one


class RankLost(Exception):
    """A collective failed. The ranks cannot get back in step, so the worker has to exit."""


class OtherRankRaised(Exception):
    """The step raised an exception on another rank. The ranks are still in step."""


def listen(settings: EngineSettings) -> socket.socket:
    """Open rank 0's rendezvous socket. Left to itself, torch's store would listen on every interface."""
    address, port = settings.master_addr, settings.master_port if settings.nnodes > 1 else 0
    try:
        return socket.create_server(
            (address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise StartupError(
            f"The ranks cannot meet at {address} port {port}: {cause}. "
            "--master-addr is an address of the machine with --node-rank 0, and --master-port is free there."
        ) from None


class RankGroup:
    def __init__(
        self,
        rank: int,
        size: int,
        master: tuple[str, int],
        server: socket.socket | None,
        check: Callable[[], None],
    ) -> None:
        """Only rank 0 has a `server`. `check` is called while waiting, and raises if a rank has died."""
        self.rank, self.size = rank, size
        self._check = check
        self._unconfirmed_chunks: int | None = None  # in a step that has not yet reached a collective
        torch.set_num_threads(1)
        self._host = server.getsockname()[0] if server else _own_address(master)
        self._store = TCPStore(
            *master,
            is_master=server is not None,
            timeout=_RENDEZVOUS_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=server.detach() if server else None,
        )

    def exchange(self, topic: str, own: Any) -> list[Any]:
        """Wait until every rank has given a JSON value for this topic, and return the values by rank."""
        self._store.set(f"{topic} {self.rank}", json.dumps(own))
        keys = [f"{topic} {rank}" for rank in range(self.size)]
        deadline = time.monotonic() + _RENDEZVOUS_TIMEOUT.seconds
        while not self._store.check(keys):
            self._check()
            if time.monotonic() > deadline:
                raise StartupError(f"Not all of the {self.size} ranks came. Start every --node-rank.")
            time.sleep(_POLL_SECONDS)
        return [json.loads(self._store.get(key)) for key in keys]

    def leave(self) -> None:
        """Give up starting. Rank 0 hosts the store, so it stays until the others have read the reason."""
        self._store.set(f"parted {self.rank}", "")
        if not self.rank:
            with contextlib.suppress(RuntimeError):
                self._store.wait([f"parted {rank}" for rank in range(self.size)], timedelta(seconds=2))

    def connect(self) -> None:
        """Open the gloo connections, which the first collective would otherwise do."""
        _ = self._gloo

    @cached_property
    def _gloo(self) -> Any:
        gloo: Any = ProcessGroupGloo  # `init_process_group` would choose the interface by the host's name
        options = gloo._Options()
        options._timeout, options._threads = _COLLECTIVE_TIMEOUT, 1
        with _batch_scheduled_threads():
            options._devices = [gloo.create_device(hostname=self._host)]
            return gloo(PrefixStore("gloo", self._store), self.rank, self.size, options)

    def _gather_everywhere(self, own: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """Stack the ranks' arrays, of one shape. All-to-all takes one hop, and gloo's all-gather a ring."""
        gathered, copies = np.empty((self.size, *own.shape), own.dtype), np.tile(own.ravel(), self.size)
        with _losing_rank():
            self._gloo.alltoall_base(
                torch.from_numpy(gathered.ravel()), torch.from_numpy(copies), [], []
            ).wait()
        return gathered

    def barrier(self) -> None:
        self._gather_everywhere(np.zeros(1, np.uint8))

    def begin_step(self, num_chunks: int) -> None:
        """Have the step's first collective check that no rank has raised on its way there.

        That check has the shape of `end_step`, so it pairs with the `end_step` of a rank that has raised.
        """
        self._unconfirmed_chunks = num_chunks

    def _confirm_step(self) -> None:
        if (num_chunks := self._unconfirmed_chunks) is not None:
            self.end_step([False] * num_chunks)

    def end_step(self, broken: Sequence[bool], *, raised: bool = False) -> list[bool]:
        """Return which chunks are broken on any rank. Raises `OtherRankRaised` if only others have raised."""
        self._unconfirmed_chunks = None
        reports = self._gather_everywhere(np.array([raised, *broken], np.uint8))
        if reports[:, 0].any() and not raised:
            raise OtherRankRaised(
                f"The step raised on rank {reports[:, 0].argmax()}, whose log has the cause."
            )
        return [*map(any, reports[:, 1:].T)]

    @cached_property
    def _nccl(self) -> Any:
        bind_nccl(self._host, os.environ)
        nccl: Any = torch.distributed.ProcessGroupNCCL
        return nccl(PrefixStore("nccl", self._store), self.rank, self.size, nccl.Options())

    def stack(self, own: torch.Tensor) -> torch.Tensor:
        """Stack the ranks' tensors, of one shape. On a GPU this is queued like a kernel."""
        if own.is_cuda:
            group = self._nccl  # a CUDA graph replays this without Python, so it cannot confirm the step
        else:
            group = self._gloo
            self._confirm_step()
        gathered = own.new_empty((self.size, *own.shape))
        with _losing_rank():
            group._allgather_base(gathered.view(-1), own.view(-1)).wait()
        return gathered

    def all_gather(self, own: Floats, shares: Sequence[int], out: Floats) -> None:
        """Concatenate the first `shares[rank]` columns of each rank's `own` into `out`."""
        self._confirm_step()
        padded = np.zeros((len(own), max(shares)), np.float32)
        padded[:, : shares[self.rank]] = own[:, : shares[self.rank]]
        parts = [part[:, :share] for part, share in zip(self._gather_everywhere(padded), shares, strict=True)]
        np.concatenate(parts, 1, out=out)

    def broadcast(self, message: bytes = b"") -> bytes:
        """Return rank 0's message on every rank."""
        framed = bytearray((len(message).to_bytes(8, "little") + message).ljust(_FIRST_BYTES))
        self._broadcast(memoryview(framed)[:_FIRST_BYTES])
        size = 8 + int.from_bytes(framed[:8], "little")
        if size > _FIRST_BYTES:
            framed = framed.ljust(size)
            self._broadcast(memoryview(framed)[_FIRST_BYTES:])
        return bytes(framed[8:size])

    def _broadcast(self, data: memoryview) -> None:
        self._gloo.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0).wait()

    def gather(self, own: Bytes) -> list[Bytes]:
        """Return the ranks' arrays, of one shape, on rank 0. The other ranks get an empty list."""
        parts = [np.empty_like(own) for _ in range(0 if self.rank else self.size)]
        self._gloo.gather([[*map(torch.from_numpy, parts)]] if parts else [], [torch.from_numpy(own)]).wait()
        return parts

    def scatter(self, parts: Sequence[Bytes], own: Bytes) -> None:
        """Send each rank one of rank 0's `parts`, into its `own`."""
        self._gloo.scatter([torch.from_numpy(own)], [[*map(torch.from_numpy, parts)]] if parts else []).wait()


@contextlib.contextmanager
def _losing_rank() -> Iterator[None]:
    """Tell a collective's failure from that of the step around it."""
    try:
        yield
    except RuntimeError as error:
        raise RankLost(str(error)) from None


@contextlib.contextmanager
def _batch_scheduled_threads() -> Iterator[None]:
    """Keep gloo's reader thread from preempting its writer, since it spins while the writer has the lock."""
    with contextlib.ExitStack() as restore:
        # Linux alone has this, and a sandbox may forbid it.
        with contextlib.suppress(AttributeError, OSError):
            usual = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            restore.callback(os.sched_setscheduler, 0, *usual)
        yield


def _own_address(master: tuple[str, int]) -> str:
    """Wait for rank 0 to listen, and return the local address from which this rank reaches it."""
    deadline = time.monotonic() + _RENDEZVOUS_TIMEOUT.seconds
    while True:
        try:
            with socket.create_connection(master, timeout=5) as connection:
                return str(connection.getsockname()[0])
        except OSError as error:
            if time.monotonic() > deadline:
                raise StartupError(f"Found no rank 0 at {master[0]} port {master[1]}: {error}.") from None
            time.sleep(10 * _POLL_SECONDS)
