"""A model's config.json, with the user's overrides, and typed access to its keys."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton_config.model_files import read_object
from baton_config.settings import StartupError
from baton_engine.checkpoint import auto_config, unapplied_files
from baton_kernels.cache import LARGEST_HEAD

_MULTIMODAL_TYPES = (
    "gemma3", "gemma4", "gemma4_unified", "idefics3", "mistral3", "qwen3_5", "qwen3_5_moe", "smolvlm",
)  # fmt: skip
_LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class Config:
    """Typed access to a config's keys. A `null` value is treated as absent."""

    values: Mapping[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e30:
            raise StartupError(f"The model's config needs a positive number for {key!r}, but has {value!r}.")
        return float(value)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if not value.is_integer() or value >= 2**31:
            raise StartupError(f"The model's config needs a whole number for {key!r}, but has {value!r}.")
        return int(value)

    def flag(self, key: str) -> bool:
        if not isinstance(value := self.get(key, False), bool):
            raise StartupError(f"The model's config needs true or false for {key!r}, but has {value!r}.")
        return value

    def choice(self, key: str, supported: Collection[Any]) -> Any:
        """Return a key's value, or refuse one that is not `supported`. The first is the default."""
        value = self.get(key, next(iter(supported)))
        if value not in tuple(supported):
            raise StartupError(
                f"Baton cannot run a model whose {key} is {value!r}, only {', '.join(map(repr, supported))}."
            )
        return value

    @property
    def vocabulary(self) -> int:
        return self.count("vocab_size")

    @property
    def layers(self) -> int:
        return self.count("num_hidden_layers")

    @property
    def heads(self) -> int:
        return self.count("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        if self.heads % (kv_heads := self.count("num_key_value_heads", self.heads)):
            raise StartupError(
                f"The model's {self.heads} attention heads cannot share {kv_heads} KV heads evenly."
            )
        return kv_heads

    @property
    def head_size(self) -> int:
        if (size := self.count("head_dim", self.count("hidden_size") // self.heads)) > LARGEST_HEAD:
            raise StartupError(f"The model's heads are {size} wide; Baton runs up to {LARGEST_HEAD}.")
        return size

    @property
    def qkv_widths(self) -> dict[str, int]:
        keys = self.kv_heads * self.head_size
        return {"q": self.heads * self.head_size, "k": keys, "v": keys}

    @property
    def window(self) -> int | None:
        return self.count("sliding_window") if self.get("sliding_window") else None

    @property
    def layer_window(self) -> int | None:
        """This layer's sliding window, in a family whose `layer_types` say which layers have one."""
        return self.window if self.choice("layer_type", _LAYER_TYPES) == "sliding_attention" else None

    def for_layer(self, index: int) -> "Config":
        """Return one layer's config: its overrides, its `layer_type`, and that type's rope parameters."""
        overrides = {int(key): value for key, value in self.get("per_layer_config", {}).items()}
        kind = self.get("layer_types", [])[index : index + 1] or [None]
        values = {**self.values, **overrides.get(index, {}), "layer_type": kind[0]}
        rope = values.get("rope_parameters") or {}
        return Config(values | {"rope_parameters": rope.get(kind[0], rope)})


def read_config(
    folder: Path, overrides: dict[str, Any], families: Collection[str], cache_folder: Path
) -> Config:
    """Read the config of a folder's text model, whose `model_type` must be one of `families`."""
    unapplied_files.refuse_redirections(folder)
    if not (path := folder / "config.json").is_file():
        raise StartupError(f"{folder} has no config.json.")
    raw = apply_overrides(read_object(path), overrides)
    _check_type(raw.get("model_type"), [*families, *_MULTIMODAL_TYPES])
    Config(raw).flag("tie_word_embeddings")  # transformers validates it only in some families
    values = auto_config.complete(raw, cache_folder)
    _check_type(values.get("model_type"), families)
    top_level = {
        "quantization_config": raw.get("quantization_config")
        or read_object(folder / "hf_quant_config.json").get("quantization"),  # ModelOpt's own file
        "dtype": raw.get("dtype") or raw.get("torch_dtype"),
    }
    return Config(values | {key: value for key, value in top_level.items() if value is not None})


def _check_type(model_type: object, known: Collection[str]) -> None:
    if model_type not in tuple(known):
        raise StartupError(
            f"Baton cannot run models of type {model_type!r}. Choose one of: {', '.join(sorted(known))}."
        )


def apply_overrides(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Apply `--hf-overrides`. In a multimodal config they go to the text model, nested or not."""
    if isinstance(text := config.get("text_config"), dict):
        top_level = {key: value for key, value in overrides.items() if key != "text_config"}
        nested = overrides.get("text_config")
        flat = {key: value for key, value in top_level.items() if key not in ("model_type", "vision_config")}
        text = apply_overrides(text, flat | (nested if isinstance(nested, dict) else {}))
        vision = [each.get("vision_config") for each in (config, overrides)]
        if all(isinstance(each, dict) for each in vision):
            top_level["vision_config"] = config["vision_config"] | overrides["vision_config"]
        return config | top_level | {"text_config": text}

    # Rope's settings have a legacy key and a current one. Overriding either replaces both in the file.
    spellings, general = ("rope_scaling", "rope_parameters"), ("rope_theta", "partial_rotary_factor")
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(rope, dict) or not overrides.keys() & {*spellings, *general}:
        return config | overrides
    lifted = {key: rope[key] for key in general if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in general}
    rest = {key: value for key, value in config.items() if key not in spellings}
    return rest | lifted | ({} if overrides.keys() & spellings else {"rope_parameters": scaling}) | overrides
