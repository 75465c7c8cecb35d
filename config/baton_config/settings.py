"""How a setting is declared. Its flag, its `BATON_*` variable and its help all come from the declaration."""

import dataclasses
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


class StartupError(Exception):
    """A process cannot start. The message says why and what to do, and is shown without a traceback."""


@dataclass(frozen=True)
class Declaration:
    """What `setting` stores in `field.metadata["setting"]`.

    A setting whose default is a bool is a `--[no-]switch`. One whose default is `()` takes several values,
    and `parse` returns a tuple for each, which are concatenated.
    """

    help: str
    parse: Callable[[str], Any]  # raises ValueError with a message for the user
    choices: tuple[str, ...]
    secret: bool  # never logged, and handed to child processes in the environment


def setting(
    default: T,
    help: str,
    *,
    parse: Callable[[str], Any] = str,
    choices: tuple[str, ...] = (),
    secret: bool = False,
) -> T:
    """Declare a dataclass field: `kv_cache_dtype` is `--kv-cache-dtype` and `BATON_KV_CACHE_DTYPE`."""
    return dataclasses.field(
        default=default, repr=not secret, metadata={"setting": Declaration(help, parse, choices, secret)}
    )


def whole_number(minimum: int, maximum: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text.strip()) or not minimum <= int(text) <= maximum:
            raise ValueError(f"expected a whole number from {minimum:,} to {maximum:,}, got {text!r}")
        return int(text)

    return parse


def byte_size(text: str) -> int:
    """Read `2GiB`, `512 MB`, `1.5g` or a plain number of bytes."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        raise ValueError(f"expected a size such as 2GiB or 512MB, got {text!r}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"expected a JSON object, got {text!r} ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, got {text!r}")
    return value


@dataclass(frozen=True)
class UpdateSettings:
    """The gateway and the workers each take this flag, and each must allow an update."""

    allow_runtime_updates: bool = setting(
        False, "let the operator load adapters and new weights over HTTP, from the gateway's disk"
    )


@dataclass(frozen=True)
class TransportSettings:
    """How the sockets between the gateway and the workers are secured."""

    transport_secret: str | None = setting(
        None, "encrypt traffic between services, and admit only peers that have this secret", secret=True
    )
    insecure_transport: bool = setting(False, "let a worker listen off loopback without a secret")
