"""Reads the keywords of `LLM` that concern pooling, and loads an embedder or a reranker."""

import argparse
import logging
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from baton.download import encoders
from baton.flags import read
from baton.llm.pooling.pooler import Pooler
from baton.llm.validation import as_value_error
from baton_config.settings import json_object
from baton_engine.loading import devices
from baton_engine.pooling import loader
from baton_engine.pooling.settings import ENCODER_SETTINGS, PoolerConfig
from baton_engine.pooling.task import TaskOptions
from baton_engine.settings import EngineSettings
from baton_gateway.pooling.processor import PoolingProcessor
from baton_gateway.pooling.text import PoolingTokenizer
from baton_gateway.settings import GatewaySettings

logger = logging.getLogger(__name__)

# What `runner` and `convert` stand for in vLLM's older keyword `task`.
_TASKS = MappingProxyType({
    "auto": {}, "generate": {"runner": "generate"}, "embed": {"convert": "embed"},
    "embedding": {"convert": "embed"}, "score": {"runner": "pooling"},
})  # fmt: skip


class PoolingKeywords(NamedTuple):
    task: TaskOptions
    defaults: PoolerConfig  # for the fields that a call leaves unset

    @classmethod
    def pop_from(cls, keywords: dict[str, Any]) -> "PoolingKeywords":
        """Take `runner`, `convert`, `task` and `pooler_config` out of the keywords of `LLM`."""
        if (task := keywords.pop("task", None) or "auto") not in tuple(_TASKS):
            raise ValueError(f"task must be one of {', '.join(_TASKS)}, but it is {task!r}.")
        given = {name: keywords.pop(name, None) for name in ("runner", "convert")}
        options = _TASKS[task] | {name: value for name, value in given.items() if value not in (None, "auto")}
        if not isinstance(config := keywords.pop("pooler_config", None) or {}, Mapping | str):
            raise ValueError('pooler_config must be a dict, such as {"pooling_type": "MEAN"}.')
        with as_value_error("pooler_config"):
            defaults = PoolerConfig.read(json_object(config) if isinstance(config, str) else config)
        return cls(TaskOptions(**options, pooling_type=defaults.pooling_type), defaults)


def load_pooler(model: str, arguments: argparse.Namespace, keywords: PoolingKeywords) -> Pooler | None:
    """Download and load a model, unless it is one that generates. `arguments` are the other keywords."""
    settings, gateway = read(EngineSettings, arguments), read(GatewaySettings, arguments)
    folder = encoders.fetch_if_pooling(model, settings, keywords.task)
    if folder is None:
        return None
    for name, value in vars(arguments).items():
        if value is not None and name not in ENCODER_SETTINGS:
            logger.warning("%s has no effect on an embedder or a reranker.", name)
    if devices.worker_cards(settings):
        devices.release_memory()  # an earlier LLM may be garbage that still holds the GPU
    engine = loader.load(folder, settings, keywords.task)
    tokenizer = PoolingTokenizer(folder, engine.spec.pipeline.text, gateway.chat_template)
    pooler = Pooler(model, engine, PoolingProcessor(engine.spec, tokenizer, keywords.defaults))
    if gateway.require_fingerprint not in (None, own := pooler.system_fingerprint(tokenizer.template)):
        raise ValueError(f"require_fingerprint is {gateway.require_fingerprint}, but this LLM gives {own}.")
    return pooler
