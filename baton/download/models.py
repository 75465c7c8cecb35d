"""Resolves MODEL to a local folder, and downloads the files that a process needs.

MODEL is a folder, a GGUF file, a hub id, or a hub id with the kind of GGUF file to take: `owner/name:Q4_K_M`.
"""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from baton.download import gguf_tags
from baton_config.settings import StartupError
from baton_engine.checkpoint import sentence_transformers, tekken, tensor_files, unapplied_files
from baton_engine.checkpoint.gguf import folder as gguf_folder
from baton_engine.loading import devices
from baton_engine.settings import EngineSettings, SourceSettings
from baton_kernels.weights import Stored

if TYPE_CHECKING:
    from baton.download.hub import Repository

log = logging.getLogger(__name__)

_DEFAULT_SOURCE = SourceSettings()
_PARALLEL_READS = 8
_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(:(?P<tag>\w[\w.+/-]*))?")
_TEXT_FILES = (
    "config.json", "generation_config.json", "hf_quant_config.json", "tokenizer.json", "tokenizer.model",
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja", tensor_files.INDEX,
    unapplied_files.ADAPTER_CONFIG, sentence_transformers.MODULES, "preprocessor_config.json",
    "processor_config.json",
)  # fmt: skip


def fetch_config(model: str, source: SourceSettings = _DEFAULT_SOURCE) -> Path:
    """Fetch the config, tokenizer and chat template. A GGUF file is fetched whole, since it holds them."""
    folder, _ = resolve(model, source, lambda _: None)
    return tekken.with_tokenizer(folder, source.cache_folder)


def fetch_weights(
    model: str, settings: EngineSettings, check: Callable[[Path], object] | None = None
) -> Path:
    """Fetch the whole model. Before weights are downloaded, `check` gets the folder, and may refuse it.

    The default check is that one worker with these settings could run the model.
    """
    check = check or partial(_check_one_worker, settings=settings)
    folder, repository = resolve(model, settings, check)
    if repository and _missing_weights(folder):
        from baton_engine.loading import model_spec

        check(tekken.with_tokenizer(folder, settings.cache_folder))
        names = weight_files(repository, folder)
        model_spec.check_tensors(folder, settings, outline(repository, names), repository.name)
        log.info("Downloading the weights of %s", model)
        repository.download(names)
    return tekken.with_tokenizer(folder, settings.cache_folder)


def _check_one_worker(folder: Path, settings: EngineSettings) -> None:
    from baton_engine.loading import preflight

    preflight.check(folder, settings, devices.worker_cards(settings))


def _missing_weights(folder: Path) -> list[str]:
    return [name for name in tensor_files.names(folder) if not (folder / name).is_file()]


def weight_files(repository: "Repository", folder: Path, others: Iterable[str] = ()) -> list[str]:
    """Return the names of a model's safetensors files. Refuse a repository that lacks one, or of `others`."""
    listed = repository.files()
    # An index beside a single file is stale.
    names = [tensor_files.SINGLE] if tensor_files.SINGLE in listed else tensor_files.names(folder)
    if missing := [name for name in (*names, *others) if name not in listed]:
        raise StartupError(
            f"{repository.name} has no {missing[0]}. Baton reads weights as safetensors or GGUF."
            + _gguf_advice(repository.name, listed)
        )
    return names


def outline(repository: "Repository", names: Sequence[str]) -> dict[str, Stored]:
    """List the tensors of safetensors files, whose headers are read by range."""
    with ThreadPoolExecutor(_PARALLEL_READS) as threads:
        outlines = threads.map(lambda name: tensor_files.outline(name, partial(repository.read, name)), names)
        return {name: tensor for of_file in outlines for name, tensor in of_file.items()}


def _gguf_advice(name: str, files: Iterable[str]) -> str:
    choices = gguf_tags.choices(files)
    return f" To serve one of its GGUF files, give {name}:TAG, with one of: {choices}." if choices else ""


def names_gguf(model: str) -> bool:
    """Whether MODEL is a file or a hub id with a tag, and not a folder of either kind."""
    path = Path(model).expanduser()
    return path.is_file() or (":" in model and not path.is_dir())


def resolve(
    model: str, source: SourceSettings, check_gguf: Callable[[Path], object]
) -> tuple[Path, "Repository | None"]:
    """Return the model's folder, and the hub repository if its weights may still have to be downloaded."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return _checked_folder(path, source).resolve(), None
    if path.is_file():
        if not gguf_folder.is_gguf(path):
            raise StartupError(f"{model} is a file. Give a GGUF file, or the folder that holds the model.")
        return gguf_folder.of(path, source.cache_folder), None
    if path.suffix.lower() == ".gguf" and ":" not in model:
        raise StartupError(f"There is no file {model!r}. One on the hub is given as owner/name:Q4_K_M.")
    if (parts := _HUB_ID.fullmatch(model)) is None:
        raise StartupError(f"There is no folder {model!r}, and that is not a hub id such as owner/name.")

    from baton.download import gguf_files  # the hub's client is slow to import
    from baton.download.hub import Repository

    repository = Repository(parts["name"], source.revision)
    if parts["tag"]:
        file = gguf_files.fetch(repository, parts["tag"], check_gguf)
        return gguf_folder.of(file, source.cache_folder), None
    folder = _model_text_files(repository)
    _refuse_unapplied_files(folder, source)
    if not (folder / "config.json").is_file():
        raise StartupError(f"{model} has no config.json.{_gguf_advice(model, repository.files())}")
    # Pin the snapshot's commit, or an upload in between would pair new weights with an old config.
    pinned = Repository(repository.name, folder.name)
    if not (folder / "tokenizer.json").exists():
        text_files(pinned, [tekken.FILE], [tekken.FILE])
    return folder, pinned


def peek(model: str, revision: str | None) -> Path | None:
    """Return the folder with MODEL's small files, unchecked, or None if MODEL names no folder of any kind."""
    if (path := Path(model).expanduser()).is_dir():
        return path
    if names_gguf(model) or path.suffix.lower() == ".gguf" or not _HUB_ID.fullmatch(model):
        return None

    from baton.download.hub import Repository

    return _model_text_files(Repository(model, revision))


def _model_text_files(repository: "Repository") -> Path:
    # transformers caches only what its caller used, such as a tokenizer alone or a model without one.
    needed = ("config.json", "generation_config.json", "tokenizer_config.json")
    return text_files(repository, _TEXT_FILES, needed)


def text_files(repository: "Repository", patterns: Sequence[str], needed: Sequence[str]) -> Path:
    """Return the snapshot with these files. The cache wins, so that a restart never changes the model."""
    folder = repository.cached(patterns)
    if folder is None or not repository.has_looked_up(folder, needed):
        log.info("Downloading the configuration and tokenizer of %s", repository.name)
        return repository.download(patterns)
    return folder


def _refuse_unapplied_files(folder: Path, source: SourceSettings) -> None:
    if not source.applies_adapter:
        unapplied_files.refuse_adapter(folder)
    unapplied_files.refuse_redirections(folder)


def _checked_folder(folder: Path, source: SourceSettings) -> Path:
    _refuse_unapplied_files(folder, source)
    if not (folder / "config.json").is_file():
        file = min(folder.glob("*.gguf"), default=None)
        advice = f"a GGUF file, such as {file}" if file else "the folder that holds the model"
        raise StartupError(f"The folder {folder} has no config.json. Give {advice}.")
    return folder
