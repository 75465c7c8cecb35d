"""Caches slow results as JSON files. A missing or damaged file is recomputed."""

import contextlib
import fcntl
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from baton_wire.metadata import digest


def memoize_on_disk(folder: Path, key: object, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the stored result, or compute it. Of workers that start together, only the first computes."""
    path = folder / digest(key)
    with contextlib.ExitStack() as lock:
        with contextlib.suppress(OSError):  # a read-only folder may still hold the result
            folder.mkdir(parents=True, exist_ok=True)
            fcntl.flock(lock.enter_context(path.open("a")), fcntl.LOCK_EX)
        with contextlib.suppress(OSError, ValueError, TypeError):
            checksum, cached = json.loads(path.read_bytes())
            if checksum == digest(cached):
                return dict(cached)
        result = compute()
        with contextlib.suppress(OSError):
            path.write_text(json.dumps([digest(result), result]))
        return result
