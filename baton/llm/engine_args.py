"""The keywords of `LLM`. They are read as the flags of `baton serve`, so each setting is declared once."""

import argparse
import json
import logging
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from baton.flags import add_flags, flags_of
from baton.llm.validation import with_keywords
from baton.serve.command import SERVE_GROUPS
from baton.serve.encoders import EFFECTIVE_SETTINGS
from baton.vllm.command_line import translate
from baton.vllm.tables import IGNORED_SWITCHES

logger = logging.getLogger(__name__)

# Settings of the HTTP server, its several workers and its log. None of them can change an answer.
_SERVER_ONLY = frozenset({
    "allowed_hosts", "allowed_origins", "api_key", "decode_workers", "drain_timeout", "host",
    "local_prefill_tokens", "log_format", "log_level", "max_body_size", "max_concurrent_choices",
    "metrics_key", "on_mismatch", "otlp_traces_endpoint", "port", "prefill_workers",
    "served_model_name", "transport_secret", "worker_wait",
    "allow_runtime_updates", "lora_modules", "return_sampling_mask",
})  # fmt: skip
# vLLM's keywords for what Baton lacks, each with the value that asks for nothing.
_SWITCHED_OFF = MappingProxyType({
    "cpu_offload_gb": 0, "enable_prompt_embeds": False, "enable_sleep_mode": False,
    "skip_tokenizer_init": False,
})  # fmt: skip
# What vLLM's older keyword `task` stands for.
_TASKS = MappingProxyType({
    "auto": {}, "generate": {"runner": "generate"}, "embed": {"convert": "embed"},
    "embedding": {"convert": "embed"}, "score": {"runner": "pooling"},
})  # fmt: skip


class EngineArgs(argparse.Namespace):
    """The keywords of `LLM` as an object, for scripts that take them from their command line."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parser.add_argument("--model", help="a hub id, a folder or a GGUF file")
        parser.add_argument("--seed", type=int, help="makes the whole script repeatable")
        parser.add_argument("--trust-remote-code", action="store_true", help="has no effect")
        for flag in flags_of(*SERVE_GROUPS):
            if flag.field not in _SERVER_ONLY:
                action: Any = argparse.BooleanOptionalAction if flag.is_switch else "store"
                parser.add_argument(flag.name, action=action, help=flag.help.replace("%", "%%"))
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> "EngineArgs":
        """Pick out the arguments that `add_cli_args` added."""
        own = vars(cls.add_cli_args(argparse.ArgumentParser()).parse_args([]))
        return cls(**{name: value for name, value in vars(args).items() if name in own})


def parse_keywords(model: str, keywords: Mapping[str, Any]) -> argparse.Namespace:
    """Return the keywords as parsed flags, and warn of each that has no effect."""
    flags = list(flags_of(*SERVE_GROUPS))
    switches = {flag.name for flag in flags if flag.is_switch}
    neutral = {**_SWITCHED_OFF, "tokenizer": model, "tokenizer_revision": keywords.get("revision")}
    words = []
    for name, value in _without_task(keywords).items():
        flag = "--" + name.replace("_", "-")
        if value is None or (name in neutral and str(value) == str(neutral[name])):
            continue
        if flag in IGNORED_SWITCHES:
            words += [flag] if value else []
        elif flag in switches:
            if value not in (True, False):
                raise ValueError(f"{name} must be True or False, but it is {value!r}.")
            words.append(flag if value else f"--no-{flag[2:]}")
        else:
            words.append(f"{flag}={_as_text(name, value)}")
    words, notices = translate(words, flags, ())
    parser = argparse.ArgumentParser()
    add_flags(parser, "settings", *SERVE_GROUPS)
    arguments = parser.parse_args(words)
    unused = sorted(name for name in _SERVER_ONLY if getattr(arguments, name) is not None)
    for notice in (*notices, *(f"{name} has no effect: LLM runs no server." for name in unused)):
        logger.warning("%s", with_keywords(notice))
    return arguments


def idle_on_encoder(arguments: argparse.Namespace) -> list[str]:
    """Name the given keywords that only a language model would use."""
    fields = {flag.field for flag in flags_of(*SERVE_GROUPS)} - EFFECTIVE_SETTINGS - _SERVER_ONLY
    return sorted(name for name in fields if getattr(arguments, name) is not None)


def _without_task(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Replace `task` by the `runner` or `convert` that it stands for, unless that is given too."""
    rest = dict(keywords)
    if (task := rest.pop("task", None) or "auto") not in tuple(_TASKS):
        raise ValueError(f"task must be one of {', '.join(_TASKS)}, but it is {task!r}.")
    return rest | {name: value for name, value in _TASKS[task].items() if rest.get(name) in (None, "auto")}


def _as_text(name: str, value: object) -> str:
    if isinstance(value, Mapping | list | tuple):
        return json.dumps(dict(value) if isinstance(value, Mapping) else value, default=str)
    return str(value).removeprefix("torch.") if name.endswith("dtype") else str(value)
