"""Keeps the kernels that Triton compiles in the cache folder, where they outlive a container."""

import fcntl
import logging
import os
from pathlib import Path

logger = logging.getLogger(__name__)

FOLDER = "triton"
LOCK = "workers.lock"  # in FOLDER. `baton cache prune` keeps the kernels while a worker holds it


def use(cache_folder: Path) -> None:
    """Point Triton at the cache folder for the life of this process, unless TRITON_CACHE_DIR is set."""
    if os.environ.get("TRITON_CACHE_DIR"):
        return
    folder = cache_folder.absolute() / FOLDER
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fcntl.flock(os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666), fcntl.LOCK_SH)
    except OSError as error:
        logger.warning(
            "Cannot keep compiled kernels in %s (%s), so they go to Triton's own cache. Change --cache-dir.",
            folder,
            error.strerror,
        )
    else:
        os.environ["TRITON_CACHE_DIR"] = str(folder)
        os.environ.setdefault(
            "TRITON_CACHE_MANAGER", "baton_engine.loading.checked_kernels:CheckedKernelCache"
        )
