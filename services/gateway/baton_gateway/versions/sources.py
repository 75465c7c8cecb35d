"""Copies an adapter or a checkpoint from where the operator has put it. Every method blocks on the disk."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from baton_config.settings import StartupError
from baton_engine.adapters import peft_files
from baton_engine.checkpoint import tensor_files, unapplied_files
from baton_engine.checkpoint.open_file import identity
from baton_gateway.generation_config import read_generation_config
from baton_gateway.model import ServedModel
from baton_gateway.text.template import find_sources
from baton_wire.identity import Identity
from baton_wire.versions.store import Copy, Store, read_pieces

_CONFIG_FILES = ("config.json", "hf_quant_config.json", tensor_files.INDEX)
# An update changes only the weights, so these come from MODEL. A worker that restarts on the copy reads them.
_KEPT_FILES = (
    "added_tokens.json", "preprocessor_config.json", "processor_config.json", "special_tokens_map.json",
    "tokenizer.json", "tokenizer_config.json",
)  # fmt: skip


@dataclass(frozen=True)
class VersionSetup:
    """What a gateway needs to know, beyond its settings, to serve a model's adapters and updates."""

    cache_folder: Path
    model_folder: Path
    allows_updates: bool = False
    fetch_adapter: Callable[[str], Path] = Path  # from a path or a hub id to a folder
    adapters: Mapping[str, str] = field(default_factory=dict)  # to start with: paths by name
    default_adapter: str | None = None  # the name that a request without `model` gets


class Copied(NamedTuple):
    copy: Copy
    notices: list[str]  # about the files beside it that are not applied


class Sources:
    def __init__(self, model: ServedModel, setup: VersionSetup) -> None:
        self.store = Store(setup.cache_folder)
        self._model = model
        self._setup = setup
        # Read now, because a trainer may overwrite or delete MODEL's folder.
        kept = [setup.model_folder / name for name in _KEPT_FILES if setup.allows_updates]
        self._kept_files = {path.name: path.read_bytes() for path in kept if path.is_file()}

    def copy_adapter(self, path: str) -> Copied:
        folder = self._setup.fetch_adapter(path)
        try:
            peft_files.check_files(folder)
        except StartupError as error:
            raise StartupError(f"The adapter in {path} cannot be used. {error}") from None
        notices = self._template_notices(folder)
        return Copied(self._copy(folder, peft_files.FILES, {}), notices)

    def copy_checkpoint(self, path: str) -> Copied:
        if not (path and (folder := Path(path).expanduser()).is_dir()):
            raise StartupError(
                f"There is no folder {path!r} on the gateway's machine. Give one with config.json and "
                "safetensors files: an update takes no hub id or GGUF file."
            )
        unapplied_files.refuse_adapter(folder)
        unapplied_files.refuse_redirections(folder)
        weights = tensor_files.names(folder)
        if missing := [name for name in ("config.json", *weights) if not (folder / name).is_file()]:
            raise StartupError(
                f"The checkpoint in {path} has no {missing[0]}. Wait until it is written whole, "
                "or save it with save_pretrained()."
            )
        own, served = Identity.read(folder), self._model.identity
        if difference := own.shape_difference(served) or own.tokenizer_difference(served):
            raise StartupError(
                f"A worker on the checkpoint in {path} {difference}. An update changes only the weights, so "
                "start a new server for it."
            )
        notices = self._template_notices(folder)
        if (folder / "generation_config.json").is_file() and read_generation_config(
            folder
        ) != self._model.defaults:
            notices.append("Its generation_config.json differs from the served one, and is not applied.")
        names = [*weights, *(name for name in _CONFIG_FILES if (folder / name).is_file())]
        return Copied(self._copy(folder, names, self._kept_files), notices)

    def _template_notices(self, folder: Path) -> list[str]:
        own = find_sources(folder, None).get("default")
        if own is None or own in self._model.template.source:
            return []
        return ["Its chat template differs from the served one, and is not applied. See --chat-template."]

    def _copy(self, folder: Path, names: Sequence[str], others: Mapping[str, bytes]) -> Copy:
        def stamps() -> object:
            return [identity(folder / name, (folder / name).stat()) for name in names]

        def files() -> Iterable[tuple[str, Iterable[bytes]]]:
            before = stamps()
            for name in sorted({*names, *others}):
                yield name, [others[name]] if name in others else read_pieces(folder / name)
            if stamps() != before:
                raise StartupError(
                    f"{folder} was changed while it was being read. Try again once it is whole."
                )

        try:
            return self.store.add(files())
        except OSError as error:
            raise StartupError(
                f"Cannot copy {folder} into {self.store.folder}: {error}. Check the folder, and the room "
                "in --cache-dir."
            ) from None
