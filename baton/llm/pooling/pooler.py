"""Runs the calls of `LLM.embed` and `LLM.score`. Every input is checked before any runs.

Each call hands the engine's thread one step at a time. So calls from several threads take turns, a short one
waits for one step of each other call, and Ctrl-C never tears a step.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from itertools import count, groupby, islice
from typing import Any, NamedTuple

import numpy as np

from baton.llm.planning import prompt_fields, read_token_ids
from baton.llm.pooling.text import PoolingTokenizer, TextOptions, Texts, Tokenized
from baton.llm.validation import as_value_error
from baton.outputs import EmbeddingOutput, EmbeddingRequestOutput, ScoringOutput, ScoringRequestOutput
from baton.pooling_params import PoolingParams
from baton_engine.pooling import vectors
from baton_engine.pooling.engine import EncoderEngine
from baton_engine.pooling.spec import EncoderSequence
from baton_gateway.text.template import ChatTemplate
from baton_kernels.weights import Floats
from baton_wire.metadata import digest

_TEXTS_AT_ONCE = 512  # in the tokenizer, which another call may be waiting for

Input = Texts | list[int]


class PoolingCall(NamedTuple):
    """The arguments that `LLM.embed` and `LLM.score` share."""

    pooling_params: PoolingParams | Sequence[PoolingParams] | None = None
    truncate_prompt_tokens: int | None = None
    tokenization_kwargs: Mapping[str, Any] | None = None
    progress_bar: Callable[[int], Any] = lambda total: None  # makes a tqdm, or None


class _Plan(NamedTuple):
    """What happens to one input, once the call, the LLM's keywords and the model have had their say."""

    limit: int | None  # None refuses an input that is too long
    dimensions: int | None
    use_activation: bool


class _Prepared(NamedTuple):
    tokens: list[int]
    sequence: EncoderSequence


