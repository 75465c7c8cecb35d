"""The limits that Linux's control groups put on this process, as Docker, Slurm and systemd set them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

MOUNT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def _folders(controller: str, mount: Path, membership: Path) -> Iterator[Path]:
    """Yield the process's own group and all its ancestors, since a limit on any of them binds it.

    Cgroup v2 has one tree, and v1 has a tree for each controller.
    """
    trees = {"": mount, controller: mount / controller}
    groups: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in membership.read_text(errors="surrogateescape").splitlines():
            _, controllers, group = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), group.lstrip("/"))
    for name, tree in trees.items():
        own = Path(groups.get(name, ""))
        yield from (tree / each for each in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Read the numbers in these files. There are none if a file is missing or sets no limit."""
    try:
        numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):  # v2 writes "max" for no limit
        return []
    return [] if -1 in numbers else numbers


def memory_limit(mount: Path = MOUNT, membership: Path = MEMBERSHIP) -> int | None:
    """Return the tightest limit on this process's memory, in bytes."""
    folders = _folders("memory", mount, membership)
    limits = (_numbers(each, "memory.max") or _numbers(each, "memory.limit_in_bytes") for each in folders)
    return min((limit[0] for limit in limits if limit), default=None)


def cpu_quota(mount: Path = MOUNT, membership: Path = MEMBERSHIP) -> float | None:
    """Return the tightest quota on this process's CPU time, in cores."""
    quotas = (
        _numbers(each, "cpu.max") or _numbers(each, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for each in _folders("cpu", mount, membership)
    )
    return min((allowance / period for allowance, period in filter(None, quotas)), default=None)
