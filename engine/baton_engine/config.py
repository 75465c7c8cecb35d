"""A model's config.json, read into the few numbers that decide its arithmetic."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton_kernels.cache import LARGEST_HEAD
from baton_wire.settings import StartupError


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # from bytes, it copes with a byte-order mark
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return value


@dataclass(frozen=True)
class Fields:
    """Typed access to the keys of a config. A null counts as absent."""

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


@dataclass(frozen=True)
class Dimensions:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float

    @classmethod
    def read(cls, fields: Fields) -> "Dimensions":
        hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
        kv_heads, head_size = (
            fields.count("num_key_value_heads", heads),
            fields.count("head_dim", hidden // heads),
        )
        if heads % kv_heads:
            raise StartupError(
                f"The model's {heads} attention heads cannot share {kv_heads} KV heads evenly."
            )
        if head_size > LARGEST_HEAD:
            raise StartupError(f"The model's heads are {head_size} wide; Baton runs up to {LARGEST_HEAD}.")
        return cls(
            vocabulary=fields.count("vocab_size"),
            hidden=hidden,
            intermediate=fields.count("intermediate_size"),
            layers=fields.count("num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            norm_eps=fields.number("rms_norm_eps"),
        )
