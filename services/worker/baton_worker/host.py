"""Tells whether two workers run on one machine."""

import platform
from functools import cache
from pathlib import Path

from baton_wire.metadata import digest


@cache
def host_id() -> str:
    """The containers of a Linux host have names of their own, but share its boot."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return digest(boot.read_text() if boot.exists() else platform.node())
