"""Messages as frames: the type's name, a msgpack map of its fields, and for `Blocks` the payload."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import get_args

import msgspec
import xxhash

from baton_wire.messages import Message

_DECODERS = MappingProxyType(
    {kind.__name__.encode(): msgspec.msgpack.Decoder(kind) for kind in get_args(Message)}
)


class MalformedMessage(ValueError):
    pass


def encode(message: Message) -> list[bytes]:
    return [type(message).__name__.encode(), msgspec.msgpack.encode(message)]


def decode(frames: Sequence[bytes | memoryview]) -> Message:
    """Read the first two frames, and check the type of every field."""
    decoder = _DECODERS.get(bytes(frames[0])) if len(frames) >= 2 else None
    if decoder is None:
        raise MalformedMessage("not a Baton message")
    try:
        message: Message = decoder.decode(frames[1])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedMessage(f"{bytes(frames[0]).decode()}: {error}") from None
    return message


def checksum(payload: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(payload)
