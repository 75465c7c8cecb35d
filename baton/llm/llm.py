"""`LLM`: a model in this process, with vLLM's interface and the answers of Baton's server.

This file has the public signatures. A `Generator` or a `Pooler` does the work, by the kind of the model.
"""

import numbers
import os
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar

from baton.inputs import PromptType
from baton.llm.engine_args import EngineArgs, parse_keywords
from baton.llm.generator import GenerationCall, Generator, LoRARequests, Params
from baton.llm.pooler import Pooler, PoolingCall, load_pooler
from baton.llm.progress import ProgressBar
from baton.llm.validation import as_value_error
from baton.outputs import EmbeddingRequestOutput, RequestOutput, ScoringRequestOutput
from baton.pooling_params import PoolingParams
from baton.sampling_params import SamplingParams
from baton.serve.command import DEFAULT_MODEL

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Messages = Sequence[Mapping[str, Any]]

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _clearing_traceback(method: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keep the `LLM` out of tracebacks. A notebook keeps the last one, so `del llm` would free nothing."""

    @wraps(method)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            del args
            raise

    return call


class LLM:
    def __init__(
        self, model: str | os.PathLike[str] | None = None, *, seed: int | None = None, **settings: Any
    ) -> None:
        """Load a hub id, a folder or a GGUF file. `settings` are the flags of `baton serve`, as keywords.

        `seed` decides the seeds of all later requests that have none, and so makes a script repeatable.
        """
        name = DEFAULT_MODEL if model is None else os.fspath(model)
        if not isinstance(seed, numbers.Integral | None):
            raise ValueError(f"seed must be a whole number, but it is {seed!r}.")
        with as_value_error():
            arguments = parse_keywords(name, settings)
            pooler = load_pooler(name, arguments)
            self._runner = pooler or Generator(name, arguments, None if seed is None else int(seed))
        self._tokenizer = cache(partial(_transformers_tokenizer, self._runner.folder))

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLM":
        return cls(**vars(engine_args))

    @_clearing_traceback
    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: ProgressBar = True,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt, and return the results in the prompts' order.

        `sampling_params` and `lora_request` are one for all the prompts, or one for each. Prompts start in
        the order of their `priority`, lowest first.
        """
        call = GenerationCall(sampling_params, lora_request, tokenization_kwargs, use_tqdm)
        return self._generator("generate").generate(_listed_prompts(prompts, "prompts"), call, priority)

    @_clearing_traceback
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: ProgressBar = True,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: object = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list. Tool calls and reasoning stay in the text."""
        if mm_processor_kwargs:
            raise ValueError(
                "mm_processor_kwargs is part of the fingerprint, so give it to LLM(...) instead."
            )
        if chat_template_content_format not in ("auto", "string"):
            raise ValueError(
                "chat_template_content_format must be auto or string: Baton finds what the template takes."
            )
        fields = {
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            # True is also the default, so it gives way to `continue_final_message`.
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
        }
        call = GenerationCall(sampling_params, lora_request, tokenization_kwargs, use_tqdm)
        return self._generator("chat").chat(_listed(messages, "messages"), call, chat_template, fields)

    @_clearing_traceback
    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        prompt_name: str | None = None,
        use_tqdm: ProgressBar = True,
        lora_request: object = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Embed each prompt. `prompt_name` picks one of the model's own prefixes, such as "query"."""
        _refuse_adapter(lora_request)
        call = PoolingCall(pooling_params, truncate_prompt_tokens, tokenization_kwargs, use_tqdm)
        return self._pooler("embed").embed(_listed_prompts(prompts, "prompts"), call, prompt_name)

    @_clearing_traceback
    def score(
        self,
        queries: PromptType | Sequence[PromptType],
        documents: PromptType | Sequence[PromptType],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        chat_template: str | None = None,
        use_tqdm: ProgressBar = True,
        lora_request: object = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score each document against its query, or against the only one. An embedder compares vectors."""
        _refuse_adapter(lora_request)
        call = PoolingCall(pooling_params, truncate_prompt_tokens, tokenization_kwargs, use_tqdm)
        sides = _listed_prompts(queries, "queries"), _listed_prompts(documents, "documents")
        return self._pooler("score").score(*sides, call, chat_template)

    def beam_search(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            "Baton does not support beam_search. SamplingParams(n=...) samples several."
        )

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the defaults of the model's generation_config.json, which a call without any uses."""
        return self._generator("sample").default_sampling_params()

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Return the model's tokenizer as transformers loads it. Changing it does not change this LLM."""
        return self._tokenizer()

    def reset_prefix_cache(self) -> bool:
        """Empty the prefix cache, on disk too, before any later call starts."""
        if isinstance(self._runner, Generator):  # a pooler has no cache
            self._runner.reset_prefix_cache()
        return True

    def _generator(self, method: str) -> Generator:
        if not isinstance(self._runner, Generator):
            raise self._runner.wrong_method_error(method)
        return self._runner

    def _pooler(self, method: str) -> Pooler:
        if not isinstance(self._runner, Pooler):
            raise self._runner.wrong_method_error(method)
        return self._runner


def _refuse_adapter(lora_request: object) -> None:
    if lora_request:
        raise ValueError("Embedders and rerankers take no adapters. Leave lora_request out.")


def _listed(given: object, name: str) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise ValueError(f"{name} must be a list, but it is of type {type(given).__name__}.")
    return list(given)


def _listed_prompts(given: object, name: str) -> list[Any]:
    """Return one prompt or several as a list. A list of integers is one prompt."""
    listed = [given] if isinstance(given, str | Mapping) else _listed(given, name)
    return [listed] if listed and isinstance(listed[0], numbers.Integral) else listed


def _transformers_tokenizer(folder: Path) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer  # which imports torch

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
