"""Checks Python arguments with the server's own readers, and words their errors for a Python caller."""

import dataclasses
import json
import numbers
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from baton_config.settings import StartupError
from baton_gateway.api.body import B, BodyReader
from baton_gateway.api.fingerprints import without_date
from baton_gateway.api.openai.completions import CompletionBody
from baton_gateway.errors import ApiError
from baton_gateway.settings import GatewaySettings


def with_keywords(message: str) -> str:
    """Rewrite the flags in a message as keywords: `--max-model-len` becomes `max_model_len`."""

    def keyword(flag: re.Match[str]) -> str:
        return flag[2].replace("-", "_") + ("=False" if flag[1] else "")

    return re.sub(r"(?<![\w-])--(?!help)(no-)?([a-z][a-z0-9-]*)", keyword, message)


@contextmanager
def as_value_error(argument: str = "") -> Iterator[None]:
    """Raise the server's refusals as `ValueError`, with the name of the argument that was being read."""
    try:
        yield
    except (ApiError, StartupError, ValueError) as error:
        message = with_keywords(str(error)).replace(" on this route", "")
        raise ValueError(f"{argument}: {message}" if argument else message) from None


def check_fingerprint(settings: GatewaySettings, own: str) -> None:
    if (required := without_date(settings.require_fingerprint)) not in (None, own):
        raise ValueError(f"require_fingerprint is {required}, but this LLM gives {own}.")


def check_chat_template(given: object) -> None:
    if not isinstance(given, str | None):
        raise ValueError("chat_template must be a Jinja template or its file's path, as a str.")


def read_tokenization(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the entries of `tokenization_kwargs` that are set."""
    given = given or {}
    if unknown := given.keys() - {"add_special_tokens", "truncate_prompt_tokens"}:
        raise ValueError(f"Baton does not support {min(unknown)} in tokenization_kwargs. Leave it out.")
    return {name: value for name, value in given.items() if value is not None}


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def _plain(value: Any) -> Any:
    """Convert what JSON has no form for: numpy's and torch's values, pydantic's models and dataclasses."""
    for method in ("tolist", "model_dump"):
        if hasattr(value, method):
            return getattr(value, method)()
    if dataclasses.is_dataclass(value):
        return _fields(value)
    raise TypeError(f"Baton cannot take a value of type {type(value).__name__}")


_to_json = json.JSONEncoder(allow_nan=False, default=_plain).encode


def read_body(kind: type[B], fields: Mapping[str, Any]) -> B:
    """Read the fields as the server would read them from a request."""
    members = []
    for name, value in fields.items():
        try:
            members += [] if value is None else [f'"{name}":{_to_json(value)}']
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"Invalid {name}: {error}.") from None
    with as_value_error():
        return BodyReader().read(f"{{{','.join(members)}}}".encode(), None, kind)


def sampling_body(params: Any, **more: Any) -> CompletionBody:
    """Check a `SamplingParams`, and return it as the body of a request that has no prompt yet."""
    fields = _fields(params) | more
    n, detokenize = fields.pop("n"), fields.pop("detokenize")  # the server's limit on `n` is not needed here
    del fields["spaces_between_special_tokens"]
    if not isinstance(n, numbers.Integral) or n < 1:
        raise ValueError(f"n must be a whole number of at least 1, but it is {n!r}.")
    if isinstance(bias := fields["logit_bias"], Mapping):
        fields["logit_bias"] = {str(token): value for token, value in bias.items()}
    if fields["max_tokens"] is None:
        fields["max_tokens"] = -1
    body = read_body(CompletionBody, fields | {"prompt": ""})
    if body.stops and not detokenize:
        raise ValueError("stop needs the text, so it cannot be combined with detokenize=False.")
    if body.max_tokens == 0 and body.prompt_logprobs is None:
        raise ValueError("max_tokens must be at least 1, unless prompt_logprobs is set.")
    with as_value_error():
        if body.constraint(None) is None and params.structured_outputs is not None:
            raise ValueError("structured_outputs needs one of json, regex, choice, grammar and json_object.")
    return body
