"""Parses a request's JSON body into a typed struct. Every failure is a 400 that names the field."""

import difflib
import json
import logging
import re
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import msgspec

from baton_gateway.api.foreign_fields import REPLACEMENTS, NeutralValues
from baton_gateway.errors import ApiError, invalid, quoted
from baton_gateway.images.collector import ImageCollector
from baton_gateway.limits import MAX_CONTAINERS, MAX_NESTING

log = logging.getLogger(__name__)

_MAX_WARNINGS = 256


class Body(msgspec.Struct, kw_only=True):
    # Other servers' fields that Baton cannot honour. Each is refused, unless it has a neutral value.
    REFUSED: ClassVar[NeutralValues] = {}
    # Other servers' names for this body's fields.
    ALIASES: ClassVar[Mapping[str, str]] = {}
    # Fields that cannot affect the answer, and so are ignored without a warning.
    IGNORED: ClassVar[frozenset[str]] = frozenset()

    model: str | None = None

    def find_images(self, images: ImageCollector) -> None:
        """Add the images of the body's conversation, if it has one, in the order of their marks."""


B = TypeVar("B", bound=Body)


def _count_brackets(text: str) -> int:
    return text.count("[") + text.count("{")


def _outside_strings(text: str) -> str:
    return "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])


def parse_object(text: str, param: str | None) -> dict[str, Any]:
    subject = param or "The request body"
    num_brackets = _count_brackets(text)  # a quick bound on both the number of containers and their depth
    if num_brackets > MAX_CONTAINERS and _count_brackets(_outside_strings(text)) > MAX_CONTAINERS:
        raise invalid(param, f"{subject} has more than {MAX_CONTAINERS:,} objects and lists.", "invalid_json")
    too_deep = invalid(param, f"{subject} is nested more than {MAX_NESTING} levels deep.", "invalid_json")
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise too_deep from None
    except msgspec.DecodeError as error:
        raise invalid(param, f"{subject} is not valid JSON: {error}.", "invalid_json") from None
    if not isinstance(value, dict):
        raise invalid(param, f"{subject} must be a JSON object.", "invalid_json")
    if num_brackets <= MAX_NESTING:
        return value
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return value
    raise too_deep


def _decode(data: bytes, charset: str | None) -> str:
    """Accept the BOM or UTF-16 that Windows tools write. A declared charset is used only if UTF-8 fails."""
    latin = ("cp1252",) if (charset or "").lower() in ("iso-8859-1", "latin1", "windows-1252") else ()
    position = 0
    for encoding in (json.detect_encoding(data), *latin):
        try:
            return data.decode(encoding)
        except UnicodeDecodeError as error:
            position = error.start
    raise invalid(
        None, f"The request body is not UTF-8 (byte {position:,}). Encode it as UTF-8.", "invalid_json"
    )


def _field_error(error: msgspec.ValidationError, given_names: dict[str, str], root: str = "") -> ApiError:
    problem, _, place = str(error).rpartition(" - at ") if " - at `" in str(error) else (str(error), "", "")
    path = (root + place.rpartition("$")[2]).strip(".`").replace("[...]", "")
    if missing := re.fullmatch(r"Object missing required field `(.+)`", problem):
        param = f"{path}.{missing[1]}".lstrip(".")
        return invalid(param, f"{param} is required.", "missing_required_parameter")
    path = given_names.get(path, path)
    return invalid(path or None, f"Invalid {path or 'request'}: {problem[:300].replace('`', '')}.")


def convert(value: Any, kind: Any, param: str) -> Any:
    """Read a part of a body whose type depends on the fields beside it."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise _field_error(error, {}, param) from None


def _without_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if type(value) is dict else value


def _unsupported_error(name: str, body_type: type[Body]) -> ApiError:
    if (replacement := REPLACEMENTS.get(name, "")).partition(".")[0] in body_type.__struct_fields__:
        way_out = f"Use {replacement}"
    elif neutral := body_type.REFUSED[name]:
        way_out = f"Leave it out, or set it to {json.dumps(neutral[0])}"
    else:
        way_out = "Leave it out"
    return invalid(name, f"Baton does not support {name} on this route. {way_out}.", "unsupported_parameter")


class BodyReader:
    def __init__(self) -> None:
        self._warned: set[str] = set()

    def read(self, data: bytes, charset: str | None, body_type: type[B]) -> B:
        """A `null` field is treated as absent. An unknown field is ignored, with one warning in the log."""
        known: dict[str, Any] = {}
        given_names: dict[str, str] = {}
        for name, value in parse_object(_decode(data, charset), None).items():
            is_declared = name in body_type.__struct_fields__
            is_neutral = not is_declared and _without_nulls(value) in body_type.REFUSED.get(name, ())
            if value is None or is_neutral:
                continue
            if field := name if is_declared else body_type.ALIASES.get(name):
                if known.setdefault(field, value) != value:
                    message = f"{given_names[field]} and {name} mean the same, but differ. Give one."
                    raise invalid(name, message)
                given_names[field] = name
            elif name in body_type.REFUSED:
                raise _unsupported_error(name, body_type)
            elif name not in body_type.IGNORED:
                self._warn_unknown(name, body_type)
        try:
            return msgspec.convert(known, body_type, strict=False)
        except msgspec.ValidationError as error:
            raise _field_error(error, given_names) from None

    def _warn_unknown(self, name: str, body_type: type[Body]) -> None:
        name = name[:81]
        if name not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(name)
            nearest = difflib.get_close_matches(name, body_type.__struct_fields__, n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            log.warning("Ignoring the unknown request field %s.%s", quoted(name), hint)
