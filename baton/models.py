"""Turn MODEL, a hub id or a folder, into a folder that holds the files a process needs."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from baton_engine.settings import EngineSettings
from baton_wire.settings import StartupError

log = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
_TEXT_FILES = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model",
    "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja",
    "chat_template.json", _INDEX,
)  # fmt: skip


def without_weights(model: str) -> Path:
    """The configuration, tokenizer and chat template."""
    if (folder := _local(model)) is not None:
        return folder
    folder = _cached(model)
    if folder is None:
        log.info("Downloading the configuration and tokenizer of %s", model)
        folder = _download(model, _TEXT_FILES)
    if not (folder / "config.json").is_file():
        raise StartupError(f"{model} has no config.json. Baton reads models in the transformers layout.")
    return folder


def with_weights(model: str, settings: EngineSettings) -> Path:
    """The whole model. One that cannot run with these settings is refused before its weights are fetched."""
    folder = without_weights(model)
    if Path(model).expanduser().is_dir() or all((folder / name).is_file() for name in _shards(folder)):
        return folder

    from baton_engine.preflight import check

    check(folder, settings)
    log.info("Downloading the weights of %s", model)
    # The snapshot's own revision, or an upload in between would pair new weights with an old configuration.
    _download(model, _shards(folder), revision=folder.name)
    if missing := [name for name in _shards(folder) if not (folder / name).is_file()]:
        raise StartupError(f"{model} has no {missing[0]}. Baton reads weights only as safetensors.")
    return folder


def _local(model: str) -> Path | None:
    path = Path(model).expanduser()
    if model and path.is_dir():
        if not (path / "config.json").is_file():
            raise StartupError(
                f"The folder {model} has no config.json. Give the folder that holds the model."
            )
        return path.resolve()
    if path.is_file():
        raise StartupError(f"{model} is a file. Give a folder with config.json and safetensors weights.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise StartupError(f"There is no folder {model!r}, and that is not a hub id such as owner/name.")
    return None


def _shards(folder: Path) -> list[str]:
    if not (folder / _INDEX).is_file():
        return ["model.safetensors"]
    try:
        return sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"{folder / _INDEX} is damaged ({error!r}). Delete it and start again.") from None


def _cached(model: str) -> Path | None:
    """The snapshot on disk if it is whole. The network is not asked, so a restart never changes the model."""
    from huggingface_hub import constants, snapshot_download, try_to_load_from_cache

    try:
        folder = Path(snapshot_download(model, allow_patterns=list(_TEXT_FILES), local_files_only=True))
    except (OSError, ValueError):
        return None
    # transformers caches only what its caller used, such as a tokenizer alone or a model without one.
    listed = (folder.parents[1] / "trees" / f"{folder.name}.json").is_file()
    needed = ("config.json", "generation_config.json", "tokenizer_config.json")
    known = all(try_to_load_from_cache(model, name) is not None for name in needed)
    return folder if listed or known or constants.HF_HUB_OFFLINE else None


def _download(model: str, names: Sequence[str], revision: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=list(names)))
    except errors.GatedRepoError:
        raise StartupError(
            f"{model} is gated. Accept its terms at https://huggingface.co/{model}, "
            "then set HF_TOKEN to a token of that account."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartupError(
            f"{model} is neither a folder nor a model on the hub. Check the spelling, "
            "or set HF_TOKEN if the model is private."
        ) from None
    except Exception as error:  # the network, the disk and the hub's transfer library share no base class
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise StartupError(
            f"Cannot download {model}: {cause}\nCheck the name, the network and the free disk space, "
            "or give a folder that holds the model."
        ) from None
