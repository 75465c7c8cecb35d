"""Finds the adapter that a `LoRARequest` names, and keeps the latest ones in memory between calls."""

import os
import threading
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from baton.download.adapters import fetch_adapter
from baton.lora.request import LoRARequest
from baton_engine.adapters import peft_files
from baton_engine.adapters.adapter import Adapter
from baton_engine.adapters.layout import AdapterLayout
from baton_engine.checkpoint.open_file import identity
from baton_engine.settings import EngineSettings


class AdapterCache:
    """It reads on its callers' threads, so the engine's steps go on meanwhile."""

    def __init__(self, layout: AdapterLayout | None, settings: EngineSettings) -> None:
        self._layout = layout
        self._cache_folder = settings.cache_folder
        self._capacity = max(settings.lora.max_cpu_loras, settings.lora.max_loras)
        # By folder, least recently used first: the stamp of its files, and what they held.
        self._entries: OrderedDict[Path, tuple[object, Adapter]] = OrderedDict()
        self._lock = threading.Lock()

    def for_prompts(self, given: object, num_prompts: int) -> list[Adapter | None]:
        """Return each prompt's adapter. A path is read once, so that all its prompts get one version."""
        requests = given if isinstance(given, list | tuple) else [given] * num_prompts
        if len(requests) != num_prompts:
            raise ValueError(f"It has {len(requests):,} entries for {num_prompts:,} prompts.")
        paths = list(map(_path_of, requests))
        adapters = {path: self._get(path) for path in dict.fromkeys(paths) if path}
        return [adapters[path] if path else None for path in paths]

    def _get(self, path: str) -> Adapter:
        if self._layout is None:
            raise ValueError("This LLM has no room for adapters. Create it with enable_lora=True.")
        folder = Path(path).expanduser().absolute()
        with self._lock:
            if not (folder.is_dir() or folder in self._entries):
                folder = fetch_adapter(path)
            stamp, entry = _stamp(folder), self._entries.get(folder)
            # Trainers delete their old checkpoints, which is no reason to fail.
            if entry is None or (stamp != entry[0] and folder.exists()):
                entry = stamp, peft_files.read_adapter(folder, self._layout, self._cache_folder)
            self._entries[folder] = entry
            self._entries.move_to_end(folder)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
            return entry[1]


def _path_of(request: object) -> str | None:
    if request is None:
        return None
    if not isinstance(request, LoRARequest):
        raise ValueError(f"Expected a LoRARequest or None, but got {type(request).__name__}.")
    if not (request.lora_path and isinstance(request.lora_path, str | os.PathLike)):
        raise ValueError(f"lora_path must be a folder or a hub id, but it is {request.lora_path!r}.")
    return os.fspath(request.lora_path)


def _stamp(folder: Path) -> object:
    """Return a value that changes whenever one of the adapter's files does."""
    with suppress(OSError):
        return [identity(folder / name, (folder / name).stat()) for name in peft_files.FILES]
    return None