class Pooler:
    def __init__(
        self, name: str, engine: EncoderEngine, tokenizer: PoolingTokenizer, defaults: PoolingParams
    ) -> None:
        self.folder = tokenizer.folder
        self._name = name
        self._engine = engine
        self._pipeline = engine.spec.pipeline
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._default_plan = self._plan(defaults)
        self._digest = digest(
            [tokenizer.digest, engine.fingerprint.digest, engine.spec.max_length, self._default_plan]
        )
        self._load_template = lru_cache(4)(tokenizer.load_template)
        self._request_ids = map(str, count())
        self._thread = ThreadPoolExecutor(1, "engine")
        self._process = os.getpid()

    def system_fingerprint(self, template: ChatTemplate | None) -> str:
        return "fp_" + digest([self._digest, template and template.source])[:16]

    def wrong_method_error(self, method: str) -> ValueError:
        kind, methods = (
            ("a reranker", "score") if self._pipeline.is_cross_encoder else ("an embedder", "embed or score")
        )
        return ValueError(f"{self._name} is loaded as {kind}, so it cannot {method}. Call {methods}.")

    def embed(
        self, prompts: Sequence[Any], call: PoolingCall, prompt_name: str | None = None
    ) -> list[EmbeddingRequestOutput]:
        if self._pipeline.is_cross_encoder:
            raise self.wrong_method_error("embed")
        inputs, plans = _inputs(prompts, "prompts"), self._plans(call, len(prompts))
        if prompt_name is not None and not all(isinstance(each, str) for each in inputs):
            raise ValueError("prompt_name needs texts: token ids are taken as they are.")
        options = self._text_options(call, self._tokenizer.prompt(prompt_name), None)
        prepared = self._prepare(inputs, plans, options, "prompts")
        fingerprint = self.system_fingerprint(options.template)
        return [
            EmbeddingRequestOutput(
                next(self._request_ids),
                EmbeddingOutput(self._embedding(row, plan).tolist()),
                own.tokens,
                fingerprint,
            )
            for row, plan, own in zip(self._run(prepared, call), plans, prepared, strict=True)
        ]

    def score(
        self,
        queries: Sequence[Any],
        documents: Sequence[Any],
        call: PoolingCall,
        chat_template: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score each document against its query, or against the only one."""
        if len(queries) not in (1, len(documents)):
            raise ValueError(
                f"There are {len(queries):,} queries for {len(documents):,} documents. Give one query, or "
                "one for each document."
            )
        left, right = _inputs(queries, "queries"), _inputs(documents, "documents")
        plans = self._plans(call, len(documents))
        options = self._text_options(call, self._tokenizer.prompt(None), chat_template)
        score = self._score_pairs if self._pipeline.is_cross_encoder else self._score_embeddings
        fingerprint = self.system_fingerprint(options.template)
        return [
            ScoringRequestOutput(next(self._request_ids), ScoringOutput(value), tokens, fingerprint)
            for value, tokens in score(
                left * len(right) if len(left) == 1 else left, right, plans, options, call
            )
        ]

    def _score_pairs(
        self,
        queries: list[Input],
        documents: list[Input],
        plans: list[_Plan],
        options: TextOptions,
        call: PoolingCall,
    ) -> Iterator[tuple[float, list[int]]]:
        def as_text(given: Input) -> str:
            """A pair is tokenized as a whole, so token ids become text first, as in vLLM."""
            return self._tokenizer.decode(given) if isinstance(given, list) else str(given)

        pairs = list(zip(map(as_text, queries), map(as_text, documents), strict=True))
        prepared = self._prepare(pairs, plans, options, "pairs")
        for (logit,), plan, own in zip(self._run(prepared, call), plans, prepared, strict=True):
            yield vectors.sigmoid(float(logit)) if plan.use_activation else float(logit), own.tokens

    def _score_embeddings(
        self,
        queries: list[Input],
        documents: list[Input],
        plans: list[_Plan],
        options: TextOptions,
        call: PoolingCall,
    ) -> Iterator[tuple[float, list[int]]]:
        """Embed each side with the model's prompt for it, and compare them as the model's files say."""
        if self._pipeline.similarity not in ("cosine", "dot"):
            raise ValueError(
                f"Baton scores by cosine or dot, but the model's similarity_fn_name is "
                f"{self._pipeline.similarity!r}. Call embed, and compare the vectors."
            )
        compare = vectors.cosine if self._pipeline.similarity == "cosine" else vectors.dot
        for_query = options._replace(prompt=self._tokenizer.first_prompt("query"))
        for_document = options._replace(prompt=self._tokenizer.first_prompt("document", "passage", "corpus"))
        is_shared = len({(id(query), plan.limit) for query, plan in zip(queries, plans, strict=True)}) == 1
        num_queries = 1 if is_shared else len(queries)
        prepared = self._prepare(queries[:num_queries], plans[:num_queries], for_query, "queries")
        prepared += self._prepare(documents, plans, for_document, "documents")
        rows = list(self._run(prepared, call))
        for index, plan in enumerate(plans):
            query, document = index % num_queries, num_queries + index
            value = compare(self._embedding(rows[query], plan), self._embedding(rows[document], plan))
            yield value, prepared[query].tokens + prepared[document].tokens

    def _text_options(self, call: PoolingCall, prompt: str, chat_template: str | None) -> TextOptions:
        if not isinstance(chat_template, str | None):
            raise ValueError("chat_template must be a Jinja template or its file's path, as a str.")
        with as_value_error():
            template = (
                self._tokenizer.template if chat_template is None else self._load_template(chat_template)
            )
        add_special_tokens = (call.tokenization_kwargs or {}).get("add_special_tokens")
        return TextOptions(prompt, template, add_special_tokens is None or bool(add_special_tokens))

    def _plans(self, call: PoolingCall, num_inputs: int) -> list[_Plan]:
        tokenization, params = call.tokenization_kwargs or {}, call.pooling_params
        if unknown := tokenization.keys() - {"add_special_tokens", "truncate_prompt_tokens"}:
            raise ValueError(f"Baton does not support {min(unknown)} in tokenization_kwargs. Leave it out.")
        limit = tokenization.get("truncate_prompt_tokens", call.truncate_prompt_tokens)

        def plan(own: object) -> _Plan:
            if not isinstance(own, PoolingParams):
                raise ValueError(f"pooling_params: Expected PoolingParams, but got {type(own).__name__}.")
            # `replace` also checks the fields, which may have been changed since they were given.
            return self._plan(replace(own) if limit is None else replace(own, truncate_prompt_tokens=limit))

        if not isinstance(params, list | tuple):
            return [plan(PoolingParams() if params is None else params)] * num_inputs
        if len(params) != num_inputs:
            raise ValueError(f"pooling_params has {len(params):,} entries for {num_inputs:,} inputs.")
        return list(map(plan, params))

    def _plan(self, params: PoolingParams) -> _Plan:
        spec, defaults = self._engine.spec, self._defaults
        limit = spec.max_length if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
        if limit and limit > spec.max_length:
            raise ValueError(
                f"truncate_prompt_tokens is {limit:,}, but the model takes {spec.max_length:,}. Pass -1 for "
                "that many."
            )
        if dimensions := params.dimensions or defaults.dimensions:
            if self._pipeline.is_cross_encoder:
                raise ValueError("dimensions is for embeddings, and this model is a reranker. Leave it out.")
            trained = spec.config.get("matryoshka_dimensions")
            if dimensions not in (trained or range(spec.width + 1)) or dimensions > spec.width:
                raise ValueError(f"dimensions is {dimensions}, but the model has {trained or spec.width}.")
        choices = params.use_activation, params.normalize, defaults.use_activation, defaults.normalize
        use_activation = next((each for each in choices if each is not None), self._pipeline.use_activation)
        return _Plan(limit and int(limit), dimensions and int(dimensions), use_activation)

    def _prepare(
        self, inputs: Sequence[Input], plans: list[_Plan], options: TextOptions, argument: str
    ) -> list[_Prepared]:
        spec, prepared = self._engine.spec, []
        for index, tokenized in enumerate(self._tokenized(inputs, plans, options)):
            if (length := len(tokenized.tokens)) > spec.max_length:
                raise ValueError(
                    f"{argument}[{index}] has {length:,} tokens, but the model takes {spec.max_length:,}. "
                    "Shorten it, or pass truncate_prompt_tokens=-1."
                )
            with as_value_error(f"{argument}[{index}]"):
                prepared.append(_Prepared(tokenized.tokens, spec.sequence(*tokenized)))
        return prepared

    def _tokenized(
        self, inputs: Sequence[Any], plans: list[_Plan], options: TextOptions
    ) -> Iterator[Tokenized]:
        runs = groupby(
            zip(inputs, plans, strict=True), lambda pair: (isinstance(pair[0], list), pair[1].limit)
        )
        for (are_token_ids, limit), run in runs:
            while part := [given for given, _ in islice(run, _TEXTS_AT_ONCE)]:
                if are_token_ids:
                    yield from (Tokenized(tokens[:limit]) for tokens in part)
                else:
                    with as_value_error():
                        encoded = self._tokenizer.encode(part, options, limit)
                    yield from encoded

    def _run(self, prepared: list[_Prepared], call: PoolingCall) -> Iterator[Floats]:
        """Yield each sequence's row, in order."""
        if os.getpid() != self._process:
            raise RuntimeError("This LLM's engine was left behind by a fork. Create a new LLM.")
        waiting, bar = deque(each.sequence for each in prepared), call.progress_bar(len(prepared))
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

    def _embedding(self, row: Floats, plan: _Plan) -> Floats:
        row = row[: plan.dimensions]
        row = vectors.normalize(row) if plan.use_activation else row
        # sentence-transformers applies a model's own `truncate_dim` last, and does not normalize again.
        return row if plan.dimensions else row[: self._pipeline.truncate_dim]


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
