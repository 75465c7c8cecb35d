"""Results that are slow to compute, kept in the cache folder. A lost or damaged note only costs that time."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from baton_wire.metadata import digest


def remembered(folder: Path, key: object, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    note = folder / digest(key)
    with contextlib.suppress(OSError, ValueError, TypeError):
        check, known = json.loads(note.read_bytes())
        if check == digest(known):
            return dict(known)
    result = compute()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps([digest(result), result]))
    return result
