"""Reads a vision tower's part of a model's folder: its config, its image processor's, and its tensors."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from baton_config.model_files import read_object
from baton_config.settings import StartupError
from baton_engine.checkpoint import auto_config, tensor_files, unapplied_files
from baton_engine.checkpoint.config import Config, apply_overrides
from baton_engine.checkpoint.gguf import mmproj_tensors
from baton_engine.checkpoint.gguf.tensors import LISTING
from baton_engine.checkpoint.weights import Checkpoint
from baton_engine.vision.registry import FAMILIES
from baton_kernels.weights import Stored, Weight

# Depending on the version of transformers that wrote it, a name may have either of the optional parts.
_TOWER_TENSOR = re.compile(
    r"(?:model\.)?(vision_model|vision_tower|visual|connector|multi_modal_projector|embed_vision)\."
    r"(?:vision_model\.)?(.+)"
)


def read_config(folder: Path, overrides: dict[str, Any], cache_folder: Path) -> Config:
    """Read a multimodal model's config, with transformers' defaults in its vision and text parts."""
    unapplied_files.refuse_redirections(folder)
    if not (path := folder / "config.json").is_file():
        raise StartupError(f"{folder} has no config.json.")
    raw = apply_overrides(read_object(path), overrides)
    if (model_type := raw.get("model_type")) not in tuple(FAMILIES):
        raise StartupError(
            f"Baton has no vision tower for models of type {model_type!r}, only for {', '.join(FAMILIES)}."
        )
    if not isinstance(vision := raw.get("vision_config"), dict):
        raise StartupError("The model's config has no vision_config, so it cannot see images.")
    vision_type = FAMILIES[model_type].vision_type
    Config(vision).choice("model_type", [vision_type, model_type])  # older files repeat the model's own
    text = auto_config.complete(raw, cache_folder)
    return Config(
        raw | {key: text[key] for key in ("vision_config", "image_token_id")} | {"text_config": text}
    )


def read_processor(folder: Path, config: Config) -> Config:
    """Read the image processor's config. Most of its keys are for whoever resizes images."""
    stored = read_object(folder / "processor_config.json").get("image_processor")
    stored = stored or read_object(folder / "preprocessor_config.json")
    if not (stored and isinstance(stored, dict)):
        raise StartupError(
            "The model has no preprocessor_config.json, and no image_processor in processor_config.json. "
            "Copy that file from the model that this one was made from."
        )
    defaults = {"do_rescale": True, "do_normalize": FAMILIES[config.get("model_type")].normalizes}
    return Config(defaults | stored)


def open_tensors(folder: Path, config: Config, cache_folder: Path, files: ExitStack) -> "TowerCheckpoint":
    if (folder / LISTING).exists():
        stored = mmproj_tensors.open_all(folder, config, cache_folder, files)
        if unknown := [name for name in stored if not _TOWER_TENSOR.fullmatch(name)]:
            raise StartupError(f"The mmproj file has {unknown[0]}, for which its vision tower has no place.")
    else:
        stored = dict(tensor_files.open_all(folder, cache_folder, files, _TOWER_TENSOR.fullmatch))
    return TowerCheckpoint("the model's folder", stored, config)


class TowerCheckpoint(Checkpoint):
    """The tensors of a tower and its projector, which a language model's `Checkpoint` ignores."""

    def __init__(self, folder: str, tensors: Mapping[str, Stored | Weight], config: Config) -> None:
        stored_names: dict[str, str] = {}
        for match in filter(None, map(_TOWER_TENSOR.fullmatch, tensors)):
            if (other := stored_names.setdefault(".".join(match.groups()), match.string)) != match.string:
                raise StartupError(
                    f"The weights in {folder} have both {other} and {match.string}. Remove one of the two."
                )
        super().__init__(folder, {name: tensors[stored] for name, stored in stored_names.items()}, config)
        self._stored_names, self._unread = stored_names, set(stored_names)
