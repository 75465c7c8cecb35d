"""Loads an embedder or a reranker, and runs the calls of `LLM.embed` and `LLM.score`.

Each call hands the engine's thread one step at a time. So calls from several threads take turns, a short one
waits for one step of each other call, and Ctrl-C never tears a step. Every input is checked before any runs.
"""

import argparse
import logging
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from baton.download import encoders
from baton.flags import read
from baton.llm.engine_args import idle_on_encoder
from baton.llm.planning import prompt_fields, read_token_ids
from baton.llm.progress import ProgressBar, progress_bar
from baton.llm.validation import as_value_error, check_chat_template, check_fingerprint, read_tokenization
from baton.outputs import EmbeddingOutput, EmbeddingRequestOutput, ScoringOutput, ScoringRequestOutput
from baton.pooling_params import PoolingParams
from baton_engine.loading import devices
from baton_engine.pooling import loader
from baton_engine.pooling.engine import EncoderEngine
from baton_engine.pooling.settings import PoolingSettings
from baton_engine.pooling.task import TaskOptions
from baton_engine.settings import EngineSettings
from baton_gateway.pooling.processor import Input, Plan, PoolingProcessor
from baton_gateway.pooling.text import PoolingTokenizer, Tokenized, TokenizeOptions
from baton_gateway.settings import GatewaySettings
from baton_gateway.text.template import ChatTemplate
from baton_kernels.weights import Floats

logger = logging.getLogger(__name__)


class PoolingCall(NamedTuple):
    """The arguments that `LLM.embed` and `LLM.score` share."""

    pooling_params: PoolingParams | Sequence[PoolingParams] | None
    truncate_prompt_tokens: int | None
    tokenization_kwargs: Mapping[str, Any] | None
    use_tqdm: ProgressBar


