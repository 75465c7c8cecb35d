"""Reads PEFT's adapter_config.json: which modules a LoRA adapter targets, and its rank and scaling for each.

Modules are named here as in the adapter's own files, since the config's patterns are written for those names.
"""

import math
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from baton_engine.adapters.adapter import MERGE_ADVICE, AdapterError


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _one_or_list(kind: type) -> Callable[[Any], bool]:
    return lambda value: all(type(each) is kind for each in _listed(value))


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _is_number_by_pattern(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_number, value.values()))


def _is_token(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _is_token_list(value: Any) -> bool:
    lists = value.values() if isinstance(value, dict) else [value]
    return all(isinstance(each, list) and all(map(_is_token, each)) for each in lists)


# Each key that is applied, and the test of its value.
_APPLIED: Mapping[str, Callable[[Any], bool]] = MappingProxyType({
    "r": _is_number, "lora_alpha": _is_number, "use_rslora": lambda value: isinstance(value, bool),
    "rank_pattern": _is_number_by_pattern, "alpha_pattern": _is_number_by_pattern,
    "target_modules": _one_or_list(str), "exclude_modules": _one_or_list(str),
    "layers_to_transform": _one_or_list(int), "layers_pattern": _one_or_list(str),
    "target_parameters": _one_or_list(str), "modules_to_save": _one_or_list(str),
    "trainable_token_indices": _is_token_list, "ensure_weight_tying": lambda value: isinstance(value, bool),
})  # fmt: skip
# These describe the adapter or its training, and change no answer of a linear layer.
_WITHOUT_EFFECT = frozenset({
    "astra_config", "auto_mapping", "base_model_name_or_path", "corda_config",
    "eva_config", "fan_in_fan_out", "inference_mode", "loftq_config", "lora_dropout", "lora_ga_config",
    "megatron_core", "peft_version", "qalora_group_size", "revision", "runtime_config",
})  # fmt: skip
# Any other key must be unset, or have one of these values.
_ACCEPTED = MappingProxyType({
    "peft_type": ("LORA",), "task_type": ("CAUSAL_LM",), "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
})  # fmt: skip
_FEATURES = MappingProxyType({
    "alora_invocation_tokens": "activated LoRA",
    "bias": "trained biases",
    "init_lora_weights": "adapters whose initialization changed the base model's weights",
    "lora_bias": "trained biases",
    "peft_type": "other kinds of adapter than LoRA",
    "task_type": "adapters for other tasks than generation",
    "use_dora": "DoRA",
})  # fmt: skip
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


class PeftConfig:
    def __init__(self, values: Mapping[str, Any]) -> None:
        """Refuse a config that is malformed, or that asks for what Baton does not apply."""
        self._values = {key: value for key, value in values.items() if value is not None}
        if "peft_type" not in self._values:
            raise AdapterError("Its config has no peft_type. Save it again with PEFT's save_pretrained().")
        for key in sorted(self._values, key=lambda key: key != "peft_type"):
            value = self._values[key]
            if key in _APPLIED:
                if not _APPLIED[key](value):
                    raise AdapterError(f"Its config is damaged: {key} is {value!r:.80}. Save it again.")
            elif value and key not in _WITHOUT_EFFECT and value not in _ACCEPTED.get(key, ()):
                raise AdapterError(
                    f"Its config sets {key} to {value!r:.80}, and Baton does not apply "
                    f"{_FEATURES.get(key, 'that')}. {MERGE_ADVICE}"
                )

    @property
    def ties_weights(self) -> bool:
        """Whether a tied head gets whatever the adapter does to the embedding."""
        return bool(self._values.get("ensure_weight_tying"))

    def saves(self, module: str, *, loosely: bool = False) -> bool:
        """Whether the adapter has its own copy of this module, or of one around it.

        Older versions of PEFT match names `loosely`, so that "norm" also stands for `input_layernorm`.
        """
        names = _listed(self._values.get("modules_to_save"))
        return any((f"{name}." if loosely else f".{name}.") in f".{module}." for name in names)

    def trained_tokens(self, module: str, *, is_embedding: bool) -> list[int] | None:
        """Return the tokens whose rows of this module were trained. A plain list is the embedding's."""
        given: list[int] | dict[str, list[int]] | None = self._values.get("trainable_token_indices")
        if isinstance(given, dict):
            return next((tokens for ending, tokens in given.items() if module.endswith(ending)), None)
        return given if is_embedding else None

    def targets_parameter(self, parameter: str) -> bool:
        return _is_among(parameter, _listed(self._values.get("target_parameters")))

    def rank(self, module: str) -> float:
        return self._by_pattern("rank_pattern", module, self._values.get("r", _DEFAULT_RANK))

    def scaling(self, module: str) -> float:
        alpha = self._by_pattern("alpha_pattern", module, self._values.get("lora_alpha", _DEFAULT_ALPHA))
        return alpha / (math.sqrt(self.rank(module)) if self._values.get("use_rslora") else self.rank(module))

    def targets(self, module: str) -> bool | None:
        """Whether PEFT adapts this module or parameter, or None if the config leaves the choice to PEFT."""
        if self.targets_parameter(module):
            return True
        if _is_among(module, self._values.get("exclude_modules", [])) or self.saves(module):
            return False
        targets = self._values.get(
            "target_modules", [] if "target_parameters" in self._values else "all-linear"
        )
        if targets == "all-linear":
            return None
        if isinstance(targets, str) or module in targets:  # which the choice of layers does not narrow
            return _is_among(module, targets)
        layers = _listed(self._values.get("layers_to_transform"))
        return _is_among(module, targets) and (not layers or self._layer_of(module) in layers)

    def _layer_of(self, module: str) -> int | None:
        containers = _listed(self._values.get("layers_pattern") or None) or [r"[^.]+"]
        matches = (_match(rf"(?:.*?\.)??(?:{each})\.(?P<layer>\d+)\..*", module) for each in containers)
        return next((int(match["layer"]) for match in matches if match), None)

    def _by_pattern(self, key: str, module: str, default: float) -> float:
        """Return the value of the first pattern that matches the last parts of the module's name."""
        by_pattern: dict[str, float] = self._values.get(key, {})
        found = (value for pattern, value in by_pattern.items() if _match(rf"(.*\.)?({pattern})", module))
        return next(found, default)


def _is_among(module: str, modules: str | list[str]) -> bool:
    """A string is a regex for the whole name, and a list holds the last parts of names."""
    if isinstance(modules, str):
        return bool(_match(modules, module))
    return f".{module}".endswith(tuple(f".{ending}" for ending in modules))


def _match(pattern: str, module: str) -> re.Match[str] | None:
    try:
        return re.fullmatch(pattern, module)
    except re.error as error:
        raise AdapterError(f"Its config has a damaged pattern, {pattern!r:.80}: {error.msg}.") from None
