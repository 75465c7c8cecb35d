"""`LLM`: a model in this process, with vLLM's interface and the answers of Baton's server."""

import numbers
import os
import random
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, lru_cache, partial, wraps
from itertools import count
from pathlib import Path
from queue import Empty
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar

from tqdm.auto import tqdm

from baton.flags import forward_flags, read
from baton.inputs import PromptType
from baton.llm.adapter_cache import AdapterCache
from baton.llm.call import OfflineCall
from baton.llm.engine_args import EngineArgs, parse_keywords
from baton.llm.engine_thread import EngineThread
from baton.llm.planning import CallPlanner, PlannedPrompt, PlannedRequest
from baton.llm.pooling.loading import PoolingKeywords, load_pooler
from baton.llm.pooling.pooler import Pooler, PoolingCall
from baton.llm.validation import as_value_error
from baton.lora.request import LoRARequest
from baton.outputs import EmbeddingRequestOutput, RequestOutput, ScoringRequestOutput
from baton.pooling_params import PoolingParams
from baton.sampling_params import SamplingParams
from baton.serve import ranks, services
from baton.serve.command import DEFAULT_MODEL
from baton_config.settings import TransportSettings
from baton_decode.settings import DecodeSettings
from baton_engine.engine import Engine
from baton_engine.loading import devices, loader, preflight
from baton_engine.settings import EngineSettings, LoraSettings
from baton_gateway.api.fingerprints import without_date
from baton_gateway.model import ServedModel, load_model
from baton_gateway.settings import GatewaySettings
from baton_wire.messages import Reset

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROGRESS_SECONDS = 0.2
_MODEL_DEFAULTS = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
)  # fmt: skip

Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
ProgressBar = bool | Callable[..., Any]  # or what makes one, given tqdm's arguments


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
        self._seeds = random.Random(None if seed is None else int(seed))
        self._request_ids = map(str, count())
        with as_value_error():
            pooling = PoolingKeywords.pop_from(settings)
            arguments = parse_keywords(name, settings)
            self._pooler = load_pooler(name, arguments, pooling)
            if self._pooler:
                self._tokenizer = cache(partial(_transformers_tokenizer, self._pooler.folder))
                return
            engine, gateway = read(EngineSettings, arguments), read(GatewaySettings, arguments)
            if engine.nnodes > 1:
                raise ValueError("nnodes must be 1: LLM runs on one machine. `baton serve` can use several.")
            ranks.check(engine, read(TransportSettings, arguments))
            arguments.workers_per_host = engine.workers_per_host or 1  # the other ranks read it there
            lora = read(LoraSettings, arguments)
            engine = replace(engine, workers_per_host=arguments.workers_per_host, lora=lora)
            cards = devices.worker_cards(engine)
            folder, draft = services.download(
                name, engine, cards, read(DecodeSettings, arguments).speculation, gateway
            )
            engine = replace(engine, backend=preflight.check(folder, engine, cards, draft))
            self._model_with = lru_cache(4)(partial(_model_with_template, folder, name, gateway))
            self._model = self._model_with(None)
            self._tokenizer = cache(partial(_transformers_tokenizer, folder))
            flags, _ = forward_flags(arguments, EngineSettings, TransportSettings)

            def load(cleanup: ExitStack) -> Engine:
                joined = ranks.join(engine, ["decode", str(folder), *flags], cleanup)
                return loader.load(folder, *joined, draft=draft)

            devices.release_memory()  # an earlier LLM may be garbage that still holds the GPU
            self._thread = EngineThread(folder, load)
            close = weakref.finalize(self, self._thread.close)
            try:
                self._facts = self._thread.facts.result()
                self._adapters = AdapterCache(self._facts.adapter_layout, engine)
                own = self._model.system_fingerprint(self._facts.fingerprint)
                if (required := without_date(gateway.require_fingerprint)) not in (None, own):
                    raise ValueError(f"require_fingerprint is {required}, but this LLM gives {own}.")
            except BaseException:
                close()  # a notebook keeps the traceback, and with it this object
                raise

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
        self._check_generates("generate")
        listed = _listed_prompts(prompts, "prompts")
        if priority is not None and len(priority) != len(listed):
            raise ValueError(
                f"priority has {len(priority):,} entries, but there are {len(listed):,} prompts."
            )
        planner = self._planner(self._model, tokenization_kwargs)
        planned = []
        for index, request in enumerate(self._requests(planner, sampling_params, lora_request, len(listed))):
            with as_value_error(f"prompts[{index}]"):
                planned.append(planner.completion(listed[index], request))
        return self._run(planned, use_tqdm, priority)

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
        self._check_generates("chat")
        if mm_processor_kwargs:
            raise ValueError(
                "mm_processor_kwargs is part of the fingerprint, so give it to LLM(...) instead."
            )
        if chat_template_content_format not in ("auto", "string"):
            raise ValueError(
                "chat_template_content_format must be auto or string: Baton finds what the template takes."
            )
        conversations = _listed(messages, "messages")
        is_batch = not conversations or isinstance(conversations[0], list | tuple)
        conversations = conversations if is_batch else [conversations]
        fields = {
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            # True is also the default, so it gives way to `continue_final_message`.
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
        }
        with as_value_error():
            if not isinstance(chat_template, str | None):
                raise ValueError("chat_template must be a Jinja template or its file's path, as a str.")
            model = self._model if chat_template is None else self._model_with(chat_template)
        planner = self._planner(model, tokenization_kwargs)
        planned = []
        requests = self._requests(planner, sampling_params, lora_request, len(conversations))
        for index, request in enumerate(requests):
            with as_value_error(f"Conversation {index}" if is_batch else ""):
                planned.append(planner.chat(fields | {"messages": conversations[index]}, request))
        return self._run(planned, use_tqdm)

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
        _refuse(lora_request=lora_request)
        bar = partial(_progress_bar, use_tqdm)
        call = PoolingCall(pooling_params, truncate_prompt_tokens, tokenization_kwargs, bar)
        return self._pooler_for("embed").embed(_listed_prompts(prompts, "prompts"), call, prompt_name)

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
        _refuse(lora_request=lora_request)
        bar = partial(_progress_bar, use_tqdm)
        call = PoolingCall(pooling_params, truncate_prompt_tokens, tokenization_kwargs, bar)
        sides = _listed_prompts(queries, "queries"), _listed_prompts(documents, "documents")
        return self._pooler_for("score").score(*sides, call, chat_template)

    def beam_search(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            "Baton does not support beam_search. SamplingParams(n=...) samples several."
        )

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the defaults of the model's generation_config.json, which a call without any uses."""
        self._check_generates("sample")
        return SamplingParams(**{name: getattr(self._model.defaults, name) for name in _MODEL_DEFAULTS})

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Return the model's tokenizer as transformers loads it. Changing it does not change this LLM."""
        return self._tokenizer()

    def reset_prefix_cache(self) -> bool:
        """Empty the prefix cache, on disk too, before any later call starts."""
        if not self._pooler:  # which has no cache
            self._thread.submit(Reset())
        return True

    def _check_generates(self, action: str) -> None:
        if self._pooler:
            raise self._pooler.wrong_method_error(action)

    def _pooler_for(self, action: str) -> Pooler:
        if not self._pooler:
            raise ValueError(
                f"{self._model.name} is loaded to generate, so it cannot {action}. Load an embedder or a "
                "reranker, or pass runner='pooling' to LLM."
            )
        return self._pooler

    def _planner(self, model: ServedModel, tokenization: Mapping[str, Any] | None) -> CallPlanner:
        draw_seed = partial(self._seeds.getrandbits, 53)  # as the server draws one
        return CallPlanner(
            model, self._facts.capacity, self._facts.fingerprint, draw_seed, tokenization or {}
        )

    def _requests(
        self, planner: CallPlanner, params: Params, lora_request: LoRARequests, num_prompts: int
    ) -> list[PlannedRequest]:
        """Return the request of each prompt."""
        is_shared = not isinstance(params, list | tuple)
        given: Any = self.get_default_sampling_params() if params is None else params
        listed = [given] * num_prompts if is_shared else given
        if len(listed) != num_prompts:
            raise ValueError(f"sampling_params has {len(listed):,} entries for {num_prompts:,} prompts.")
        with as_value_error("lora_request"):
            adapters = self._adapters.for_prompts(lora_request, num_prompts)
        requests = {}  # by identity, since a list often repeats a few objects
        for index, (own, adapter) in enumerate(zip(listed, adapters, strict=True)):
            if (id(own), adapter) not in requests:
                with as_value_error("sampling_params" if is_shared else f"sampling_params[{index}]"):
                    requests[id(own), adapter] = planner.request(own, adapter)
        return [requests[id(own), adapter] for own, adapter in zip(listed, adapters, strict=True)]

    def _run(
        self, prompts: list[PlannedPrompt], use_tqdm: ProgressBar, priority: Sequence[int] | None = None
    ) -> list[RequestOutput]:
        """Hand the prompts to the engine's thread, and wait. However the wait ends, their work ends too."""
        ids = [next(self._request_ids) for _ in prompts]
        order = sorted(range(len(prompts)), key=None if priority is None else priority.__getitem__)
        call = OfflineCall([(ids[index], prompts[index]) for index in order], self._model.tokenizer)
        outputs: dict[str, RequestOutput] = {}
        bar, started = _progress_bar(use_tqdm, len(prompts)), time.monotonic()
        try:
            self._thread.submit(call)
            while len(outputs) < len(prompts):
                self._thread.check()
                num_before = len(outputs)
                with suppress(Empty):
                    if isinstance(result := call.results.get(timeout=_PROGRESS_SECONDS), BaseException):
                        raise result
                    outputs[result.request_id] = result
                if bar is not None:
                    speed = call.num_generated_tokens / (time.monotonic() - started)
                    bar.set_postfix_str(f"output: {speed:,.1f} tokens/s", refresh=False)
                    bar.update(len(outputs) - num_before)
        finally:
            call.is_abandoned = True
            if bar is not None:
                bar.close()
        return [outputs[request_id] for request_id in ids]


def _progress_bar(use_tqdm: ProgressBar, total: int) -> Any:
    make = use_tqdm if callable(use_tqdm) else tqdm
    return make(total=total, desc="Processed prompts", dynamic_ncols=True, miniters=0) if use_tqdm else None


def _refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value:
            raise ValueError(f"Baton does not support {name}. Leave it out.")


def _listed(given: object, name: str) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise ValueError(f"{name} must be a list, but it is of type {type(given).__name__}.")
    return list(given)


def _listed_prompts(given: object, name: str) -> list[Any]:
    """Return one prompt or several as a list. A list of integers is one prompt."""
    listed = [given] if isinstance(given, str | Mapping) else _listed(given, name)
    return [listed] if listed and isinstance(listed[0], numbers.Integral) else listed


def _model_with_template(
    folder: Path, name: str, settings: GatewaySettings, template: str | None
) -> ServedModel:
    """Load the tokenizer and the chat template. Another template gives another fingerprint."""
    return load_model(
        folder, name, settings if template is None else replace(settings, chat_template=template)
    )


def _transformers_tokenizer(folder: Path) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer  # which imports torch

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
