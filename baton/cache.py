"""`baton cache`: lists or prunes packed weights, copies of adapters and updates, and compiled kernels."""

import argparse
import contextlib
import fcntl
import os
import re
import shutil
import time
from pathlib import Path

from baton.table import table
from baton_config.settings import StartupError
from baton_engine.loading import kernel_cache
from baton_engine.settings import EngineSettings
from baton_wire.versions.store import Store

_NOTE_FOLDERS = ("digests", "configs")  # small files that save a worker from reading a checkpoint again
_OWN_FILE = re.compile(r"[0-9a-f]{32,64}(\.\w+)*")  # nothing else is touched, in case --cache-dir is wrong
_KERNEL_FOLDER = re.compile(r"[A-Z2-7]{52}")  # Triton names a kernel's folder by a SHA-256 in base 32


def run_cache(arguments: argparse.Namespace) -> None:
    given = arguments.cache_dir or os.environ.get("BATON_CACHE_DIR")
    folder = EngineSettings(cache_dir=Path(given) if given else None).cache_folder
    try:
        print(_prune(folder) if arguments.action == "prune" else _describe(folder))
    except OSError as error:
        raise StartupError(f"{error.filename}: {error.strerror}.") from None


def _describe(folder: Path) -> str:
    weights, notes, mapped = _files(folder, "weights"), _files(folder, *_NOTE_FOLDERS), _mapped_weights()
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
    kernels, copies = sum(_kernel_sizes(folder).values()), _copies_size(folder)
    total = _megabytes(kernels + _size(weights | notes) + copies)
    summary = f"{folder} holds {total}. Files of packed weights: {len(rows)}. Notes: {len(notes)}."
    if kernels:
        summary += f" Compiled GPU kernels: {_megabytes(kernels)}."
    if copies:
        summary += f" Copies of adapters and updated weights: {_megabytes(copies)}."
    header = ["PACKED WEIGHTS", "SIZE", "LAST USED", "STATE"]
    return f"{table([header, *rows])}\n\n{summary}" if rows else summary


def _prune(folder: Path) -> str:
    """Remove what no visible worker uses. A worker in another container keeps its mapping until it exits."""
    removed, mapped = _files(folder, *_NOTE_FOLDERS), _mapped_weights()
    for path in removed:
        path.unlink(missing_ok=True)
    weights = _files(folder, "weights")
    for stem in {path.stem for path in weights} - mapped:
        lock = folder / "weights" / f"{stem}.lock"
        with lock.open("a") as file, contextlib.suppress(BlockingIOError):  # a worker is packing it
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            files = {path: status for path, status in weights.items() if path.stem == stem and path != lock}
            for path in (*files, lock):
                path.unlink(missing_ok=True)
            removed |= files
    copies = _copies_size(folder)
    Store(folder).sweep()
    freed = _size(removed) + _prune_kernels(folder) + copies - _copies_size(folder)
    kept = _copies_size(folder) + _size(_files(folder, "weights")) + sum(_kernel_sizes(folder).values())
    in_use = f" Running workers use {_megabytes(kept)}." if kept else ""
    return f"Freed {_megabytes(freed)} in {folder}.{in_use}"


def _copies_size(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(Store(folder).folder):
        with contextlib.suppress(FileNotFoundError):  # a service has just removed it
            size += sum(Path(parent, name).stat().st_size for name in names)
    return size


def _prune_kernels(folder: Path) -> int:
    """Remove the compiled kernels, unless a GPU worker is running. Return the bytes freed."""
    kernels, lock = _kernel_sizes(folder), folder / kernel_cache.FOLDER / kernel_cache.LOCK
    if kernels:
        with lock.open("a") as file, contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in kernels:
                shutil.rmtree(path)
            return sum(kernels.values())
    return 0


def _kernel_sizes(folder: Path) -> dict[Path, int]:
    found = {}
    for path in (folder / kernel_cache.FOLDER).glob("*/"):
        with contextlib.suppress(FileNotFoundError):  # Triton is writing it
            if _KERNEL_FOLDER.fullmatch(path.name):
                found[path] = sum(file.stat().st_size for file in path.iterdir())
    return found


def _files(folder: Path, *names: str) -> dict[Path, os.stat_result]:
    found = {}
    for path in (path for name in names for path in (folder / name).glob("*")):
        with contextlib.suppress(FileNotFoundError):
            if _OWN_FILE.fullmatch(path.name) and path.is_file():
                found[path] = path.stat()
    return found


def _mapped_weights() -> set[str]:
    """Name the files of packed weights that any visible process has mapped."""
    names = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            maps = (process / "maps").read_text(errors="replace")
            names.update(re.findall(r"/weights/([0-9a-f]+)$", maps, re.MULTILINE))
    return names


def _size(files: dict[Path, os.stat_result]) -> int:
    return sum(status.st_size for status in files.values())


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
