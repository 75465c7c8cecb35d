"""Encodes a message as ZeroMQ frames: its type's name, a msgpack map of its fields, and `Blocks`' payload.

Between a gateway and a worker, the third frame is a *seal*: a sequence number and a checksum. A damaged
message is dropped, and the next one's number shows the gap. Heartbeats ensure that there is a next one.
"""

import struct
import zlib
from collections.abc import Sequence
from types import MappingProxyType
from typing import get_args

import msgspec

from baton_wire.encoding import Encode, Encoded
from baton_wire.messages import ControlMessage
from baton_wire.tokens import Tokens

Message = ControlMessage | Tokens | Encode | Encoded

_TYPES_BY_NAME = MappingProxyType({kind.__name__.encode(): kind for kind in get_args(Message)})
_SEAL = struct.Struct("<QI")


class MalformedMessage(ValueError):
    """The frames are damaged, or are no message of this protocol."""


def _checksum(frames: Sequence[bytes | memoryview]) -> int:
    return zlib.crc32(frames[1], zlib.crc32(frames[0]))


def _seal_of(frames: Sequence[bytes | memoryview]) -> tuple[int, int] | None:
    is_sealed = len(frames) == 3 and len(frames[2]) == _SEAL.size and frames[0] != b"Blocks"
    return _SEAL.unpack(frames[2]) if is_sealed else None


def encode(message: Message) -> list[bytes]:
    return [type(message).__name__.encode(), msgspec.msgpack.encode(message)]


def decode(frames: Sequence[bytes | memoryview]) -> Message:
    """Read a message from its frames, checking its seal and the type of every field."""
    kind = _TYPES_BY_NAME.get(bytes(frames[0])) if len(frames) >= 2 else None
    if kind is None:
        raise MalformedMessage("not a Baton message")
    if (seal := _seal_of(frames)) and seal[1] != _checksum(frames):
        raise MalformedMessage(f"{kind.__name__}: the checksum does not match")
    try:
        # A first pass that builds nothing, so that a list with a false length allocates no memory.
        fields = msgspec.msgpack.decode(frames[1], type=msgspec.Raw)
        message: Message = msgspec.msgpack.decode(fields, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise MalformedMessage(f"{bytes(frames[0]).decode()}: {str(error) or type(error).__name__}") from None
    return message


class Numbering:
    """The sequence numbers of one end of a connection, in both directions."""

    def __init__(self) -> None:
        self._sent = 0
        self._received = 0

    def seal(self, message: Message) -> list[bytes]:
        self._sent += 1
        frames = encode(message)
        return [*frames, _SEAL.pack(self._sent, _checksum(frames))]

    def follows_gap(self, frames: Sequence[bytes | memoryview]) -> bool:
        """Count a received message, and return whether its sequence number is not the expected one."""
        if (seal := _seal_of(frames)) is None:
            return False
        expected, self._received = self._received + 1, seal[0]
        return self._received != expected
