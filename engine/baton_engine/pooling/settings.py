"""The flags that say whether a model embeds or scores, and how. They are vLLM's."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from baton_config.settings import json_object, setting, whole_number

RUNNERS = ("auto", "generate", "pooling")
CONVERSIONS = ("auto", "none", "embed", "classify")
POOLING_TYPES = MappingProxyType({"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"})
# Of the engine's settings and a model's in the gateway, only these have an effect on an encoder.
ENCODER_SETTINGS = frozenset({
    "backend", "cache_dir", "chat_template", "cpu_isa", "dtype", "enforce_eager", "hf_overrides",
    "max_model_len", "max_num_batched_tokens", "max_num_seqs", "quantization", "require_fingerprint",
    "revision", "tensor_parallel_size", "threads",
})  # fmt: skip


@dataclass(frozen=True)
class PoolerConfig:
    """A field that is None leaves the choice to the model's files. A request may set the last two."""

    pooling_type: str | None = None
    dimensions: int | None = None
    use_activation: bool | None = None

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "PoolerConfig":
        fields = {name: value for name, value in config.items() if value is not None}
        for alias, name in (("seq_pooling_type", "pooling_type"), ("normalize", "use_activation")):
            if alias in fields and fields.setdefault(name, fields[alias]) != fields.pop(alias):
                raise ValueError(f"{alias} is another name for {name}, and they differ. Leave one out")
        if unknown := fields.keys() - cls.__match_args__:
            raise ValueError(f"Baton does not support {min(unknown)} there. Leave it out")
        if fields.get("pooling_type") not in (None, *POOLING_TYPES):
            raise ValueError(f"pooling_type must be one of {', '.join(POOLING_TYPES)}")
        if not isinstance(fields.get("use_activation", True), bool):
            raise ValueError("use_activation must be true or false")
        if "dimensions" in fields:
            fields["dimensions"] = whole_number(1)(str(fields["dimensions"]))
        return cls(**fields)


@dataclass(frozen=True)
class PoolingSettings:
    """The gateway and the workers of a model must be given the same ones."""

    runner: str = setting(
        "auto", "pooling runs a language model as an embedder; auto goes by its files", choices=RUNNERS
    )
    convert: str = setting(
        "auto", "embed or classify (rerank), for a model whose files do not say", choices=CONVERSIONS
    )
    pooler_config: PoolerConfig | None = setting(
        None,
        "a JSON object with an embedder's pooling_type, or its default dimensions or use_activation",
        parse=lambda text: PoolerConfig.read(json_object(text)),
    )

    @property
    def pooler(self) -> PoolerConfig:
        return self.pooler_config or PoolerConfig()
