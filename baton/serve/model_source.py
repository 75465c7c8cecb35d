"""Loads a worker's model: its first weights, and later the adapters and weights that gateways bring."""

import argparse
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from baton.download import models
from baton.flags import forward_flags, read
from baton.logs import LogSettings
from baton.serve import ranks
from baton_config.settings import StartupError, TransportSettings, UpdateSettings
from baton_engine.adapters import peft_files
from baton_engine.adapters.adapter import Adapter
from baton_engine.engine import Engine
from baton_engine.loading import loader, restart, updates
from baton_engine.loading.model_spec import Draft
from baton_engine.settings import EngineSettings, LoraSettings
from baton_kernels.cpu import cores
from baton_wire.metadata import Fingerprint
from baton_wire.versions.messages import Room
from baton_wire.versions.store import Copy, Store


class WorkerModel:
    def __init__(
        self,
        arguments: argparse.Namespace,
        settings: EngineSettings,
        first: Copy | Path,
        draft: Draft | None,
    ) -> None:
        """`first` is MODEL's folder, or the copy that a worker restarts on."""
        self.store = Store(settings.cache_folder)
        self.room = Room(read(UpdateSettings, arguments).allow_runtime_updates)
        self._arguments = arguments
        self._settings = settings
        self._first = first
        self._draft = draft
        self._cores = cores.allowed_cores()  # before this process is confined to one rank's share

    def load_first(self, cleanup: ExitStack) -> tuple[Copy | None, Engine]:
        copy = self._first if isinstance(self._first, Copy) else None
        engine, lora = self.load(copy, cleanup), self._settings.lora
        os.environ.pop(restart.FINGERPRINT, None)
        self._fingerprint = engine.fingerprint
        self.room = replace(self.room, max_loras=lora.num_slots, max_lora_rank=lora.max_lora_rank)
        if self.room.takes_updates:
            self._architecture = updates.Architecture.read(self._folder(copy), self._settings)
            self.room = replace(self.room, max_loaded=updates.max_loaded(engine.spec, self._settings))
        return copy, engine

    def load(self, copy: Copy | None, cleanup: ExitStack) -> Engine:
        folder, draft, cache = self._folder(copy), self._draft, self._cache(copy)
        if draft and not draft.speculation.model:  # an MTP head is a part of the checkpoint
            draft = draft._replace(folder=folder)
        command: Sequence[str] = ()
        if copy:
            flags, _ = forward_flags(
                self._arguments, EngineSettings, LoraSettings, TransportSettings, LogSettings
            )
            own_flags = [flag for flag in flags if not flag.startswith("--cache-dir=")]
            command = [self._arguments.command, str(folder), *own_flags, f"--cache-dir={cache}"]
        if self._settings.tensor_parallel_size > 1 and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, self._cores)
        engine = loader.load(folder, *ranks.join(self._settings, command, cleanup), draft, own_cache=cache)
        self._layout = engine.adapter_layout
        return engine

    def read_adapter(self, copy: Copy) -> Adapter:
        if self._layout is None:
            raise StartupError("The worker has no room for adapters. Start it with --enable-lora.")
        return peft_files.read_adapter(copy.folder, self._layout, self._settings.cache_folder)

    def check_weights(self, copy: Copy | None) -> Fingerprint:
        if self._settings.nnodes > 1:
            raise StartupError(
                "Baton cannot update the weights of a worker whose ranks are on several machines (--nnodes). "
                "Start new workers on the checkpoint instead."
            )
        folder, settings = self._folder(copy), replace(self._settings, cache_dir=self._cache(copy))
        self._architecture.check_successor(folder, settings)
        return updates.fingerprint_of(folder, settings, self._fingerprint)

    def _folder(self, copy: Copy | None) -> Path:
        if copy:
            return copy.folder
        if isinstance(self._first, Path):
            return self._first
        return models.fetch_config(self._arguments.model, self._settings)

    def _cache(self, copy: Copy | None) -> Path:
        return updates.cache_within(copy.folder, self._settings) if copy else self._settings.cache_folder
