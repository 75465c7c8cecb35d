"""Reads the files that sentence-transformers saves beside a model. What Baton cannot apply is refused."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from baton_config.model_files import read_object, read_text
from baton_config.settings import StartupError
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.pipeline import (
    Classifier,
    Dense,
    Head,
    Layer,
    LayerNorm,
    Normalize,
    Pipeline,
    Pooling,
    PoolingTextFormat,
    TokenLogits,
)

MODULES = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"
TRANSFORMER_CONFIGS = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta"))

# Each pooling mode, with the flag that older versions save for it, in the order that they are concatenated.
_POOLING_FLAGS = MappingProxyType({
    "cls": "pooling_mode_cls_token", "max": "pooling_mode_max_tokens", "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens", "lasttoken": "pooling_mode_lasttoken",
})  # fmt: skip
_ROW_NAMES = ("sentence_embedding", "scores")
_SUBFOLDER = re.compile(r"(\w[\w.-]*)?")


class ListedModule(NamedTuple):
    kind: str  # such as "Pooling". A class from another package keeps its full name
    path: str  # its subfolder, or empty for the model's own folder


def listed_modules(folder: Path) -> list[ListedModule]:
    """Read modules.json. A folder without it has no modules."""
    if not (path := folder / MODULES).exists():
        return []
    try:
        modules = [
            ListedModule(re.sub(r"^sentence_transformers\..*\.", "", entry["type"]), entry["path"])
            for entry in json.loads(read_text(path))
        ]
        if modules and all(_SUBFOLDER.fullmatch(module.path) for module in modules):
            return modules
    except (ValueError, LookupError, TypeError):
        pass
    raise StartupError(f"{path} should be a JSON list of modules, each with a type and a subfolder as path.")


def read_pipeline(folder: Path, config: Config) -> Pipeline:
    """Read the pipeline of a folder that has modules.json."""
    first, *rest = listed_modules(folder)
    rest = [module for module in rest if module.kind != "Dropout"]  # it acts only in training
    if first != ("Transformer", ""):
        raise StartupError(
            f"{folder / MODULES} begins with {first.kind} in {first.path or '.'!r}, but Baton runs only "
            "models that begin with a Transformer in the model's own folder."
        )
    model, transformer = Config(read_object(folder / MODEL_CONFIG)), _transformer_config(folder)
    kind = model.choice("model_type", ["SentenceTransformer", "CrossEncoder"])
    task = transformer.choice(
        "transformer_task", ["feature-extraction", "sequence-classification", "text-generation"]
    )
    head = Classifier() if task == "sequence-classification" else _head(folder, task, rest[:1])
    layers = [_layer(folder, module) for module in (rest if head == Classifier() else rest[1:])]
    text = _text_format(folder, model, transformer)
    if kind == "CrossEncoder" or not isinstance(head, Pooling):
        return Pipeline(head, tuple(layers), True, has_sigmoid(folder, config), text=text)
    normalizes = layers[-1:] == [Normalize()]  # done on the host, after a request's `dimensions`
    return Pipeline(
        head,
        tuple(layers[:-1] if normalizes else layers),
        use_activation=normalizes,
        truncate_dim=model.count("truncate_dim") if model.get("truncate_dim") else None,
        similarity=model.get("similarity_fn_name", "cosine"),
        text=text,
    )


def has_sigmoid(folder: Path, config: Config) -> bool:
    """Whether a cross-encoder's activation is the sigmoid. Three versions save it in three places."""
    name = (
        read_object(folder / MODEL_CONFIG).get("activation_fn")
        or _object(config, "sentence_transformers").get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return _torch_class("activation_fn", name or None, ["Sigmoid", "Identity"]) == "Sigmoid"


def _torch_class(key: str, name: object, supported: list[str]) -> str:
    short = re.sub(r"^torch\.nn\.(.*\.)?", "", name) if isinstance(name, str) else name
    return str(Config({key: short}).choice(key, supported))


def _checked(path: Path, values: Mapping[str, Any], known: Collection[str]) -> Config:
    """Refuse a key that is set, unless it is `known`."""
    if unknown := sorted(key for key, value in values.items() if value and key not in known):
        raise StartupError(f"{path} sets {unknown[0]}, which Baton cannot apply.")
    return Config(values)


def _module_config(folder: Path, module: ListedModule, *known: str) -> Config:
    if not (path := folder / module.path / "config.json").is_file() or not module.path:
        raise StartupError(f"{folder / MODULES} lists a {module.kind}, but {path} does not describe one.")
    return _checked(path, read_object(path), known)


def _transformer_config(folder: Path) -> Config:
    path = next((folder / name for name in TRANSFORMER_CONFIGS if (folder / name).exists()), None)
    known = "max_seq_length", "do_lower_case", "transformer_task", "modality_config", "processing_kwargs"
    harmless = "module_output_name", "unpad_inputs"
    return _checked(path, read_object(path), known + harmless) if path else Config({})


def _head(folder: Path, task: str, following: list[ListedModule]) -> Head:
    wanted = "LogitScore" if task == "text-generation" else "Pooling"
    if [module.kind for module in following] != [wanted]:
        found = following[0].kind if following else "nothing"
        raise StartupError(f"In {folder / MODULES}, {found} follows the Transformer. Baton needs {wanted}.")
    if wanted == "Pooling":
        return _pooling(folder, following[0])
    config = _module_config(folder, following[0], "true_token_id", "false_token_id", "module_input_name")
    config.choice("module_input_name", ["causal_logits"])
    return TokenLogits(config.get("true_token_id"), config.get("false_token_id"))


def _pooling(folder: Path, module: ListedModule) -> Pooling:
    widths = "embedding_dimension", "word_embedding_dimension"
    config = _module_config(
        folder, module, "pooling_mode", "include_prompt", *widths, *_POOLING_FLAGS.values()
    )
    flagged = [mode for mode, flag in _POOLING_FLAGS.items() if config.flag(flag)]
    given = config.get("pooling_mode") or flagged or "mean"
    modes = (Config({"pooling_mode": mode}) for mode in (given if isinstance(given, list) else [given]))
    return Pooling(
        tuple(mode.choice("pooling_mode", _POOLING_FLAGS) for mode in modes),
        config.choice("include_prompt", [True, False]),
    )


def _layer(folder: Path, module: ListedModule) -> Layer:
    names = "module_input_name", "module_output_name"
    match module.kind:
        case "Dense":
            keys = "in_features", "out_features", "bias", "activation_function"
            config = _module_config(folder, module, *keys, *names)
            activations = ["Tanh", "Identity", "GELU", "ReLU", "SiLU", "Sigmoid"]
            activation = _torch_class("activation_function", config.get("activation_function"), activations)
            bias = config.choice("bias", [True, False])
            layer: Layer = Dense(module.path, config.count("out_features"), bias, activation)
        case "LayerNorm":
            config, layer = _module_config(folder, module, "dimension"), LayerNorm(module.path)
        case "Normalize":  # most have no folder
            config, layer = Config(read_object(folder / module.path / "config.json")), Normalize()
        case _:
            raise StartupError(
                f"{folder / MODULES} lists a {module.kind}, which Baton cannot apply. After pooling it "
                "applies Dense, LayerNorm and Normalize."
            )
    for name in names:
        config.choice(name, _ROW_NAMES)
    return layer


def _object(config: Config, key: str) -> Config:
    if not isinstance(value := config.get(key, {}), dict):
        raise StartupError(f"The model's files need an object for {key!r}, but have {value!r}.")
    return Config(value)


def _text_format(folder: Path, model: Config, transformer: Config) -> PoolingTextFormat:
    prompts, default = _object(model, "prompts").values, model.get("default_prompt_name")
    if not all(isinstance(text, str | None) for text in prompts.values()):
        raise StartupError(f"The prompts in {folder / MODEL_CONFIG} should be texts.")
    if default not in (None, *prompts):
        raise StartupError(f"{folder / MODEL_CONFIG} has the default_prompt_name {default!r}, but no prompt.")
    modalities, processing = (
        _object(transformer, "modality_config"),
        _object(transformer, "processing_kwargs"),
    )
    _object(modalities, "message").choice("format", ["flat"])
    _checked(folder / TRANSFORMER_CONFIGS[0], processing.values, ["chat_template"])
    return PoolingTextFormat(
        prompts={name: text or "" for name, text in prompts.items()},
        default_prompt_name=default,
        do_lower_case=transformer.flag("do_lower_case"),
        max_length=transformer.count("max_seq_length") if transformer.get("max_seq_length") else None,
        uses_chat_template="message" in modalities.values,
        chat_template_kwargs=_object(processing, "chat_template").values,
    )
