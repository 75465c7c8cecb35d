"""The gateway's flags."""

import json
from dataclasses import dataclass
from typing import Any, get_args

from baton_gateway.parsers.formats import REASONING_FORMATS, TOOL_FORMATS, names_of
from baton_wire.messages import LogprobsMode
from baton_wire.settings import byte_size, json_object, setting, whole_number


def _origins(text: str) -> tuple[str, ...]:
    try:
        origins = json.loads(text)
    except ValueError:
        origins = None
    if not (isinstance(origins, list) and all(isinstance(origin, str) for origin in origins)):
        raise ValueError(f'expected a JSON list such as ["http://localhost:3000"] or ["*"], got {text!r}')
    return tuple(origin.rstrip("/") for origin in origins)


def _count_or_all(text: str) -> int:
    return -1 if text.strip() == "-1" else whole_number(0)(text)


@dataclass(frozen=True)
class GatewaySettings:
    host: str = setting("127.0.0.1", "address to serve HTTP on; 0.0.0.0 admits other hosts")
    port: int = setting(8000, "port to serve HTTP on", parse=whole_number(1, 65535))
    served_model_name: str | None = setting(None, "the model's name in the API (default: MODEL as typed)")
    api_key: str | None = setting(None, "require this bearer token everywhere but on /health", secret=True)
    allowed_origins: tuple[str, ...] = setting(
        (), 'a JSON list of the origins whose pages may call the API; "*" is any', parse=_origins
    )
    require_fingerprint: str | None = setting(None, "serve only with this system_fingerprint")
    chat_template: str | None = setting(None, "a Jinja chat template, or its file (default: the model's)")
    default_chat_template_kwargs: dict[str, Any] | None = setting(
        None,
        "a JSON object of variables for the chat template, unless a request sets them",
        parse=json_object,
    )
    split_special_tokens: bool = setting(True, "keep a special token's text in a message or a tool as text")
    tool_call_parser: str | None = setting(
        None,
        "format of the model's tool calls (default: picked from the chat template)",
        choices=names_of(TOOL_FORMATS),
    )
    reasoning_parser: str | None = setting(
        None,
        "format of the model's reasoning (default: picked from the chat template)",
        choices=names_of(REASONING_FORMATS),
    )
    enable_auto_tool_choice: bool = setting(True, "let the model decide whether to call a tool")
    logprobs_mode: LogprobsMode = setting(
        "raw_logprobs",
        "what is reported as logprobs: processed is after penalties, temperature and filters",
        choices=get_args(LogprobsMode),
    )
    max_logprobs: int = setting(20, "most alternatives to a token; -1 is the vocabulary", parse=_count_or_all)
    max_concurrent_choices: int = setting(
        4096, "choices running or queued at once; further requests get a 429", parse=whole_number(1)
    )
    max_body_size: int = setting(16 * 2**20, "largest request body, such as 16MiB", parse=byte_size)
    worker_wait: int = setting(
        30, "seconds that a request waits for a decode worker before a 503", parse=whole_number(0, 86_400)
    )
    drain_timeout: int = setting(
        30, "seconds that running requests get to finish after SIGTERM", parse=whole_number(0, 86_400)
    )
