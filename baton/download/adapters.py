"""Resolves a LoRA adapter's path or hub id to a local folder, and finds the model that it was trained on."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from baton.download import models
from baton_config.model_files import read_object
from baton_engine.adapters.adapter import AdapterError
from baton_engine.checkpoint.unapplied_files import ADAPTER_CONFIG

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class FineTune(NamedTuple):
    """An adapter that was given as MODEL."""

    folder: Path
    base: str | None  # None if the base model lies beside the adapter
    base_revision: str | None
    rank: int  # the highest that its config gives any module


def fetch_adapter(name: str, revision: str | None = None) -> Path:
    """Return an adapter's folder. As for a model, a copy in the hub's cache wins over a download."""
    from baton_engine.adapters import peft_files

    if name and (path := Path(name).expanduser()).is_dir():
        return path.absolute()
    if Path(name).is_file():
        raise AdapterError(f"{name} is a file. Give the folder that holds {peft_files.WEIGHTS}.")
    if not _HUB_ID.fullmatch(name):
        raise AdapterError(f"There is no folder {name!r}, and that is not a hub id such as owner/name.")

    from baton.download.hub import Repository  # the hub's client is slow to import

    repository = Repository(name, revision)
    cached = repository.cached(peft_files.FILES)
    is_whole = cached and all((cached / file).is_file() for file in peft_files.FILES)
    return cached if cached and is_whole else repository.download(peft_files.FILES)


def find_fine_tune(model: str, revision: str | None) -> FineTune | None:
    """Say which base MODEL needs, if it is an adapter. As in transformers, one in the same folder wins."""
    folder = models.peek(model, revision)
    if folder is None or not (folder / ADAPTER_CONFIG).is_file():
        return None
    config = read_object(folder / ADAPTER_CONFIG)
    base = None if (folder / "config.json").exists() else _named_base(model, config)
    by_pattern = config.get("rank_pattern")
    ranks = [config.get("r"), *(by_pattern.values() if isinstance(by_pattern, dict) else ())]
    rank = max((each for each in ranks if isinstance(each, int)), default=1)
    return FineTune(fetch_adapter(model, revision), base, config.get("revision") or None, rank)


def _named_base(model: str, config: dict[str, Any]) -> str:
    if not (base := config.get("base_model_name_or_path")) or not isinstance(base, str):
        raise AdapterError(
            f"{model} is an adapter whose {ADAPTER_CONFIG} names no base model. "
            f"Give the base as MODEL, with --lora-modules NAME={model}."
        )
    if not (Path(base).expanduser().exists() or _HUB_ID.fullmatch(base)):
        raise AdapterError(
            f"{model} is an adapter for {base}, which is not on this machine. "
            f"Give that model as MODEL, with --lora-modules NAME={model}."
        )
    return base
