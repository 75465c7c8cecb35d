"""From a request's bytes to checked fields."""

import difflib
import json
import logging
import re
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import msgspec

from baton_gateway.api.foreign_fields import INSTEAD
from baton_gateway.errors import ApiError, invalid, quoted
from baton_gateway.limits import MAX_CONTAINERS, MAX_NESTING

log = logging.getLogger(__name__)

_MAX_WARNINGS = 256


class Body(msgspec.Struct, kw_only=True):
    # Fields of other servers that Baton cannot honour, with the values that ask for nothing.
    REFUSED: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    # Other names for its own fields.
    ALIASES: ClassVar[Mapping[str, str]] = {}
    # Fields that have no bearing on the answer.
    IGNORED: ClassVar[frozenset[str]] = frozenset()

    model: str | None = None


B = TypeVar("B", bound=Body)


def _has_too_many_containers(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_CONTAINERS:
        return False
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    return outside_strings.count("[") + outside_strings.count("{") > MAX_CONTAINERS


def parse_object(text: str, param: str | None) -> dict[str, Any]:
    subject = param or "The request body"
    if _has_too_many_containers(text):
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
    """Windows tools write a byte-order mark, or UTF-16. A declared charset counts only if UTF-8 fails."""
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


def _field_error(error: msgspec.ValidationError, given_as: dict[str, str]) -> ApiError:
    problem, _, place = str(error).rpartition(" - at ") if " - at `" in str(error) else (str(error), "", "")
    path = place.rpartition("$")[2].strip(".`").replace("[...]", "")
    if missing := re.fullmatch(r"Object missing required field `(.+)`", problem):
        param = f"{path}.{missing[1]}".lstrip(".")
        return invalid(param, f"{param} is required.", "missing_required_parameter")
    path = given_as.get(path, path)
    return invalid(path or None, f"Invalid {path or 'request'}: {problem[:300].replace('`', '')}.")


def _without_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if type(value) is dict else value


def _refusal(name: str, kind: type[Body]) -> ApiError:
    if (other := INSTEAD.get(name, "")).partition(".")[0] in kind.__struct_fields__:
        way_out = f"Use {other}"
    elif neutral := kind.REFUSED[name]:
        way_out = f"Leave it out, or set it to {json.dumps(neutral[0])}"
    else:
        way_out = "Leave it out"
    return invalid(name, f"Baton does not support {name} on this route. {way_out}.", "unsupported_parameter")


class BodyReader:
    def __init__(self) -> None:
        self._warned: set[str] = set()

    def read(self, data: bytes, charset: str | None, kind: type[B]) -> B:
        """A field that is `null` counts as left out."""
        known: dict[str, Any] = {}
        given_as: dict[str, str] = {}
        for name, value in parse_object(_decode(data, charset), None).items():
            is_own = name in kind.__struct_fields__
            if value is None or (not is_own and _without_nulls(value) in kind.REFUSED.get(name, ())):
                continue
            if field := name if is_own else kind.ALIASES.get(name):
                if known.setdefault(field, value) != value:
                    raise invalid(name, f"{given_as[field]} and {name} mean the same, but differ. Give one.")
                given_as[field] = name
            elif name in kind.REFUSED:
                raise _refusal(name, kind)
            elif name not in kind.IGNORED:
                self._warn(name, kind)
        try:
            return msgspec.convert(known, kind, strict=False)
        except msgspec.ValidationError as error:
            raise _field_error(error, given_as) from None

    def _warn(self, name: str, kind: type[Body]) -> None:
        name = name[:81]
        if name not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(name)
            nearest = difflib.get_close_matches(name, kind.__struct_fields__, n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            log.warning("Ignoring the unknown request field %s.%s", quoted(name), hint)
