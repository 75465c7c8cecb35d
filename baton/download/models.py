"""Resolves MODEL to a local folder, and downloads the files that a process needs.

MODEL is a folder, a GGUF file, a hub id, or a hub id with the kind of GGUF file to take: `owner/name:Q4_K_M`.
"""

import glob
import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from baton_config.settings import StartupError
from baton_engine.checkpoint import tensor_files, unapplied_files
from baton_engine.checkpoint.gguf import folder as gguf_folder
from baton_engine.loading import devices
from baton_engine.settings import EngineSettings, SourceSettings

if TYPE_CHECKING:
    from baton.download.hub import Repository

log = logging.getLogger(__name__)

_DEFAULT_SOURCE = SourceSettings()
_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(:(?P<tag>\w[\w.-]*))?")
_TEXT_FILES = (
    "config.json", "generation_config.json", "hf_quant_config.json", "tokenizer.json", "tokenizer.model",
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja", tensor_files.INDEX,
    unapplied_files.ADAPTER_CONFIG,
)  # fmt: skip


def fetch_config(model: str, source: SourceSettings = _DEFAULT_SOURCE) -> Path:
    """Fetch the config, tokenizer and chat template. A GGUF file is fetched whole, since it holds them."""
    return _resolve(model, source)[0]


def fetch_weights(
    model: str, settings: EngineSettings, check: Callable[[Path], object] | None = None
) -> Path:
    """Fetch the whole model. Before weights are downloaded, `check` gets the folder, and may refuse it.

    The default check is that one worker with these settings could run the model.
    """
    folder, repository = _resolve(model, settings)
    if repository is None or not _missing_weights(folder):
        return folder
    if check:
        check(folder)
    else:
        from baton_engine.loading import preflight

        preflight.check(folder, settings, devices.worker_cards(settings))
    log.info("Downloading the weights of %s", model)
    repository.download([tensor_files.SINGLE])  # first, since an index beside such a file is stale
    if missing := _missing_weights(folder):
        repository.download(missing)
    if missing := _missing_weights(folder):
        raise StartupError(f"{model} has no {missing[0]}. Baton reads weights as safetensors or GGUF.")
    return folder


def _missing_weights(folder: Path) -> list[str]:
    return [name for name in tensor_files.names(folder) if not (folder / name).is_file()]


def _resolve(model: str, source: SourceSettings) -> tuple[Path, "Repository | None"]:
    """Return the model's folder, and the hub repository if its weights may still have to be downloaded."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return _checked_folder(path).resolve(), None
    if path.is_file():
        if path.suffix.lower() != ".gguf":
            raise StartupError(f"{model} is a file. Give a .gguf file, or the folder that holds the model.")
        return gguf_folder.of(path, source.cache_folder), None
    if path.suffix.lower() == ".gguf" and ":" not in model:
        raise StartupError(f"There is no file {model!r}. One on the hub is given as owner/name:Q4_K_M.")
    if (parts := _HUB_ID.fullmatch(model)) is None:
        raise StartupError(f"There is no folder {model!r}, and that is not a hub id such as owner/name.")

    from baton.download.hub import Repository  # its client is slow to import

    repository = Repository(parts["name"], source.revision)
    if parts["tag"]:
        return gguf_folder.of(_gguf_file(repository, parts["tag"]), source.cache_folder), None
    folder = repository.cached(_TEXT_FILES)  # the cache wins, so that a restart never changes the model
    # transformers caches only what its caller used, such as a tokenizer alone or a model without one.
    needed = ("config.json", "generation_config.json", "tokenizer_config.json")
    if folder is None or not repository.has_looked_up(folder, needed):
        log.info("Downloading the configuration and tokenizer of %s", model)
        folder = repository.download(_TEXT_FILES)
    unapplied_files.check(folder)
    if not (folder / "config.json").is_file():
        raise StartupError(f"{model} has no config.json. If it has GGUF files, name one: {model}:Q4_K_M.")
    # Pin the snapshot's commit, or an upload in between would pair new weights with an old config.
    return folder, Repository(repository.name, folder.name)


def _checked_folder(folder: Path) -> Path:
    unapplied_files.check(folder)
    if not (folder / "config.json").is_file():
        file = min(folder.glob("*.gguf"), default=None)
        advice = f"a GGUF file, such as {file}" if file else "the folder that holds the model"
        raise StartupError(f"The folder {folder} has no config.json. Give {advice}.")
    return folder


def _gguf_file(repository: "Repository", tag: str) -> Path:
    if (snapshot := repository.cached([])) is not None:
        on_disk = _ending_in((str(path.relative_to(snapshot)) for path in snapshot.rglob("*")), tag)
        if len(on_disk) == 1 and all((snapshot / part).is_file() for part in gguf_folder.parts(on_disk[0])):
            return snapshot / on_disk[0]
    listed = repository.files()
    if len(found := _ending_in(listed, tag)) != 1:
        choices = ", ".join(found or _ending_in(listed, "")) or "none"
        raise StartupError(
            f"{repository.name} has {len(found) or 'no'} GGUF files that end in {tag}. "
            f"After the colon, give the end of one name. It has: {choices}."
        )
    log.info("Downloading %s from %s", found[0], repository.name)
    return repository.download([glob.escape(part) for part in gguf_folder.parts(found[0])]) / found[0]


def _ending_in(names: Iterable[str], tag: str) -> list[str]:
    """List the GGUF models whose names end in `tag`, by first part, without vision towers (`mmproj`)."""
    stem = re.escape(tag.lower().removesuffix(".gguf"))
    ending = re.compile(rf"(^|[-./]){stem}\.gguf$" if tag else r"\.gguf$")
    by_model = {gguf_folder.PART.sub("", name): gguf_folder.parts(name)[0] for name in sorted(names)}
    return [first for name, first in by_model.items() if ending.search(name.lower()) and "mmproj" not in name]
