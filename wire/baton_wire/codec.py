"""Messages as frames: the type's name, a msgpack map of its fields, and for `Blocks` the payload."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import get_args

import msgspec

from baton_wire.messages import (
    Abandon,
    Accepted,
    Blocks,
    Cancel,
    Entered,
    Failed,
    Generate,
    Heartbeat,
    Judged,
    Nearing,
    Need,
    Offer,
    Pending,
    Ping,
    Prefill,
    Receipt,
    Reset,
    Warm,
)
from baton_wire.tokens import Tokens

Message = (
    Ping | Heartbeat | Generate | Accepted | Cancel | Need | Nearing | Prefill | Warm | Abandon
    | Offer | Blocks | Pending | Receipt | Judged | Entered | Tokens | Failed | Reset
)  # fmt: skip

_KINDS = MappingProxyType({kind.__name__.encode(): kind for kind in get_args(Message)})


class MalformedMessage(ValueError):
    pass


def encode(message: Message) -> list[bytes]:
    return [type(message).__name__.encode(), msgspec.msgpack.encode(message)]


def decode(frames: Sequence[bytes | memoryview]) -> Message:
    """Read the first two frames, and check the type of every field."""
    kind = _KINDS.get(bytes(frames[0])) if len(frames) >= 2 else None
    if kind is None:
        raise MalformedMessage("not a Baton message")
    try:
        # Skipping through it first proves that every list is as long as it says, before one is allocated.
        fields = msgspec.msgpack.decode(frames[1], type=msgspec.Raw)
        message: Message = msgspec.msgpack.decode(fields, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise MalformedMessage(f"{bytes(frames[0]).decode()}: {str(error) or type(error).__name__}") from None
    return message
