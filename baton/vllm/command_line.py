"""Translates a `vllm serve` command line into Baton's flags, or says what to change."""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from baton.flags import Flag
from baton.vllm import tables
from baton_config.model_files import read_text
from baton_config.settings import StartupError, json_object

_FLAG = re.compile(r"--?[A-Za-z]")
_EXAMPLE_TEMPLATE = re.compile(r"(.*/)?examples/tool_chat_template_[\w.]+\.jinja")
_CONFIG_KEYS = ("--rope-scaling", "--rope-theta")  # older spellings of keys in --hf-overrides
_DOTTED_FLAGS = ("--speculative-config", "--limit-mm-per-prompt", "--mm-processor-kwargs")
_TOKEN_COUNTS = ("--max-model-len", "--max-num-batched-tokens")
_SUFFIXES = MappingProxyType({"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20})
_LAUNCHER = re.compile(r"vllm serve|python[\d.]* -m vllm\.entrypoints\.openai\.api_server")


def _expand_suffix(count: str) -> str:
    """Write a token count in full. As in vLLM, 32k is 32,000 and 32K is 32,768."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,3})?)([kKmM])", count)
    return str(round(float(match[1]) * _SUFFIXES[match[2]])) if match else count


def _words_of_config(path: str) -> list[str]:
    """Turn vLLM's `--config` file, a YAML mapping of flags to values, into command-line words."""
    import yaml  # here, because every worker imports this module, and few commands need it

    try:
        settings = yaml.safe_load(read_text(Path(path)))
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise StartupError(f"{path} should map flags to their values.")
    return [
        f"--{'' if value else 'no-'}{name}"
        if isinstance(value, bool)
        else f"--{name}={value if isinstance(value, str) else json.dumps(value, default=str)}"
        for name, value in settings.items()
        if value is not None and not (value is False and str(name).startswith("no-"))
    ]


class _Translation:
    def __init__(self, flags: Iterable[Flag], other_flags: Collection[str]):
        self._flags = {name: flag for flag in flags for name in flag.spellings}
        self._other_flags = other_flags
        self._overrides: dict[str, Any] = {}
        self._dotted: dict[str, dict[str, Any]] = {}  # by flag, the keys that were given one at a time
        self._configured: list[str] = []  # from --config; these come first, so the command line wins
        self._kept: list[str] = []
        self.notices: list[str] = []
        self.problems: list[str] = []

    def words(self) -> list[str]:
        overrides = [f"--hf-overrides={json.dumps(self._overrides)}"] if self._overrides else []
        dotted = [f"{flag}={json.dumps(values)}" for flag, values in self._dotted.items()]
        return [*self._configured, *self._kept, *overrides, *dotted]

    def read(self, words: list[str]) -> None:
        while words:
            word = re.sub(r"^-O(?=[0-9])", "-O=", words.pop(0))
            if not _FLAG.match(word):
                self._kept.append(word)
                continue
            name, equals, value = word.partition("=")
            flag, dot, key = name.partition(".")  # --a.b=1 is --a '{"b": 1}'
            flag = tables.RENAMED.get(flag.replace("_", "-"), flag.replace("_", "-"))
            try:
                if flag in self._other_flags or (flag in self._flags and self._flags[flag].is_switch):
                    self._kept.append(flag + equals + value)
                elif reason := tables.IGNORED_SWITCHES.get(flag.replace("--no-", "--")):
                    self.notices.append(f"{flag} has no effect: {reason}.")
                else:
                    if not equals and words and not words[0].startswith("--"):
                        equals, value = "=", words.pop(0)
                    self._read_option(flag, key if dot else None, value if equals else None)
            except StartupError as error:
                self.problems.append(str(error))

    def _read_option(self, flag: str, key: str | None, value: str | None) -> None:
        known = (self._flags, tables.IGNORED_OPTIONS, tables.REFUSED, _CONFIG_KEYS, ("--model", "--config"))
        if not any(flag in names for names in known):
            if near := difflib.get_close_matches(flag, self._flags, 1, 0.8):
                raise StartupError(f"Baton has no {flag}. Did you mean {near[0]}?")
            raise StartupError(f"Baton has no {flag}. Remove it; `baton serve --help` lists the flags.")
        if value is None:
            raise StartupError(f"{flag} needs a value.")
        if flag in tables.IGNORED_OPTIONS:
            self.notices.append(f"{flag} has no effect: {tables.IGNORED_OPTIONS[flag]}.")
        elif reason := _reason_to_ignore(flag, value):
            self.notices.append(f"{flag} {value} has no effect: {reason}.")
        elif flag in tables.REFUSED:
            harmless, advice = tables.REFUSED[flag]
            if value not in harmless:
                problem = f"{flag} {value} is not supported" if harmless else f"Baton has no {flag}"
                raise StartupError(f"{problem}. {advice}.")
        elif flag == "--hf-overrides" or flag in _CONFIG_KEYS:
            self._add_override(flag, key if flag == "--hf-overrides" else flag[2:].replace("-", "_"), value)
        elif flag in _DOTTED_FLAGS and key:
            is_literal = flag == "--mm-processor-kwargs" and re.fullmatch(r"[0-9]{1,18}|true|false", value)
            values = self._dotted.setdefault(flag, {})
            self._merge(flag, values, {key: json.loads(value.lstrip("0") or "0") if is_literal else value})
            self._checked(flag, json.dumps(values))
        elif key is not None:
            raise StartupError(f"Baton has no {flag}.{key}. Give {flag} its whole value.")
        elif flag == "--config":
            given, self._kept = self._kept, []
            self.read([word for word in _words_of_config(value) if not word.startswith("--config=")])
            self._configured, self._kept = self._configured + self._kept, given
        else:
            self._kept.append(value if flag == "--model" else f"{flag}={self._checked(flag, value)}")

    def _add_override(self, flag: str, key: str | None, value: str) -> None:
        try:
            if key and "." in key:
                raise ValueError("a nested key needs the whole JSON object")
            overrides = {key: json.loads(value)} if key else json_object(value)
        except ValueError as error:
            raise StartupError(f"{flag}: {error}.") from None
        self._merge(flag, self._overrides, overrides)

    def _merge(self, flag: str, known: dict[str, Any], more: dict[str, Any]) -> None:
        for key, value in more.items():
            if known.get(key, value) != value:
                self.notices.append(f"{flag} sets {key} more than once. Only the last value counts.")
        known |= more

    def _checked(self, flag: str, value: str) -> str:
        if flag in _TOKEN_COUNTS:
            value = _expand_suffix(value)
        if flag == "--quantization":
            value = "int8" if value == "int8_per_channel_weight_only" else value
            if value not in self._flags[flag].declaration.choices:
                raise StartupError(f"{flag} {value} is not supported. {tables.QUANTIZATION}.")
        self._flags[flag].parse(value, flag)
        return value


def _reason_to_ignore(flag: str, value: str) -> str | None:
    values, reason = tables.IGNORED_VALUES.get(flag, ((), ""))
    if flag == "--chat-template" and _EXAMPLE_TEMPLATE.fullmatch(value) and not Path(value).exists():
        return "that file is in vLLM's source, and Baton fits tools to the model's own template"
    if flag == "--speculative-config" and re.search(r'"method": *"ngram"', value):
        return "n-gram speculation is on already"
    return reason if value in values else None


def without_launcher(words: Sequence[str]) -> Sequence[str]:
    """Drop a pasted `vllm serve` from the front."""
    launcher = _LAUNCHER.match(" ".join(words))
    return words[len(launcher[0].split()) :] if launcher else words


def translate(
    words: Sequence[str], flags: Iterable[Flag], other_flags: Collection[str]
) -> tuple[list[str], list[str]]:
    """Return the words in Baton's terms, and notices for the user. `other_flags` pass through unchanged."""
    translation = _Translation(flags, other_flags)
    translation.read(list(words))
    if problems := list(dict.fromkeys(translation.problems)):
        heading = [f"{len(problems)} flags cannot be honoured:"] if len(problems) > 1 else []
        raise StartupError("\n  ".join(heading + problems))
    return translation.words(), list(dict.fromkeys(translation.notices))
