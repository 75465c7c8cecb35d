"""Starts a node's tensor-parallel ranks. The worker's process is the first, and the rest its children."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from baton.serve.children import Child
from baton_config.settings import StartupError, TransportSettings
from baton_engine.loading import devices
from baton_engine.settings import EngineSettings
from baton_wire.sockets import Address

if TYPE_CHECKING:
    from baton_engine.ranks.group import RankGroup

logger = logging.getLogger(__name__)

_LOCAL_RANK, _PORT = "_BATON_LOCAL_RANK", "_BATON_MASTER_PORT"  # private variables


def check(settings: EngineSettings, transport: TransportSettings) -> None:
    size, nodes = settings.tensor_parallel_size, settings.nnodes
    if size % nodes:
        raise StartupError(f"--tensor-parallel-size {size} cannot be divided equally among --nnodes {nodes}.")
    if settings.node_rank >= nodes:
        raise StartupError(
            f"--node-rank is {settings.node_rank}, but with --nnodes {nodes} the last is {nodes - 1}."
        )
    if size > 1 and not (Address(settings.master_addr, 1).is_loopback or transport.insecure_transport):
        raise StartupError(
            f"Other hosts can reach --master-addr {settings.master_addr}, and traffic between ranks has no "
            "authentication, whatever the secret. Pass --insecure-transport if the network is private."
        )


def own_rank(settings: EngineSettings) -> int:
    return settings.node_rank * settings.local_ranks + int(os.environ.get(_LOCAL_RANK, 0))


def join(
    settings: EngineSettings, command: Sequence[str] = (), cleanup: ExitStack | None = None
) -> tuple[EngineSettings, "RankGroup | None"]:
    """Start or join the worker's ranks on `settings.backend`. Return this rank's settings and its group.

    The other ranks run this process's `baton` command, and exit with it. A process that is not a worker,
    such as `baton.LLM`, gives them their `command`, and stops them by unwinding `cleanup`.
    """
    if settings.tensor_parallel_size == 1:
        if settings.backend != "triton":
            _warn_of_numa()
        return settings, None

    from baton_engine.ranks import group  # here, because it imports torch
    from baton_kernels.cpu import cores

    rank, count = own_rank(settings), settings.local_ranks
    threads = max(1, (settings.threads or cores.default_threads()) // count)
    own_cores = share_of_cores(cores.allowed_cores(), numa_nodes(), rank % count, count)
    if devices.find_cards(settings):
        devices.take_gpu(rank % count)
    server = None if rank else group.listen(settings)
    port = server.getsockname()[1] if server else int(os.environ.get(_PORT, settings.master_port))
    words = [*(command or sys.argv[1:]), f"--backend={settings.backend}"]
    children = [
        Child(f"rank {rank + local}", words, {_LOCAL_RANK: str(local), _PORT: str(port)})
        for local in range(1, 1 if rank % count else count)
    ]
    if cleanup:
        for child in children:
            cleanup.callback(child.kill)
    if hasattr(os, "sched_setaffinity"):  # after the children have started, or they would inherit it
        os.sched_setaffinity(0, own_cores)

    def check_children() -> None:
        for child in children:
            if not child.is_running:
                raise StartupError(child.cause_of_death())

    ranks = group.RankGroup(
        rank, settings.tensor_parallel_size, (settings.master_addr, port), server, check_children
    )
    return replace(settings, threads=threads), ranks


def _warn_of_numa() -> None:
    from baton_kernels.cpu import cores

    if (spanned := sum(bool(node & cores.allowed_cores()) for node in numa_nodes())) > 1:
        logger.warning(
            "This worker's cores span %d NUMA nodes, so most threads read weights from another's memory. "
            "--tensor-parallel-size %d gives each node its own share, with the same answers.",
            spanned,
            spanned,
        )


def numa_nodes(root: Path = Path("/sys/devices/system/node")) -> list[set[int]]:
    return [
        {int(core.name[3:]) for core in node.glob("cpu[0-9]*")} for node in sorted(root.glob("node[0-9]*"))
    ]


def share_of_cores(allowed: set[int], nodes: Sequence[set[int]], rank: int, ranks: int) -> set[int]:
    """Give a rank whole NUMA nodes, or an equal part of one, so that its weights are in local memory."""
    usable = [sorted(node & allowed) for node in nodes if node & allowed] or [sorted(allowed)]
    if len(usable) >= ranks:
        own = usable[rank * len(usable) // ranks : (rank + 1) * len(usable) // ranks]
        return {core for node in own for core in node}
    node = rank * len(usable) // ranks
    sharers = [other for other in range(ranks) if other * len(usable) // ranks == node]
    index, cores = sharers.index(rank), usable[node]
    if len(cores) < len(sharers):
        return set(cores)
    return set(cores[index * len(cores) // len(sharers) : (index + 1) * len(cores) // len(sharers)])
