"""What the gateway knows about a model that sees images, read once from its folder."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import msgspec
import PIL

from baton_config.model_files import read_object
from baton_config.settings import StartupError
from baton_gateway.images.families.gemma3 import Gemma3
from baton_gateway.images.families.gemma4 import Gemma4
from baton_gateway.images.families.idefics3 import Idefics3
from baton_gateway.images.families.mistral3 import Mistral3
from baton_gateway.images.families.qwen3_5 import Qwen35
from baton_gateway.images.layout import Processor
from baton_gateway.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# By the `model_type` at the top of config.json.
PROCESSORS: MappingProxyType[str, type[Processor]] = MappingProxyType(
    {
        "gemma3": Gemma3,
        "gemma4": Gemma4,
        "idefics3": Idefics3,
        "mistral3": Mistral3,
        "qwen3_5": Qwen35,
        "qwen3_5_moe": Qwen35,
        "smolvlm": Idefics3,
    }
)


@dataclass(frozen=True)
class Vision:
    processor: Processor
    image_token: int
    max_images: int  # in one prompt
    domains: Sequence[str]  # from which images may be fetched

    @property
    def placeholder_tokens(self) -> set[str]:
        """The tokens by which images are found in a prompt. A client's text must never become one."""
        return {self.processor.image_token, self.processor.placeholder.token}

    def describe(self) -> list[Any]:
        """List what decides an image's pixels and tokens, for the fingerprint."""
        return [msgspec.to_builtins(self.processor), PIL.__version__]


def read_vision(
    folder: Path,
    tokenizer: Tokenizer,
    max_images: int,
    domains: Sequence[str],
    overrides: dict[str, Any] | None,
) -> Vision | None:
    """Return None if the model is to read only text. `overrides` are `--mm-processor-kwargs`."""
    config = read_object(folder / "config.json")
    kind = PROCESSORS.get(str(config.get("model_type")))
    if not (kind and max_images and isinstance(config.get("vision_config"), dict)):
        return None
    stored = read_object(folder / "processor_config.json").get("image_processor")
    if (
        not isinstance(stored := stored or read_object(folder / "preprocessor_config.json"), dict)
        or not stored
    ):
        log.warning("The model takes no images, because %s has no preprocessor_config.json.", folder)
        return None
    processor = _processor(kind, tokenizer.named_tokens | stored | {"model": config}, overrides or {})
    if missing := {processor.image_token, processor.placeholder.token} - tokenizer.added.keys():
        log.warning("The model takes no images, because its tokenizer has no token %s.", min(missing))
        return None
    return Vision(processor, tokenizer.added[processor.image_token], max_images, domains)


def _processor(kind: type[Processor], stored: dict[str, Any], overrides: dict[str, Any]) -> Processor:
    adjustable = [name for name in kind.__struct_fields__ if name != "model" and not name.endswith("_token")]
    if unknown := overrides.keys() - adjustable:
        raise StartupError(
            f"--mm-processor-kwargs cannot set {min(unknown)} for this model, only {', '.join(adjustable)}."
        )
    try:
        return msgspec.convert(
            {key: value for key, value in (stored | overrides).items() if value is not None}, kind
        )
    except msgspec.ValidationError as error:
        where = "--mm-processor-kwargs or the model's" if overrides else "The model's"
        raise StartupError(f"{where} preprocessor_config.json is not valid: {error}.") from None
