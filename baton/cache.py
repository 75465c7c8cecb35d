"""`baton cache`: what the cache folder holds, and pruning it. All of it can be made again."""

import argparse
import contextlib
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from baton.table import table
from baton_config.settings import StartupError
from baton_engine.loading import kernel_cache
from baton_engine.settings import EngineSettings

_NOTE_FOLDERS = ("digests", "configs")
_OURS = re.compile(r"[0-9a-f]{32,64}(\.\w+)*")  # the folder may have been given by mistake
_KERNEL = re.compile(r"[A-Z2-7]{52}")  # Triton names a kernel's folder by a SHA-256 in base 32


def cache(arguments: argparse.Namespace) -> None:
    given = arguments.cache_dir or os.environ.get("BATON_CACHE_DIR")
    folder = EngineSettings(cache_dir=Path(given) if given else None).cache_folder
    try:
        print(_prune(folder) if arguments.action == "prune" else _describe(folder))
    except OSError as error:
        raise StartupError(f"{error.filename}: {error.strerror}.") from None


def _describe(folder: Path) -> str:
    weights, notes, mapped = _files(folder, "weights"), _files(folder, *_NOTE_FOLDERS), _mapped_names()
    rows = [
        [
            path.name,
            _megabytes(status.st_size),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(status.st_mtime)),
            "unfinished" if path.suffix else "in use" if path.name in mapped else "unused",
        ]
        for path, status in sorted(weights.items(), key=lambda item: -item[1].st_mtime)
        if path.suffix != ".lock"
    ]
    kernels = sum(_kernels(folder).values())
    total = kernels + sum(status.st_size for status in (weights | notes).values())
    summary = (
        f"{folder} holds {_megabytes(total)}. Files of packed weights: {len(rows)}. Notes: {len(notes)}."
    ) + (f" Compiled GPU kernels: {_megabytes(kernels)}." if kernels else "")
    return (
        f"{table([['PACKED WEIGHTS', 'SIZE', 'LAST USED', 'STATE'], *rows])}\n\n{summary}"
        if rows
        else summary
    )


def _prune(folder: Path) -> str:
    """A worker that this process cannot see keeps what it has mapped, and packs it anew when it restarts."""
    removed, mapped = _files(folder, *_NOTE_FOLDERS), _mapped_names()
    for path in removed:
        path.unlink(missing_ok=True)
    weights = _files(folder, "weights")
    for stem in {path.stem for path in weights} - mapped:
        lock = folder / "weights" / f"{stem}.lock"
        with lock.open("a") as file, contextlib.suppress(BlockingIOError):  # a worker is packing it
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            own = {path: status for path, status in weights.items() if path.stem == stem and path != lock}
            for path in (*own, lock):
                path.unlink(missing_ok=True)
            removed |= own
    freed, kept = (
        sum(status.st_size for status in files.values()) for files in (removed, _files(folder, "weights"))
    )
    freed, kept = freed + _prune_kernels(folder), kept + sum(_kernels(folder).values())
    return f"Freed {_megabytes(freed)} in {folder}." + (
        f" Running workers use {_megabytes(kept)}." if kept else ""
    )


def _prune_kernels(folder: Path) -> int:
    """Remove the compiled kernels, unless a GPU worker is running. Returns the bytes freed."""
    if not (kernels := _kernels(folder)):
        return 0
    with (folder / kernel_cache.FOLDER / kernel_cache.LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return 0
        for path in kernels:
            shutil.rmtree(path)
    return sum(kernels.values())


def _kernels(folder: Path) -> dict[Path, int]:
    """The folder of each compiled kernel, with its size."""
    found = {}
    for path in (folder / kernel_cache.FOLDER).glob("*/"):
        with contextlib.suppress(FileNotFoundError):  # Triton is writing it
            if _KERNEL.fullmatch(path.name):
                found[path] = sum(file.stat().st_size for file in path.iterdir())
    return found


def _files(folder: Path, *names: str) -> dict[Path, os.stat_result]:
    found = {}
    for path in (path for name in names for path in (folder / name).glob("*")):
        with contextlib.suppress(FileNotFoundError):
            if _OURS.fullmatch(path.name) and path.is_file():
                found[path] = path.stat()
    return found


def _mapped_names() -> set[str]:
    return {
        name for maps in _memory_maps() for name in re.findall(r"/weights/([0-9a-f]+)$", maps, re.MULTILINE)
    }


def _memory_maps() -> Iterator[str]:
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            yield (path / "maps").read_text(errors="replace")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
