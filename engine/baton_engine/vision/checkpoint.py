"""Reads a vision tower's part of a model's folder: its config, its image processor's, and its tensors."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from baton_config.model_files import read_object
from baton_config.settings import StartupError
from baton_engine.checkpoint import auto_config, unapplied_files
from baton_engine.checkpoint.config import Config, apply_overrides
from baton_engine.checkpoint.weights import Checkpoint
from baton_engine.vision.patches import PixelScale
from baton_engine.vision.registry import FAMILIES
from baton_kernels.weights import Stored, Weight

# Depending on the version of transformers that wrote it, a name may have either of the optional parts.
_TOWER_TENSOR = re.compile(
    r"(?:model\.)?(vision_model|vision_tower|visual|connector|multi_modal_projector|embed_vision)\."
    r"(?:vision_model\.)?(.+)"
)


def read_config(folder: Path, overrides: dict[str, Any], cache_folder: Path) -> Config:
    """Read a multimodal model's config, with transformers' defaults in its vision and text parts."""
    unapplied_files.check(folder)
    if not (path := folder / "config.json").is_file():
        raise StartupError(f"{folder} has no config.json.")
    stored = read_object(path)
    raw = apply_overrides(stored, overrides)
    if (model_type := raw.get("model_type")) not in tuple(FAMILIES):
        raise StartupError(
            f"Baton has no vision tower for models of type {model_type!r}, only for {', '.join(FAMILIES)}."
        )
    if not all(isinstance(each.get("vision_config"), dict) for each in (stored, raw)):
        raise StartupError(f"{path} has no vision_config, so the model cannot see images.")
    vision, vision_type = stored["vision_config"] | raw["vision_config"], FAMILIES[model_type].vision_type
    Config(vision).choice("model_type", [vision_type, model_type])  # older files repeat the model's own
    vision = auto_config.complete(vision | {"model_type": vision_type}, cache_folder)
    return Config(raw | {"vision_config": vision, "text_config": auto_config.complete(raw, cache_folder)})


def read_pixel_scale(folder: Path, config: Config) -> PixelScale:
    """Read how the image processor turns bytes into floats. Its other keys are for whoever resizes images."""
    stored = read_object(folder / "processor_config.json").get("image_processor")
    if (
        not isinstance(stored := stored or read_object(folder / "preprocessor_config.json"), dict)
        or not stored
    ):
        raise StartupError(
            f"{folder} has no preprocessor_config.json, and no image_processor in processor_config.json. "
            "Copy that file from the model that this one was made from."
        )
    defaults = {"do_rescale": True, "do_normalize": FAMILIES[config.get("model_type")].normalizes}
    return PixelScale.of(Config(defaults | stored))


class TowerCheckpoint(Checkpoint):
    """The tensors of a tower and its projector, which a language model's `Checkpoint` ignores."""

    def __init__(self, folder: Path, tensors: Mapping[str, Stored | Weight], config: Config) -> None:
        stored_names: dict[str, str] = {}
        for match in filter(None, map(_TOWER_TENSOR.fullmatch, tensors)):
            if (other := stored_names.setdefault(".".join(match.groups()), match.string)) != match.string:
                raise StartupError(
                    f"The weights in {folder} have both {other} and {match.string}. Remove one of the two."
                )
        super().__init__(folder, {name: tensors[stored] for name, stored in stored_names.items()}, config)
        self._stored_names, self._unread = stored_names, set(stored_names)