class Pooler:
    def __init__(self, name: str, engine: EncoderEngine, processor: PoolingProcessor) -> None:
        self.folder = processor.tokenizer.folder
        self._name = name
        self._engine = engine
        self._fingerprint = engine.fingerprint.digest
        self._processor = processor
        self._load_template = lru_cache(4)(processor.tokenizer.load_template)
        self._request_ids = map(str, count())
        self._thread = ThreadPoolExecutor(1, "engine")
        self._process = os.getpid()

    def system_fingerprint(self, template: ChatTemplate | None) -> str:
        return self._processor.system_fingerprint(self._fingerprint, template)

    def wrong_method_error(self, method: str) -> ValueError:
        kind, methods = (
            ("a reranker", "score") if self._processor.is_reranker else ("an embedder", "embed or score")
        )
        return ValueError(f"{self._name} is loaded as {kind}, so it cannot {method}. Call {methods}.")

    def embed(
        self, prompts: Sequence[Any], call: PoolingCall, prompt_name: str | None = None
    ) -> list[EmbeddingRequestOutput]:
        if self._processor.is_reranker:
            raise self.wrong_method_error("embed")
        with as_value_error():
            inputs, plans = _inputs(prompts, "prompts"), self._plans(call, len(prompts))
            options = self._text_options(call, None)
            sequences = list(
                self._processor.sequences_to_embed(inputs, plans, options, prompt_name, "prompts")
            )
        fingerprint = self.system_fingerprint(options.template)
        return [
            EmbeddingRequestOutput(
                next(self._request_ids),
                EmbeddingOutput(self._processor.embedding(row, plan).tolist()),
                own.tokens,
                fingerprint,
            )
            for row, plan, own in zip(self._run(sequences, call), plans, sequences, strict=True)
        ]

    def score(
        self,
        queries: Sequence[Any],
        documents: Sequence[Any],
        call: PoolingCall,
        chat_template: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score each document against its query, or against the only one."""
        with as_value_error():
            left, right = _inputs(queries, "queries"), _inputs(documents, "documents")
            plans, options = self._plans(call, len(documents)), self._text_options(call, chat_template)
            sequences = list(self._processor.sequences_to_score(left, right, plans, options))
        scores = self._processor.scores(list(self._run(sequences, call)), plans)
        tokens = (
            [token for index in indexes for token in sequences[index].tokens]
            for indexes in self._processor.sequences_of_scores(len(sequences), len(plans))
        )
        fingerprint = self.system_fingerprint(options.template)
        return [
            ScoringRequestOutput(next(self._request_ids), ScoringOutput(score), own, fingerprint)
            for score, own in zip(scores, tokens, strict=True)
        ]

    def _text_options(self, call: PoolingCall, chat_template: str | None) -> TokenizeOptions:
        check_chat_template(chat_template)
        own = self._processor.tokenizer.template
        template = own if chat_template is None else self._load_template(chat_template)
        add_special_tokens = read_tokenization(call.tokenization_kwargs).get("add_special_tokens", True)
        return TokenizeOptions(template, bool(add_special_tokens))

    def _plans(self, call: PoolingCall, num_inputs: int) -> list[Plan]:
        tokenization, params = read_tokenization(call.tokenization_kwargs), call.pooling_params
        limit = tokenization.get("truncate_prompt_tokens", call.truncate_prompt_tokens)

        def plan(own: object) -> Plan:
            if not isinstance(own, PoolingParams):
                raise ValueError(f"pooling_params: Expected PoolingParams, but got {type(own).__name__}.")
            # `replace` also checks the fields, which may have been changed since they were given.
            own = replace(own) if limit is None else replace(own, truncate_prompt_tokens=limit)
            use_activation = own.normalize if own.use_activation is None else own.use_activation
            return self._processor.plan(own.truncate_prompt_tokens, own.dimensions, use_activation)

        if not isinstance(params, list | tuple):
            return [plan(PoolingParams() if params is None else params)] * num_inputs
        if len(params) != num_inputs:
            raise ValueError(f"pooling_params has {len(params):,} entries for {num_inputs:,} inputs.")
        return list(map(plan, params))

    def _run(self, sequences: list[Tokenized], call: PoolingCall) -> Iterator[Floats]:
        """Yield each sequence's row, in order."""
        if os.getpid() != self._process:
            raise RuntimeError("This LLM's engine was left behind by a fork. Create a new LLM.")
        waiting = deque(self._engine.spec.sequence(*each) for each in sequences)
        bar = progress_bar(call.use_tqdm, len(sequences))
        try:
            while waiting:
                rows = self._thread.submit(self._engine.step, waiting).result()
                if not np.isfinite(rows).all():
                    raise RuntimeError("The model gave a value that is not finite. Check its weights.")
                if bar is not None:
                    bar.update(len(rows))
                yield from rows
        finally:
            if bar is not None:
                bar.close()


def load_pooler(model: str, arguments: argparse.Namespace) -> Pooler | None:
    """Download and load a model, unless it generates. `arguments` are the keywords of `LLM`, as flags."""
    settings, gateway = read(EngineSettings, arguments), read(GatewaySettings, arguments)
    pooling = read(PoolingSettings, arguments)
    folder = encoders.fetch_if_pooling(model, settings, options := TaskOptions.of(pooling))
    if folder is None:
        return None
    for name in idle_on_encoder(arguments):
        logger.warning("%s has no effect on an embedder or a reranker.", name)
    if devices.worker_cards(settings):
        devices.release_memory()  # an earlier LLM may be garbage that still holds the GPU
    engine = loader.load(folder, settings, options)
    tokenizer = PoolingTokenizer(folder, engine.spec.pipeline.text, gateway.chat_template)
    pooler = Pooler(model, engine, PoolingProcessor(engine.spec, tokenizer, pooling.pooler))
    check_fingerprint(gateway, pooler.system_fingerprint(tokenizer.template))
    return pooler


def _inputs(prompts: Sequence[Any], argument: str) -> list[Input]:
    """Return each prompt as a text or as token ids."""
    inputs: list[Input] = []
    for index, prompt in enumerate(prompts):
        with as_value_error(f"{argument}[{index}]"):
            fields = prompt_fields(prompt)
            inputs.append(
                read_token_ids(fields["prompt_token_ids"])
                if "prompt_token_ids" in fields
                else fields["prompt"]
            )
    return inputs
