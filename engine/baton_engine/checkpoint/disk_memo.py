"""Caches slow results as JSON files. A missing or damaged file is recomputed."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from baton_wire.metadata import digest


def memoize_on_disk(folder: Path, key: object, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    path = folder / digest(key)
    with contextlib.suppress(OSError, ValueError, TypeError):
        checksum, cached = json.loads(path.read_bytes())
        if checksum == digest(cached):
            return dict(cached)
    result = compute()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([digest(result), result]))
    return result
