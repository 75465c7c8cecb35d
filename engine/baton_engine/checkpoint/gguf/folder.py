"""Builds the model folder that stands in for a GGUF file: config, tokenizer, templates and tensor listing.

Reading a header takes seconds, so the folder is cached under a digest of everything that decides its content.
A folder that fails its checksum is written again.
"""

import fcntl
import hashlib
import json
import logging
import re
from pathlib import Path
from typing import Any

from baton_config.settings import StartupError
from baton_engine.checkpoint.gguf.tensors import LISTING
from baton_engine.checkpoint.open_file import identity
from baton_kernels.code_digest import code_digest
from baton_wire.metadata import digest

logger = logging.getLogger(__name__)

PART = re.compile(r"-([0-9]{5})-of-([0-9]{5})(?=\.gguf$)", re.IGNORECASE)
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json", LISTING)
_CHECKSUM = "checksum"


def parts(name: str) -> list[str]:
    """List all the shards of a split GGUF file, given the name of any one."""
    if (match := PART.search(name)) is None:
        return [name]
    count = max(1, int(match[2]))
    return [PART.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)]


def of(file: Path, cache_folder: Path) -> Path:
    """Return the cached folder for a GGUF file, and write it if necessary."""
    paths = [file.absolute().with_name(name) for name in parts(file.name)]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise StartupError(f"{file} comes in {len(paths)} parts, and {missing[0]} is not beside it.")
    code = code_digest(sorted(Path(__file__).parent.glob("*.py")))
    folder = (
        cache_folder.absolute() / "gguf" / digest([code, [identity(path, path.stat()) for path in paths]])
    )
    try:
        if not _is_intact(folder):  # checked before locking, so that a read-only cache works
            if folder.is_file():
                folder.unlink(missing_ok=True)
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not _is_intact(folder):
                    _write(_translate(paths), folder)
    except OSError as error:
        raise StartupError(
            f"Cannot keep the config and tokenizer of {file} in {folder.parent}: {error.strerror}. "
            "Choose another folder with --cache-dir."
        ) from None
    return folder


def _checksum(folder: Path) -> bytes:
    return b"".join(hashlib.sha256((folder / name).read_bytes()).digest() for name in _FILES)


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder)
    except OSError:
        return False


def _write(files: dict[str, Any], folder: Path) -> None:
    for name, content in files.items():
        (folder / "partial").write_text(json.dumps(content))
        (folder / "partial").replace(folder / name)
    (folder / _CHECKSUM).write_bytes(_checksum(folder))


def _translate(paths: list[Path]) -> dict[str, Any]:
    from baton_engine.checkpoint.gguf import config, header, tokenizer  # only a first start imports gguf

    logger.info("Reading the header of %s", paths[0])
    parsed = header.read(paths)
    try:
        files = {"config.json": config.translate(parsed), **tokenizer.files(parsed.metadata)}
    except KeyError as error:
        raise StartupError(f"{paths[0]} lacks {error.args[0]}, so it is no whole model.") from None
    except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError) as error:
        raise StartupError(
            f"The metadata in {paths[0]} is damaged: {error}. Download the file again."
        ) from None
    return files | {LISTING: {"parts": parsed.parts}}
