"""A folder of files that Baton derives from a model's own, such as the config.json of a GGUF file.

Deriving them takes seconds, so the folder is cached under a digest of everything that decides its content.
A folder that fails its checksum is written again.
"""

import fcntl
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from baton_config.settings import StartupError
from baton_engine.checkpoint.open_file import identity
from baton_kernels.code_digest import code_digest
from baton_wire.metadata import digest

_CHECKSUM = "checksum"
_code_digest = cache(code_digest)  # the code that runs does not change


def cached(
    parent: Path,
    sources: Sequence[Path],
    code: Sequence[Path],
    names: Sequence[str],
    derive: Callable[[], Mapping[str, Any]],
) -> Path:
    """Return a folder in `parent` with the JSON files `names`, which `derive` makes from `sources`."""
    key = [_code_digest(tuple(code)), [[str(path), *identity(path, path.stat())] for path in sources]]
    folder = parent.absolute() / digest(key)
    try:
        if not _is_intact(folder, names):  # checked before locking, so that a read-only cache works
            if folder.is_file():
                folder.unlink(missing_ok=True)
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not _is_intact(folder, names):
                    write(derive(), folder)
                    (folder / _CHECKSUM).write_bytes(_checksum(folder, names))
    except OSError as error:
        raise StartupError(
            f"Cannot keep the config and tokenizer of {sources[0]} in {folder.parent}: {error.strerror}. "
            "Choose another folder with --cache-dir."
        ) from None
    return folder


def write(files: Mapping[str, Any], folder: Path) -> None:
    for name, content in files.items():
        partial = folder / f".{name}.partial"
        partial.write_text(json.dumps(content))
        partial.replace(folder / name)


def _checksum(folder: Path, names: Sequence[str]) -> bytes:
    return b"".join(hashlib.sha256((folder / name).read_bytes()).digest() for name in names)


def _is_intact(folder: Path, names: Sequence[str]) -> bool:
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder, names)
    except OSError:
        return False
