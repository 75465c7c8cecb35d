"""The gateway's flags."""

import json
import re
from dataclasses import dataclass
from typing import Any, get_args
from urllib.parse import urlsplit

from baton_config.settings import StartupError, byte_size, json_object, setting, whole_number
from baton_gateway.parsers.formats import REASONING_FORMATS, TOOL_FORMATS, names_of
from baton_gateway.text.image_marks import MAX_MARKS
from baton_wire.messages import LogprobsMode

_DEFAULT_MAX_IMAGES = 256


def _json_strings(text: str) -> list[str] | None:
    try:
        values = json.loads(text)
    except ValueError:
        return None
    return values if isinstance(values, list) and all(isinstance(value, str) for value in values) else None


def _parse_list(text: str) -> list[str]:
    """Read a JSON list, or values that are separated by commas."""
    values = _json_strings(text)
    return [value.strip() for value in (text.split(",") if values is None else values) if value.strip()]


def api_keys(text: str) -> tuple[str, ...]:
    """Read one key, which may hold any character, or a JSON list of keys. No error quotes a key."""
    keys = _json_strings(text)
    if keys is None:
        keys = [text]
    if not (keys and all(key.strip() for key in keys)):
        raise ValueError("a key is empty")
    return tuple(keys)


def _names(text: str) -> tuple[str, ...]:
    """Read one name, or a JSON list of names."""
    names = _json_strings(text)
    return tuple(filter(None, [text] if names is None else names))


def _lora_modules(text: str) -> tuple[str, ...]:
    """Read `NAME=PATH`, vLLM's `{"name": ..., "path": ...}`, or a JSON list of either, as `NAME=PATH`."""
    given = json.loads(text) if text.lstrip().startswith(("[", "{")) else text
    modules = []
    for module in given if isinstance(given, list) else [given]:
        if isinstance(module, dict) and module.keys() - {"base_model_name"} == {"name", "path"}:
            module = f"{module['name']}={module['path']}"
        if not (isinstance(module, str) and re.fullmatch("[^=]+=.+", module)):
            raise ValueError(f"expected NAME=PATH, got {module!r}")
        modules.append(module)
    return tuple(modules)


def _origins(text: str) -> tuple[str, ...]:
    origins = tuple(origin.rstrip("/").lower() for origin in _parse_list(text))
    for origin in origins:
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
            raise ValueError(f"expected an origin such as http://localhost:3000, or *, got {origin!r}")
    return origins


def _host_names(text: str) -> tuple[str, ...]:
    names = []
    for given in _parse_list(text):
        if not (match := re.fullmatch(r"([a-z0-9_*.-]+)(:[0-9]+)?", given.lower())):
            raise ValueError(f"expected a host name such as llm.example.com, or *, got {given!r}")
        names.append(match[1].removesuffix("."))
    return tuple(names)


def _traces_url(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 4317:
        raise ValueError(
            "Baton sends OTLP over HTTP and not gRPC, so give a URL such as http://collector:4318"
        )
    return text if url.path.strip("/") else url._replace(path="/v1/traces").geturl()


def _media_domains(text: str) -> tuple[str, ...]:
    domains = tuple(domain.lower().removesuffix(".") for domain in _parse_list(text))
    for domain in domains:
        if not re.fullmatch(r"((\*\.)?[a-z0-9_][a-z0-9_.-]*|\[[0-9a-f:]+\])(:[0-9]+)?", domain):
            raise ValueError(f"expected a host such as images.example.com or *.example.com, got {domain!r}")
    return domains


def _image_limit(text: str) -> int:
    """Read a number, or vLLM's `{"image": 4}` or `image=4`. Baton meets any limit on video and audio."""
    is_json = text.lstrip().startswith("{")
    limits = json_object(text) if is_json else dict(re.findall(r"(\w+)=([^,]*)", text)) or {"image": text}
    if unknown := limits.keys() - {"image", "video", "audio"}:
        raise ValueError(f'expected a limit such as {{"image": 4}}, got one for {min(unknown)!r}')
    limit = limits.get("image", _DEFAULT_MAX_IMAGES)
    if isinstance(limit, dict):  # its width and height are only hints for vLLM's memory profiling
        limit = limit.get("count", _DEFAULT_MAX_IMAGES)
    return whole_number(0, MAX_MARKS)(str(limit))


def _count_or_all(text: str) -> int:
    return -1 if text.strip() == "-1" else whole_number(0)(text)


@dataclass(frozen=True)
class GatewaySettings:
    host: str = setting("127.0.0.1", "address to serve HTTP on; 0.0.0.0 admits other hosts")
    port: int = setting(8000, "port to serve HTTP on", parse=whole_number(1, 65535))
    served_model_name: tuple[str, ...] = setting(
        (), "the model's names in the API; responses carry the first (default: MODEL as typed)", parse=_names
    )
    lora_modules: tuple[str, ...] = setting(
        (), "LoRA adapters as NAME=PATH, where PATH is a folder or a hub id", parse=_lora_modules
    )
    api_key: tuple[str, ...] = setting(
        (),
        "require one of these bearer tokens everywhere but on /health; each is a tenant with its own cache",
        parse=api_keys,
        secret=True,
    )
    metrics_key: tuple[str, ...] = setting(
        (), "a bearer token that opens only /metrics, where --api-key is set", parse=api_keys, secret=True
    )
    allowed_origins: tuple[str, ...] = setting(
        (), "the origins whose pages may call the API; * is any", parse=_origins
    )
    allowed_hosts: tuple[str, ...] = setting(
        (), "names to answer to besides localhost, such as a proxy's; * is any", parse=_host_names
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
    return_sampling_mask: bool = setting(
        False, "on /inference/v1/generate, list the tokens that each was sampled among"
    )
    max_concurrent_choices: int = setting(
        4096, "choices running or queued at once; further requests get a 429", parse=whole_number(1)
    )
    max_body_size: int = setting(16 * 2**20, "largest request body, such as 16MiB", parse=byte_size)
    allowed_media_domains: tuple[str, ...] = setting(
        (), "hosts from which the URLs of images are fetched (default: none)", parse=_media_domains
    )
    limit_mm_per_prompt: int = setting(
        _DEFAULT_MAX_IMAGES, 'most images in one prompt, as 4 or {"image": 4}', parse=_image_limit
    )
    language_model_only: bool = setting(False, "take no images, even if the model can see them")
    mm_processor_kwargs: dict[str, Any] | None = setting(
        None,
        "a JSON object that overrides the image processor's settings, such as max_pixels",
        parse=json_object,
    )
    worker_wait: int = setting(
        30, "seconds that a request waits for a decode worker before a 503", parse=whole_number(0, 86_400)
    )
    otlp_traces_endpoint: str | None = setting(
        None, "send OpenTelemetry traces to this OTLP/HTTP collector", parse=_traces_url
    )
    drain_timeout: int = setting(
        30, "seconds that running requests get to finish after SIGTERM", parse=whole_number(0, 86_400)
    )

    def __post_init__(self) -> None:
        if self.return_sampling_mask and not self.logprobs_mode.startswith("processed"):
            raise StartupError("--return-sampling-mask needs --logprobs-mode processed_logprobs.")
        if len(self.adapter_paths) < len(set(self.lora_modules)):
            raise StartupError("--lora-modules gives one name to two adapters. Give each its own.")

    @property
    def adapter_paths(self) -> dict[str, str]:
        return {name: path for name, _, path in (module.partition("=") for module in self.lora_modules)}
