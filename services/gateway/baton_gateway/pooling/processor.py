"""The host's work around an encoder: it turns inputs into checked tokens, and rows into vectors or scores."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from baton_engine.pooling import vectors
from baton_engine.pooling.settings import PoolerConfig
from baton_engine.pooling.spec import EncoderSpec
from baton_gateway.api.prompts import CONTEXT_OVERFLOW
from baton_gateway.errors import invalid
from baton_gateway.pooling.text import PoolingTokenizer, Texts, Tokenized, TokenizeOptions
from baton_gateway.text.template import ChatTemplate
from baton_kernels.weights import Floats
from baton_wire.metadata import digest

# The tokenizer takes over 100 bytes for each character that it is given at once.
_TEXTS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 2**18

Input = Texts | list[int]


class Plan(NamedTuple):
    """What happens to one input, once the request, the settings and the model have had their say."""

    limit: int | None  # None refuses an input that is too long
    dimensions: int | None
    use_activation: bool


class PoolingProcessor:
    """Any thread may call it. Every refusal is an `ApiError`."""

    def __init__(self, spec: EncoderSpec, tokenizer: PoolingTokenizer, defaults: PoolerConfig) -> None:
        self.spec = spec
        self.tokenizer = tokenizer
        self.is_reranker = spec.pipeline.is_cross_encoder
        self._pipeline = spec.pipeline
        self._defaults = defaults
        self._digest = digest([tokenizer.digest, self.plan(None, None, None)])

    def system_fingerprint(self, worker_fingerprint: str | None, template: ChatTemplate | None) -> str:
        return "fp_" + digest([self._digest, worker_fingerprint, template and template.source])[:16]

    def plan(self, truncate_to: int | None, dimensions: int | None, use_activation: bool | None) -> Plan:
        spec = self.spec
        limit = spec.max_length if truncate_to == -1 else truncate_to
        if limit and limit > spec.max_length:
            raise invalid(
                "truncate_prompt_tokens",
                f"truncate_prompt_tokens is {limit:,}, but the model takes {spec.max_length:,}. Pass -1 for "
                "that many.",
            )
        if dimensions := dimensions or self._defaults.dimensions:
            if self.is_reranker:
                message = "dimensions is for embeddings, and this model is a reranker. Leave it out."
                raise invalid("dimensions", message)
            trained = spec.config.get("matryoshka_dimensions")
            if dimensions not in (trained or range(spec.width + 1)) or dimensions > spec.width:
                message = f"dimensions is {dimensions}, but the model has {trained or spec.width}."
                raise invalid("dimensions", message)
        choices = use_activation, self._defaults.use_activation, self._pipeline.use_activation
        activates = next(each for each in choices if each is not None)
        return Plan(limit and int(limit), dimensions and int(dimensions), activates)

    def sequences_to_embed(
        self,
        inputs: Sequence[Input],
        plans: Sequence[Plan],
        options: TokenizeOptions,
        prompt_name: str | None,
        param: str,
    ) -> Iterator[Tokenized]:
        if prompt_name is not None and not all(isinstance(each, str) for each in inputs):
            raise invalid("prompt_name", "prompt_name needs texts: token ids are taken as they are.")
        prompted = options._replace(prompt=self.tokenizer.prompt(prompt_name))
        return self._checked(inputs, plans, prompted, param)

    def embedding(self, row: Floats, plan: Plan) -> Floats:
        """Finish one row, or a matrix of them."""
        row = row[..., : plan.dimensions]
        row = vectors.normalize(row) if plan.use_activation else row
        # sentence-transformers applies a model's own `truncate_dim` last, and does not normalize again.
        return row if plan.dimensions else row[..., : self._pipeline.truncate_dim]

    def sequences_to_score(
        self,
        queries: Sequence[Input],
        documents: Sequence[Input],
        plans: Sequence[Plan],
        options: TokenizeOptions,
    ) -> Iterator[Tokenized]:
        """A reranker gets each pair. An embedder gets the queries, and then the documents."""
        if len(queries) not in (1, len(documents)):
            raise invalid(
                "queries",
                f"There are {len(queries):,} queries for {len(documents):,} documents. Give one query, or "
                "one for each document.",
            )
        paired = list(queries) * len(documents) if len(queries) == 1 else queries
        if self.is_reranker:
            pairs = list(zip(map(self._as_text, paired), map(self._as_text, documents), strict=True))
            yield from self._checked(
                pairs, plans, options._replace(prompt=self.tokenizer.prompt(None)), "pairs"
            )
            return
        if self._pipeline.similarity not in ("cosine", "dot"):
            raise invalid(
                "model",
                f"Baton scores by cosine or dot, but the model's similarity_fn_name is "
                f"{self._pipeline.similarity!r}. Embed the texts, and compare the vectors.",
            )
        for_query = options._replace(prompt=self.tokenizer.first_prompt("query"))
        for_document = options._replace(prompt=self.tokenizer.first_prompt("document", "passage", "corpus"))
        count = 1 if len(queries) == len({plan.limit for plan in plans}) == 1 else len(paired)
        yield from self._checked(paired[:count], plans[:count], for_query, "queries")
        yield from self._checked(documents, plans, for_document, "documents")

    def scores(self, rows: Sequence[Floats] | Floats, plans: Sequence[Plan]) -> Iterator[float]:
        """Yield each document's score from the rows of `sequences_to_score`."""
        compare = vectors.cosine if self._pipeline.similarity == "cosine" else vectors.dot
        for plan, indexes in zip(plans, self.sequences_of_scores(len(rows), len(plans)), strict=True):
            if self.is_reranker:
                logit = float(rows[indexes[0]][0])
                yield vectors.sigmoid(logit) if plan.use_activation else logit
            else:
                yield compare(*(self.embedding(rows[index], plan) for index in indexes))

    @staticmethod
    def sequences_of_scores(num_sequences: int, num_scores: int) -> Iterator[tuple[int, ...]]:
        """Yield the indexes of the sequences behind each score: a pair's, or a query's and a document's."""
        num_queries = num_sequences - num_scores
        for index in range(num_scores):
            yield (index % num_queries, num_queries + index) if num_queries else (index,)

    def _as_text(self, given: Input) -> str:
        """A pair is tokenized as a whole, so token ids become text first, as in vLLM."""
        return self.tokenizer.decode(given) if isinstance(given, list) else str(given)

    def _checked(
        self, inputs: Sequence[Input], plans: Sequence[Plan], options: TokenizeOptions, param: str
    ) -> Iterator[Tokenized]:
        for index, tokenized in enumerate(self._tokenized(inputs, plans, options)):
            if (length := len(tokenized.tokens)) > self.spec.max_length:
                raise invalid(
                    f"{param}[{index}]",
                    f"{param}[{index}] has {length:,} tokens, but the model takes {self.spec.max_length:,}. "
                    "Shorten it, or set truncate_prompt_tokens to -1.",
                    CONTEXT_OVERFLOW,
                )
            try:
                self.spec.check(*tokenized)
            except ValueError as error:
                raise invalid(f"{param}[{index}]", f"{param}[{index}]: {error}") from None
            yield tokenized

    def _tokenized(
        self, inputs: Sequence[Any], plans: Sequence[Plan], options: TokenizeOptions
    ) -> Iterator[Tokenized]:
        runs = groupby(
            zip(inputs, plans, strict=True), lambda pair: (isinstance(pair[0], list), pair[1].limit)
        )
        for (are_token_ids, limit), run in runs:
            if are_token_ids:
                yield from (Tokenized(tokens[:limit]) for tokens, _ in run)
            else:
                for part in _in_parts(texts for texts, _ in run):
                    yield from self.tokenizer.encode(part, options, limit)


def _in_parts(inputs: Iterator[Texts]) -> Iterator[list[Texts]]:
    part, size = [], 0
    for texts in inputs:
        part.append(texts)
        size += len(texts) if isinstance(texts, str) else len(texts[0]) + len(texts[1])
        if len(part) == _TEXTS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
            yield part
            part, size = [], 0
    if part:
        yield part
