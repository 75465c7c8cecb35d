"""How ranks meet and talk, on `torch.distributed`. All that they send is plain tensors and JSON."""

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

from baton_engine.settings import EngineSettings
from baton_kernels.cache import Bytes
from baton_kernels.weights import Floats
from baton_wire.settings import StartupError

_MEETING = timedelta(minutes=30)  # another machine may still be downloading
_SILENCE = timedelta(seconds=60)  # after which a rank takes the others for lost
_POLL_SECONDS = 0.02
_FIRST_BYTES = 4096  # of a message, which seldom has more


def listen(settings: EngineSettings) -> socket.socket:
    """Left to itself, torch's store would listen on every interface."""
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


class Group:
    def __init__(
        self,
        rank: int,
        size: int,
        master: tuple[str, int],
        server: socket.socket | None,
        check: Callable[[], None],
    ) -> None:
        """Rank 0 has the `server`. While it waits for the others, `check` raises if one cannot come."""
        self.rank, self.size = rank, size
        self._check = check
        torch.set_num_threads(1)
        self._host = server.getsockname()[0] if server else _own_address(master)
        self._store = TCPStore(
            *master,
            is_master=server is not None,
            timeout=_MEETING,
            wait_for_workers=False,
            master_listen_fd=server.detach() if server else None,
        )

    def exchange(self, topic: str, own: Any) -> list[Any]:
        """Each rank's JSON, once all have come this far."""
        self._store.set(f"{topic} {self.rank}", json.dumps(own))
        keys, deadline = [f"{topic} {rank}" for rank in range(self.size)], time.monotonic() + _MEETING.seconds
        while not self._store.check(keys):
            self._check()
            if time.monotonic() > deadline:
                raise StartupError(f"Not all of the {self.size} ranks came. Start every --node-rank.")
            time.sleep(_POLL_SECONDS)
        return [json.loads(self._store.get(key)) for key in keys]

    def part(self) -> None:
        """Rank 0 has the store, so it stays until the others have read why they all stop."""
        self._store.set(f"parted {self.rank}", "")
        if not self.rank:
            with contextlib.suppress(RuntimeError):
                self._store.wait([f"parted {rank}" for rank in range(self.size)], timedelta(seconds=2))

    def connect(self) -> None:
        gloo: Any = ProcessGroupGloo  # `init_process_group` would choose the interface by the host's name
        options = gloo._Options()
        options._timeout, options._threads = _SILENCE, 1
        with _new_threads_wait_their_turn():
            options._devices = [gloo.create_device(hostname=self._host)]
            self._gloo = gloo(PrefixStore("gloo", self._store), self.rank, self.size, options)

    def everyones(self, own: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """[rank, ...], of arrays of one shape. All-to-all takes one hop, and gloo's gather a ring of them."""
        gathered, copies = np.empty((self.size, *own.shape), own.dtype), np.tile(own.ravel(), self.size)
        self._gloo.alltoall_base(torch.from_numpy(gathered.ravel()), torch.from_numpy(copies), [], []).wait()
        return gathered

    @cached_property
    def _nccl(self) -> Any:
        nccl: Any = torch.distributed.ProcessGroupNCCL
        return nccl(PrefixStore("nccl", self._store), self.rank, self.size, nccl.Options())

    def stack(self, own: torch.Tensor) -> torch.Tensor:
        gathered = own.new_empty((self.size, *own.shape))
        (self._nccl if own.is_cuda else self._gloo)._allgather_base(gathered.view(-1), own.view(-1)).wait()
        return gathered

    def all_gather(self, own: Floats, shares: Sequence[int], out: Floats) -> None:
        padded = np.zeros((len(own), max(shares)), np.float32)
        padded[:, : shares[self.rank]] = own[:, : shares[self.rank]]
        parts = [part[:, :share] for part, share in zip(self.everyones(padded), shares, strict=True)]
        np.concatenate(parts, 1, out=out)

    def broadcast(self, message: bytes = b"") -> bytes:
        """Rank 0's."""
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
        """To rank 0, of arrays of one shape."""
        parts = [np.empty_like(own) for _ in range(0 if self.rank else self.size)]
        self._gloo.gather([[*map(torch.from_numpy, parts)]] if parts else [], [torch.from_numpy(own)]).wait()
        return parts

    def scatter(self, parts: Sequence[Bytes], own: Bytes) -> None:
        """From rank 0, into each rank's `own`."""
        self._gloo.scatter([torch.from_numpy(own)], [[*map(torch.from_numpy, parts)]] if parts else []).wait()


@contextlib.contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Gloo's reader spins while its writer has the lock, so it must not take the writer's core."""
    with contextlib.ExitStack() as restore:
        # Linux alone has this, and a sandbox may forbid it.
        with contextlib.suppress(AttributeError, OSError):
            usual = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            restore.callback(os.sched_setscheduler, 0, *usual)
        yield


def _own_address(master: tuple[str, int]) -> str:
    """That by which the master is reached, once it listens."""
    deadline = time.monotonic() + _MEETING.seconds
    while True:
        try:
            with socket.create_connection(master, timeout=5) as connection:
                return str(connection.getsockname()[0])
        except OSError as error:
            if time.monotonic() > deadline:
                raise StartupError(f"Found no rank 0 at {master[0]} port {master[1]}: {error}.") from None
            time.sleep(10 * _POLL_SECONDS)
