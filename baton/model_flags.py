"""Divides a command line among its models, as in `CHAT EMBEDDER --for EMBEDDER --quantization int8`.

A flag or a variable that concerns one model applies to the first, so adding a model changes no answer of the
others. After `--for MODEL`, a flag applies to that one.
"""

import argparse
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from baton.flags import Flag, variable_of
from baton_config.settings import StartupError

FOR = "--for"

# These have one value for the whole server, wherever they are given.
_OF_SERVER = frozenset({
    "allow_runtime_updates", "allowed_hosts", "allowed_media_domains", "allowed_origins", "api_key",
    "drain_timeout", "host", "insecure_transport", "log_format", "log_level", "max_body_size",
    "max_concurrent_choices", "metrics_key", "otlp_traces_endpoint", "port", "transport_secret",
    "input_file", "output_file", "keep_fingerprint",
})  # fmt: skip
# These describe the machine, so every model takes them unless it is given its own.
_OF_HOST = frozenset({
    "backend", "cache_dir", "cpu_isa", "enforce_eager", "threads", "worker_wait", "workers_per_host",
})  # fmt: skip


def split_sections(words: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Return the words before the first `--for`, and the words for each model that one names."""
    rest = [part for word in words for part in (word.split("=", 1) if re.match(f"{FOR}=", word) else [word])]
    leading: list[str] = []
    sections: dict[str, list[str]] = {}
    current = leading
    while rest:
        if (word := rest.pop(0)) != FOR:
            current.append(word)
        elif rest and not rest[0].startswith("-"):
            current = sections.setdefault(rest.pop(0), [])
        else:
            raise StartupError(f"{FOR} needs a MODEL, and then the flags for that model.")
    return leading, sections


def check_names(models: Sequence[str], sections: Iterable[str]) -> None:
    for model in models:
        if models.count(model) > 1:
            raise StartupError(f"{model} is given twice. Give each MODEL once.")
    for model in sections:
        if model not in models:
            raise StartupError(f"{FOR} {model} names none of the models, which are: {', '.join(models)}.")


def combine(
    leading: argparse.Namespace, own: Sequence[argparse.Namespace], flags: Sequence[Flag]
) -> list[argparse.Namespace]:
    """Return each model's arguments, from those before any `--for` and its `own`, which are in order."""
    for_all = _given(leading, _OF_SERVER | _OF_HOST)
    for each in own:
        for_all |= _given(each, _OF_SERVER)
    first = vars(leading) | for_all | _given(own[0], vars(own[0]).keys() - _OF_SERVER - {"other_models"})
    hidden = {flag.variable for flag in flags if flag.field not in _OF_SERVER | _OF_HOST} & os.environ.keys()
    others = [
        vars(each) | for_all | _given(each, _OF_HOST) | {"hidden_variables": hidden} for each in own[1:]
    ]
    return [argparse.Namespace(**values) for values in (first, *others)]


def given_for_one_model(arguments: argparse.Namespace, flags: Iterable[Flag]) -> list[str]:
    """Name the flags and variables that are set, apart from those of the server and of the host."""
    return [
        flag.variable if getattr(arguments, flag.field) is None else flag.name
        for flag in {flag.field: flag for flag in flags}.values()
        if flag.field not in _OF_SERVER | _OF_HOST and hasattr(arguments, flag.field)
        if getattr(arguments, flag.field) is not None or variable_of(flag, arguments)
    ]


def notices(leading: argparse.Namespace, flags: Iterable[Flag]) -> list[str]:
    """Say which flags reach only the first of several models, since the user may have meant them all."""
    if not (leading.other_models and (names := given_for_one_model(leading, flags))):
        return []
    return [f"Only {leading.model} takes {', '.join(names)}. Another model's flags go after {FOR} MODEL."]


def as_words(flags_by_model: Sequence[tuple[str, Sequence[str]]]) -> list[str]:
    """Write the command line that gives each MODEL its flags."""
    sections = (word for model, flags in flags_by_model for word in (FOR, model, *flags))
    return [*(model for model, _ in flags_by_model), *sections]


def _given(arguments: argparse.Namespace, fields: Iterable[str]) -> dict[str, object]:
    values: Mapping[str, object] = vars(arguments)
    return {field: values[field] for field in fields if values.get(field) not in (None, [])}
