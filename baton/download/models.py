"""Turn MODEL into a folder that holds the files a process needs.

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

_USUAL = SourceSettings()
_ON_THE_HUB = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(:(?P<tag>\w[\w.-]*))?")
_TEXT_FILES = (
    "config.json", "generation_config.json", "hf_quant_config.json", "tokenizer.json", "tokenizer.model",
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja", tensor_files.INDEX,
    unapplied_files.ADAPTER_CONFIG,
)  # fmt: skip


def without_weights(model: str, source: SourceSettings = _USUAL) -> Path:
    """The configuration, tokenizer and chat template. A GGUF file has them beside its weights."""
    return _find(model, source)[0]


def with_weights(model: str, settings: EngineSettings, check: Callable[[Path], object] | None = None) -> Path:
    """The whole model. One that cannot run is refused before its weights are fetched.

    `check` does the refusing, given the folder. By default it judges one worker with these settings.
    """
    folder, repository = _find(model, settings)
    if repository is None or not _missing(folder):
        return folder
    if check:
        check(folder)
    else:
        from baton_engine.loading import preflight

        preflight.check(folder, settings, devices.worker_cards(settings))
    log.info("Downloading the weights of %s", model)
    repository.download([tensor_files.SINGLE])  # if it is there, an index beside it is stale
    if missing := _missing(folder):
        repository.download(missing)
    if missing := _missing(folder):
        raise StartupError(f"{model} has no {missing[0]}. Baton reads weights as safetensors or GGUF.")
    return folder


def _missing(folder: Path) -> list[str]:
    return [name for name in tensor_files.names(folder) if not (folder / name).is_file()]


def _find(model: str, source: SourceSettings) -> tuple[Path, "Repository | None"]:
    """The folder, and where its weights may have yet to come from. What is on disk wins, so that a restart
    never changes the model."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return _checked(path).resolve(), None
    if path.is_file():
        if path.suffix.lower() != ".gguf":
            raise StartupError(f"{model} is a file. Give a .gguf file, or the folder that holds the model.")
        return gguf_folder.of(path, source.cache_folder), None
    if path.suffix.lower() == ".gguf" and ":" not in model:
        raise StartupError(f"There is no file {model!r}. One on the hub is given as owner/name:Q4_K_M.")
    if (parts := _ON_THE_HUB.fullmatch(model)) is None:
        raise StartupError(f"There is no folder {model!r}, and that is not a hub id such as owner/name.")

    from baton.download.hub import Repository  # its client is slow to import

    repository = Repository(parts["name"], source.revision)
    if parts["tag"]:
        return gguf_folder.of(_gguf_file(repository, parts["tag"]), source.cache_folder), None
    folder = repository.cached(_TEXT_FILES)
    # transformers caches only what its caller used, such as a tokenizer alone or a model without one.
    needed = ("config.json", "generation_config.json", "tokenizer_config.json")
    if folder is None or not repository.has_asked_for(folder, needed):
        log.info("Downloading the configuration and tokenizer of %s", model)
        folder = repository.download(_TEXT_FILES)
    unapplied_files.check(folder)
    if not (folder / "config.json").is_file():
        raise StartupError(f"{model} has no config.json. If it has GGUF files, name one: {model}:Q4_K_M.")
    # The snapshot's own revision, or an upload in between would pair new weights with an old configuration.
    return folder, Repository(repository.name, folder.name)


def _checked(folder: Path) -> Path:
    unapplied_files.check(folder)
    if not (folder / "config.json").is_file():
        file = min(folder.glob("*.gguf"), default=None)
        advice = f"a GGUF file, such as {file}" if file else "the folder that holds the model"
        raise StartupError(f"The folder {folder} has no config.json. Give {advice}.")
    return folder


def _gguf_file(repository: "Repository", tag: str) -> Path:
    if (snapshot := repository.cached([])) is not None:
        on_disk = _tagged((str(path.relative_to(snapshot)) for path in snapshot.rglob("*")), tag)
        if len(on_disk) == 1 and all((snapshot / part).is_file() for part in gguf_folder.parts(on_disk[0])):
            return snapshot / on_disk[0]
    listed = repository.files()
    if len(found := _tagged(listed, tag)) != 1:
        choices = ", ".join(found or _tagged(listed, "")) or "none"
        raise StartupError(
            f"{repository.name} has {len(found) or 'no'} GGUF files that end in {tag}. "
            f"After the colon, give the end of one name. It has: {choices}."
        )
    log.info("Downloading %s from %s", found[0], repository.name)
    return repository.download([glob.escape(part) for part in gguf_folder.parts(found[0])]) / found[0]


def _tagged(names: Iterable[str], tag: str) -> list[str]:
    """A file or a first part for each model whose name ends in the tag. `mmproj` files are vision towers."""
    ending = re.compile(
        rf"(^|[-./]){re.escape(tag.lower().removesuffix('.gguf'))}\.gguf$" if tag else r"\.gguf$"
    )
    by_model = {gguf_folder.PART.sub("", name): gguf_folder.parts(name)[0] for name in sorted(names)}
    return [first for name, first in by_model.items() if ending.search(name.lower()) and "mmproj" not in name]
