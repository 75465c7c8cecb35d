"""A model's config.json, with the user's overrides, and typed access to its keys."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton_config.model_files import read_object
from baton_config.settings import StartupError
from baton_engine.checkpoint import auto_config, unapplied_files
from baton_kernels.cache import LARGEST_HEAD

# Multimodal types, of which the text part is served.
_WRAPPERS = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe")
_LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class Config:
    """A null counts as absent."""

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
        """The first that is supported stands for an absent key."""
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
        if self.heads % (shared := self.count("num_key_value_heads", self.heads)):
            raise StartupError(
                f"The model's {self.heads} attention heads cannot share {shared} KV heads evenly."
            )
        return shared

    @property
    def head_size(self) -> int:
        if (size := self.count("head_dim", self.count("hidden_size") // self.heads)) > LARGEST_HEAD:
            raise StartupError(f"The model's heads are {size} wide; Baton runs up to {LARGEST_HEAD}.")
        return size

    @property
    def window(self) -> int | None:
        return self.count("sliding_window") if self.get("sliding_window") else None

    @property
    def layer_window(self) -> int | None:
        """Of one layer, in a family whose `layer_types` say which layers slide."""
        return self.window if self.choice("layer_type", _LAYER_TYPES) == "sliding_attention" else None

    def of_layer(self, index: int) -> "Config":
        """With the layer's own overrides, its `layer_type`, and the rope of that type."""
        overrides = {int(key): own for key, own in self.get("per_layer_config", {}).items()}
        kind = self.get("layer_types", [])[index : index + 1] or [None]
        values = {**self.values, **overrides.get(index, {}), "layer_type": kind[0]}
        rope = values.get("rope_parameters") or {}
        return Config(values | {"rope_parameters": rope.get(kind[0], rope)})


def read_config(
    folder: Path, overrides: dict[str, Any], families: Collection[str], cache_folder: Path
) -> Config:
    """The config of the text model. `model_type` is then one of `families`."""
    unapplied_files.check(folder)
    if not (path := folder / "config.json").is_file():
        raise StartupError(f"{folder} has no config.json.")
    given = _overridden(read_object(path), overrides)
    _check_type(given.get("model_type"), [*families, *_WRAPPERS])
    Config(given).flag("tie_word_embeddings")  # which transformers checks in some families only
    values = auto_config.complete(given, cache_folder)
    _check_type(values.get("model_type"), families)
    of_whole = {
        "quantization_config": given.get("quantization_config")
        or read_object(folder / "hf_quant_config.json").get("quantization"),  # ModelOpt's own file
        "dtype": given.get("dtype") or given.get("torch_dtype"),
    }
    return Config(values | {key: value for key, value in of_whole.items() if value is not None})


def _check_type(model_type: object, known: Collection[str]) -> None:
    if model_type not in tuple(known):
        raise StartupError(
            f"Baton cannot run models of type {model_type!r}. Choose one of: {', '.join(sorted(known))}."
        )


def _overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """In a multimodal config, overrides are for the text part, whether or not they say `text_config`."""
    if isinstance(text := config.get("text_config"), dict):
        whole = {key: value for key, value in overrides.items() if key != "text_config"}
        nested = overrides.get("text_config")
        flat = {key: value for key, value in whole.items() if key != "model_type"}
        text = _overridden(text, flat | (nested if isinstance(nested, dict) else {}))
        return config | whole | {"text_config": text}

    # Rope has an older and a newer spelling. An override in either replaces what the file says in both.
    spellings, general = ("rope_scaling", "rope_parameters"), ("rope_theta", "partial_rotary_factor")
    own = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(own, dict) or not overrides.keys() & {*spellings, *general}:
        return config | overrides
    lifted = {key: own[key] for key in general if key in own}
    scaling = {key: value for key, value in own.items() if key not in general}
    rest = {key: value for key, value in config.items() if key not in spellings}
    return rest | lifted | ({} if overrides.keys() & spellings else {"rope_parameters": scaling}) | overrides
