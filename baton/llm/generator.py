"""Loads a language model, and runs the calls of `LLM.generate` and `LLM.chat`."""

import argparse
import random
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from queue import Empty
from typing import Any, NamedTuple

from baton.flags import forward_flags, read
from baton.llm.adapter_cache import AdapterCache
from baton.llm.call import OfflineCall
from baton.llm.engine_thread import EngineThread
from baton.llm.planning import CallPlanner, PlannedPrompt, PlannedRequest
from baton.llm.progress import ProgressBar, progress_bar
from baton.llm.validation import as_value_error, check_chat_template, check_fingerprint
from baton.lora.request import LoRARequest
from baton.outputs import RequestOutput
from baton.sampling_params import SamplingParams
from baton.serve import fine_tune, ranks, services
from baton_config.settings import TransportSettings
from baton_decode.settings import DecodeSettings
from baton_engine.engine import Engine
from baton_engine.loading import devices, loader, preflight
from baton_engine.settings import EngineSettings
from baton_gateway.model import ServedModel, load_model
from baton_gateway.settings import GatewaySettings
from baton_wire.messages import Reset

_PROGRESS_SECONDS = 0.2
_MODEL_DEFAULTS = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
)  # fmt: skip

Params = SamplingParams | Sequence[SamplingParams] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


class GenerationCall(NamedTuple):
    """The arguments that `LLM.generate` and `LLM.chat` share."""

    sampling_params: Params
    lora_request: LoRARequests
    tokenization_kwargs: Mapping[str, Any] | None
    use_tqdm: ProgressBar


class Generator:
    """Its engine's thread, and any other ranks, end when the last reference to it is dropped."""

    def __init__(self, name: str, arguments: argparse.Namespace, seed: int | None) -> None:
        """`arguments` are the keywords of `LLM`, parsed as flags."""
        arguments.workers_per_host = read(EngineSettings, arguments).workers_per_host or 1
        engine, gateway = fine_tune.engine_settings(arguments), read(GatewaySettings, arguments)
        if engine.nnodes > 1:
            raise ValueError("nnodes must be 1: LLM runs on one machine. `baton serve` can use several.")
        ranks.check(engine, read(TransportSettings, arguments))
        cards, speculation = devices.worker_cards(engine), read(DecodeSettings, arguments).speculation
        folder, draft = services.download(name, engine, cards, speculation, gateway)
        engine = replace(engine, backend=preflight.check(folder, engine, cards, draft))
        flags, _ = forward_flags(arguments, EngineSettings, TransportSettings)

        def load(cleanup: ExitStack) -> Engine:
            joined = ranks.join(engine, ["decode", str(folder), *flags], cleanup)
            return loader.load(folder, *joined, draft=draft)

        self.name = name
        self.folder = folder
        self._seeds = random.Random(seed)
        self._request_ids = map(str, count())
        self._model_with = lru_cache(4)(partial(_model_with_template, folder, name, gateway))
        self._model = self._model_with(None)
        devices.release_memory()  # an earlier LLM may be garbage that still holds the GPU
        self._thread = EngineThread(folder, load)
        close = weakref.finalize(self, self._thread.close)
        try:
            self._facts = self._thread.facts.result()
            self._adapters = AdapterCache(self._facts.adapter_layout, engine)
            check_fingerprint(gateway, self._model.system_fingerprint(self._facts.fingerprint))
        except BaseException:
            close()  # a notebook keeps the traceback, and with it this object
            raise

    def wrong_method_error(self, method: str) -> ValueError:
        return ValueError(
            f"{self.name} is loaded to generate, so it cannot {method}. Load an embedder or a reranker, "
            "or pass runner='pooling' to LLM."
        )

    def default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**{name: getattr(self._model.defaults, name) for name in _MODEL_DEFAULTS})

    def reset_prefix_cache(self) -> None:
        self._thread.submit(Reset())

    def generate(
        self, prompts: Sequence[Any], call: GenerationCall, priority: Sequence[int] | None
    ) -> list[RequestOutput]:
        if priority is not None and len(priority) != len(prompts):
            raise ValueError(
                f"priority has {len(priority):,} entries, but there are {len(prompts):,} prompts."
            )
        planner, planned = self._planner(self._model, call), []
        for index, request in enumerate(self._requests(planner, call, len(prompts))):
            with as_value_error(f"prompts[{index}]"):
                planned.append(planner.completion(prompts[index], request))
        return self._run(planned, call.use_tqdm, priority)

    def chat(
        self,
        messages: Sequence[Any],
        call: GenerationCall,
        chat_template: str | None,
        fields: Mapping[str, Any],
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list. `fields` are the other fields of a chat request."""
        is_batch = not messages or isinstance(messages[0], list | tuple)
        conversations = messages if is_batch else [messages]
        with as_value_error():
            check_chat_template(chat_template)
            model = self._model if chat_template is None else self._model_with(chat_template)
        planner, planned = self._planner(model, call), []
        for index, request in enumerate(self._requests(planner, call, len(conversations))):
            with as_value_error(f"Conversation {index}" if is_batch else ""):
                planned.append(planner.chat({**fields, "messages": conversations[index]}, request))
        return self._run(planned, call.use_tqdm)

    def _planner(self, model: ServedModel, call: GenerationCall) -> CallPlanner:
        draw_seed = partial(self._seeds.getrandbits, 53)  # as the server draws one
        return CallPlanner(
            model, self._facts.capacity, self._facts.fingerprint, draw_seed, call.tokenization_kwargs
        )

    def _requests(self, planner: CallPlanner, call: GenerationCall, num_prompts: int) -> list[PlannedRequest]:
        """Return the request of each prompt."""
        params: Any = self.default_sampling_params() if call.sampling_params is None else call.sampling_params
        is_shared = not isinstance(params, list | tuple)
        listed = [params] * num_prompts if is_shared else params
        if len(listed) != num_prompts:
            raise ValueError(f"sampling_params has {len(listed):,} entries for {num_prompts:,} prompts.")
        with as_value_error("lora_request"):
            adapters = self._adapters.for_prompts(call.lora_request, num_prompts)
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
        bar, started = progress_bar(use_tqdm, len(prompts)), time.monotonic()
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


def _model_with_template(
    folder: Path, name: str, settings: GatewaySettings, template: str | None
) -> ServedModel:
    """Load the tokenizer and the chat template. Another template gives another fingerprint."""
    return load_model(
        folder, name, settings if template is None else replace(settings, chat_template=template)
    )
