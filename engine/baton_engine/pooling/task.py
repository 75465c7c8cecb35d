"""Decides whether a model embeds, scores pairs or generates, from its files and the user's options."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from baton_config.model_files import read_object
from baton_config.settings import StartupError
from baton_engine.checkpoint import sentence_transformers
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.pipeline import Classifier, Pipeline, Pooling, TokenLogits
from baton_engine.models import encoders
from baton_engine.models.encoders import decoders
from baton_engine.pooling.settings import CONVERSIONS, POOLING_TYPES, RUNNERS, PoolingSettings
from baton_engine.settings import EngineSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskOptions:
    """What the user says about a model's task, in vLLM's words."""

    runner: str = "auto"
    convert: str = "auto"
    pooling_type: str | None = None  # replaces an embedder's own

    def __post_init__(self) -> None:
        for name, choices in (
            ("runner", RUNNERS),
            ("convert", CONVERSIONS),
            ("pooling_type", (None, *POOLING_TYPES)),
        ):
            if (value := getattr(self, name)) not in choices:
                listed = ", ".join(filter(None, choices))
                raise StartupError(f"{name} must be one of {listed}, but it is {value!r}.")
        if self.runner == "generate" and self.asks_for_pooling:
            raise StartupError("convert and pooling_type are for pooling, but runner is 'generate'.")

    @classmethod
    def of(cls, settings: PoolingSettings) -> "TaskOptions":
        return cls(settings.runner, settings.convert, settings.pooler.pooling_type)

    @property
    def asks_for_pooling(self) -> bool:
        return self.runner == "pooling" or self.convert in ("embed", "classify") or bool(self.pooling_type)


def is_pooling_model(folder: Path, settings: EngineSettings, options: TaskOptions) -> bool:
    """Whether the folder's model is to embed or score. Only config.json and modules.json must be there."""
    if options.runner == "generate":
        return False
    config = Config(read_object(folder / "config.json") | (settings.hf_overrides or {}))
    return (
        options.asks_for_pooling
        or config.get("model_type") in tuple(encoders.ENCODER_ONLY)
        or (folder / sentence_transformers.MODULES).exists()
        or config.get("use_bidirectional_attention") is True
        or _has_classifier(config)
    )


def read_pipeline(folder: Path, config: Config, options: TaskOptions) -> Pipeline:
    if (folder / sentence_transformers.MODULES).exists():
        pipeline = sentence_transformers.read_pipeline(folder, config)
    elif options.convert == "classify" or (options.convert != "embed" and _has_classifier(config)):
        head = _named_tokens(folder, config) if config.get("classifier_from_token") else Classifier()
        pipeline = Pipeline(head, (), True, sentence_transformers.has_sigmoid(folder, config))
    else:
        pipeline = Pipeline(Pooling((_default_mode(config),)))
        if not options.pooling_type:
            logger.warning(
                "The model has no modules.json to say how it pools, so Baton takes %s and normalizes. "
                "pooling_type in pooler_config chooses another way.",
                _default_mode(config),
            )
    _check(pipeline, config, options)
    if options.pooling_type and isinstance(pipeline.head, Pooling):
        return replace(pipeline, head=replace(pipeline.head, modes=(POOLING_TYPES[options.pooling_type],)))
    return pipeline


def _check(pipeline: Pipeline, config: Config, options: TaskOptions) -> None:
    wants_embedder = options.convert == "embed" or options.pooling_type
    if wants_embedder if pipeline.is_cross_encoder else options.convert == "classify":
        raise StartupError(
            f"This model is {'a cross-encoder' if pipeline.is_cross_encoder else 'an embedder'}, and its "
            "files say how it pools. Leave out convert and pooling_type."
        )
    if isinstance(pipeline.head, TokenLogits) and config.get("model_type") not in encoders.DECODERS:
        raise StartupError(f"A {config.get('model_type')} model has no next token to take a score from.")
    if pipeline.head == Classifier() and (labels := len(config.get("id2label", {}))) != 1:
        raise StartupError(
            f"This model's head has {labels} labels, but Baton scores only with one. To embed with it, pass "
            "convert='embed'. For a yes/no reranker, set classifier_from_token in --hf-overrides."
        )


def _has_classifier(config: Config) -> bool:
    names = str(config.get("architectures", ""))
    return "ForSequenceClassification" in names or bool(config.get("classifier_from_token"))


def _default_mode(config: Config) -> str:
    """Return vLLM's choice for a model whose files do not say how it pools."""
    if config.get("model_type") in encoders.ENCODER_ONLY:
        return "cls"
    return "lasttoken" if decoders.is_causal(config) else "mean"


def _named_tokens(folder: Path, config: Config) -> TokenLogits:
    """Read vLLM's `classifier_from_token`, such as ["no", "yes"]. The last token is the true one."""
    from baton_config.vocabulary import Vocabulary  # imported late, so that the engine runs without msgspec

    names, ids = config.get("classifier_from_token"), Vocabulary(folder).token_ids()
    if not isinstance(names, list) or len(names) > 2 or not all(str(name) in ids for name in names):
        raise StartupError(
            f'classifier_from_token must be one or two of the model\'s tokens, such as ["no", "yes"], but it '
            f"is {names!r}."
        )
    return TokenLogits(*(ids[str(name)] for name in reversed(names)))
