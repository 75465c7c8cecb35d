"""Downloads an embedder or a reranker, with the files that sentence-transformers keeps beside it."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from baton.download import models
from baton_config.settings import StartupError
from baton_engine.checkpoint import sentence_transformers, tensor_files
from baton_engine.pooling import task
from baton_engine.pooling.spec import EncoderSpec
from baton_engine.pooling.task import TaskOptions
from baton_engine.settings import EngineSettings

if TYPE_CHECKING:
    from baton.download.hub import Repository

log = logging.getLogger(__name__)


def fetch_config_if_pooling(model: str, settings: EngineSettings, options: TaskOptions) -> Path | None:
    """Fetch all of a model but its weights, unless it generates."""
    found = _resolve(model, settings, options)
    return found and found[0]


def fetch_if_pooling(model: str, settings: EngineSettings, options: TaskOptions) -> Path | None:
    """Fetch the whole model, unless it generates. One that cannot run is refused before its weights come."""
    if (found := _resolve(model, settings, options)) is None:
        return None
    folder, repository = found
    if repository:
        _fetch_weights(repository, folder, EncoderSpec.read(folder, settings, options))
    return folder


def _resolve(
    model: str, settings: EngineSettings, options: TaskOptions
) -> "tuple[Path, Repository | None] | None":
    if models.names_gguf(model):
        if options.asks_for_pooling:
            raise StartupError("Baton cannot embed or score with a GGUF file. Give the original model.")
        return None
    folder, repository = models.resolve(model, settings, lambda _: None)
    if not task.is_pooling_model(folder, settings, options):
        return None
    if repository:
        _fetch_module_configs(repository, folder)
    if not (folder / "tokenizer.json").is_file():
        raise StartupError(
            f"{model} has no tokenizer.json. Load it with sentence-transformers, and save it in a new folder."
        )
    return folder, repository


def _fetch_module_configs(repository: "Repository", folder: Path) -> None:
    # A cache that transformers filled has none of these files, and does not know whether they exist.
    models.text_files(repository, [sentence_transformers.MODULES], [sentence_transformers.MODULES])
    if modules := sentence_transformers.listed_modules(folder):
        usual, *older = sentence_transformers.TRANSFORMER_CONFIGS
        configs = [f"{module.path}/config.json" for module in modules if module.path]
        needed = [usual, sentence_transformers.MODEL_CONFIG, *configs[:1]]
        models.text_files(repository, [*needed, *older, *configs[1:]], needed)


def _fetch_weights(repository: "Repository", folder: Path, spec: EncoderSpec) -> None:
    of_modules = [f"{path}/{tensor_files.SINGLE}" for path in spec.pipeline.weight_folders]
    if all((folder / name).is_file() for name in (*tensor_files.names(folder), *of_modules)):
        return
    names = models.weight_files(repository, folder, of_modules)
    spec.with_checkpoint(
        repository.name,
        lambda path: models.outline(repository, [f"{path}/{tensor_files.SINGLE}"] if path else names),
    )
    log.info("Downloading the weights of %s", repository.name)
    repository.download([*names, *of_modules])
