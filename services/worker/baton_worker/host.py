"""Tells whether two workers run on one machine."""

import platform
from functools import cache
from pathlib import Path

from baton_wire.metadata import digest


@cache
def host_id() -> str:
    """Identify this machine by its boot id, which its containers share. Their host names differ."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return digest(boot.read_text() if boot.exists() else platform.node())
