"""The bodies and replies of `/v1/embeddings`, `/v1/rerank` and `/score`, as OpenAI and vLLM have them."""

import base64
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
from msgspec import Meta
from msgspec.json import encode

from baton_gateway.api.body import Body
from baton_gateway.api.foreign_fields import NeutralValues
from baton_gateway.api.prompts import check_text_length
from baton_gateway.errors import invalid
from baton_gateway.notices import warn_once
from baton_gateway.pooling.encoding import Encoding
from baton_gateway.pooling.model import PoolingModel
from baton_gateway.pooling.processor import Input, Plan, PoolingProcessor
from baton_gateway.pooling.text import Tokenized, TokenizeOptions
from baton_wire.scheduling import SchedulingClass

MAX_INPUTS = 2**17
_ROWS_AT_ONCE = 32  # of a reply. Encoding them holds the GIL
_BASE64_DTYPES = {"float32": "f4", "float16": "f2"}


class PoolingBody(Body, kw_only=True):
    REFUSED: ClassVar[NeutralValues] = {
        "chat_template": (), "chat_template_kwargs": ({},), "instruction": ("",), "messages": (),
        "mm_processor_kwargs": ({},), "max_chunks_per_doc": (), "max_tokens_per_doc": (0,),
        "max_tokens_per_query": (0,), "rank_fields": (["text"],), "truncation_side": (), "truncate": (False,),
    }  # fmt: skip
    ALIASES: ClassVar[Mapping[str, str]] = {"normalize": "use_activation", "activation": "use_activation"}
    IGNORED: ClassVar[frozenset[str]] = frozenset({"cache_salt", "request_id", "user"})  # nothing is cached

    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    use_activation: bool | None = None
    add_special_tokens: bool = True
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
    system_fingerprint: Annotated[str, Meta(max_length=256)] | None = None

    @property
    def repeated_length(self) -> int:
        """The characters that are tokenized again, since a single query is paired with every document."""
        return 0


class EmbeddingsBody(PoolingBody, kw_only=True):
    REFUSED: ClassVar[NeutralValues] = {**PoolingBody.REFUSED, "input_type": (), "task": ()}

    input: str | list[str | int | list[int]]
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"  # this and the next are for base64
    endianness: Literal["native", "little", "big"] = "native"
    prompt_name: str | None = None


class Document(msgspec.Struct, forbid_unknown_fields=True):
    text: str


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0 is all of them
    return_documents: bool = True

    @property
    def repeated_length(self) -> int:
        return len(self.query) * len(self.documents)


class ScoreBody(PoolingBody, kw_only=True):
    REFUSED: ClassVar[NeutralValues] = {**PoolingBody.REFUSED, "encoding_format": ("float",)}
    ALIASES: ClassVar[Mapping[str, str]] = {
        **PoolingBody.ALIASES,
        **dict.fromkeys(("text_1", "data_1"), "queries"),
        **dict.fromkeys(("text_2", "data_2", "items"), "documents"),
    }

    queries: str | list[str]
    documents: str | list[str]

    @property
    def repeated_length(self) -> int:
        queries = _as_list(self.queries)
        return len(queries[0]) * len(_as_list(self.documents)) if len(queries) == 1 else 0


def _as_list(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


class PoolingReply(NamedTuple):
    encoding: Encoding
    pieces: Iterator[bytes]  # of the response. They may be read once the encoding has all its rows


@dataclass(frozen=True)
class PoolingContext:
    """What a route needs, besides the body, to prepare a request."""

    request_id: str
    scheduling: SchedulingClass
    model: PoolingModel
    processor: PoolingProcessor
    fingerprint: str  # of the workers

    def plan(self, body: PoolingBody, dimensions: int | None = None) -> tuple[Plan, TokenizeOptions]:
        if body.truncate_prompt_tokens == 0:
            message = "truncate_prompt_tokens must be at least 1, or -1 for what fits."
            raise invalid("truncate_prompt_tokens", message)
        plan = self.processor.plan(body.truncate_prompt_tokens, dimensions, body.use_activation)
        return plan, TokenizeOptions(self.model.tokenizer.template, body.add_special_tokens)

    def encoding(self, sequences: Iterable[Tokenized]) -> Encoding:
        width = self.processor.spec.width
        return Encoding(self.request_id, self.fingerprint, self.scheduling, width, sequences)

    def response(self, encoding: Encoding, key: str, items: Iterable[list[Any]]) -> Iterator[bytes]:
        """Encode a response whose list `key` comes a few items at a time."""
        head = {
            "id": self.request_id,
            "object": "list",
            "created": int(time.time()),
            "model": self.model.name,
            "system_fingerprint": self.model.system_fingerprint(self.fingerprint),
            "usage": {"prompt_tokens": encoding.num_tokens, "total_tokens": encoding.num_tokens},
            key: [],
        }
        yield encode(head).removesuffix(b"]}")
        for index, some in enumerate(items):
            yield b"," * bool(index) + encode(some)[1:-1]
        yield b"]}"


def _check_inputs(inputs: list[Any], param: str) -> None:
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise invalid(param, f"{param} has {len(inputs):,} entries. Give 1 to {MAX_INPUTS:,} at a time.")
    check_text_length(max((each for each in inputs if isinstance(each, str)), key=len, default=""), param)


def _embedding_inputs(given: str | list[str | int | list[int]]) -> list[Input]:
    if isinstance(given, str):
        return [given]
    inputs: list[Input] = [each for each in given if not isinstance(each, int)]
    tokens = [each for each in given if isinstance(each, int)]
    if inputs and tokens:
        raise invalid("input", "input mixes token ids with whole inputs. Put each input's ids in a list.")
    return [tokens] if tokens else inputs


def _warn_of_foreign_ids(tokens: list[int], context: PoolingContext) -> None:
    """Ids from another tokenizer may well be in range, and then give a vector that means nothing."""
    markup = context.model.tokenizer.encode([""], TokenizeOptions(None), None)[0].tokens
    if markup and set(markup).isdisjoint(tokens):
        warn_once(
            f"An input of token ids has none of the special tokens that {context.model.name} puts around a "
            "text. Are they another tokenizer's? In LangChain, set check_embedding_ctx_length=False."
        )


def prepare_embeddings(body: EmbeddingsBody, context: PoolingContext) -> PoolingReply:
    _check_inputs(inputs := _embedding_inputs(body.input), "input")
    if isinstance(inputs[0], list):
        _warn_of_foreign_ids(inputs[0], context)
    if body.encoding_format == "float" and body.embed_dtype != "float32":
        raise invalid("embed_dtype", 'embed_dtype needs encoding_format to be "base64".')
    processor, (plan, options) = context.processor, context.plan(body, body.dimensions)
    encoding = context.encoding(
        processor.sequences_to_embed(inputs, [plan] * len(inputs), options, body.prompt_name, "input")
    )
    dtype = (">" if body.endianness == "big" else "<") + _BASE64_DTYPES[body.embed_dtype]

    def items(start: int) -> list[dict[str, Any]]:
        vectors = processor.embedding(encoding.rows[start : start + _ROWS_AT_ONCE], plan)
        if body.encoding_format == "float":
            values = vectors.tolist()
        else:
            values = [base64.b64encode(each.astype(dtype).tobytes()).decode() for each in vectors]
        return [
            {"index": at, "object": "embedding", "embedding": each} for at, each in enumerate(values, start)
        ]

    starts = range(0, len(inputs), _ROWS_AT_ONCE)
    return PoolingReply(encoding, context.response(encoding, "data", map(items, starts)))


def _scoring(
    body: PoolingBody, context: PoolingContext, queries: list[str], documents: list[str]
) -> tuple[Encoding, Iterator[float]]:
    """Return the encoding, and the scores that can be read once it has its rows."""
    _check_inputs(queries, "queries")
    _check_inputs(documents, "documents")
    processor, (plan, options) = context.processor, context.plan(body)
    plans = [plan] * len(documents)
    encoding = context.encoding(processor.sequences_to_score(queries, documents, plans, options))
    return encoding, processor.scores(encoding.rows, plans)


def prepare_score(body: ScoreBody, context: PoolingContext) -> PoolingReply:
    encoding, scores = _scoring(body, context, _as_list(body.queries), _as_list(body.documents))
    items = ([{"index": index, "object": "score", "score": score}] for index, score in enumerate(scores))
    return PoolingReply(encoding, context.response(encoding, "data", items))


def prepare_rerank(body: RerankBody, context: PoolingContext) -> PoolingReply:
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    encoding, scores = _scoring(body, context, [body.query], texts)

    def results() -> Iterator[list[dict[str, Any]]]:
        """Yield the best first. Of equal scores, the earlier document goes first."""
        for index, score in sorted(enumerate(scores), key=lambda pair: -pair[1])[: body.top_n or None]:
            document = {"document": {"text": texts[index]}} if body.return_documents else {}
            yield [{"index": index, **document, "relevance_score": score}]

    return PoolingReply(encoding, context.response(encoding, "results", results()))
