"""Encodes a message as ZeroMQ frames: its type's name, a msgpack map of its fields, and `Blocks`' payload.

Between a gateway and a worker, the third frame is a *seal*: a sequence number and a checksum. A damaged
message is dropped, and the next one's number shows the gap. Heartbeats ensure that there is a next one.
The pixels of each distinct image follow the seal in a frame of their own, so they are sent without a copy.
"""

import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import get_args

import msgspec
import xxhash

from baton_wire.encoding import Encode, Encoded
from baton_wire.images import Image, PromptImage
from baton_wire.messages import ControlMessage, Generate, Prefill, Warm
from baton_wire.tokens import Tokens

Message = ControlMessage | Tokens | Encode | Encoded

_TYPES_BY_NAME = MappingProxyType({kind.__name__.encode(): kind for kind in get_args(Message)})
_SEAL = struct.Struct("<QI")


class MalformedMessage(ValueError):
    """The frames are damaged, or are no message of this protocol."""


def _checksum(frames: Sequence[bytes | memoryview]) -> int:
    """Cover all the frames but the seal."""
    checksum = zlib.crc32(frames[1], zlib.crc32(frames[0]))
    for pixels in frames[3:]:  # xxHash is several times as fast as a CRC
        checksum = zlib.crc32(xxhash.xxh3_64_digest(pixels), checksum)
    return checksum


def _map_images(message: Message, change: Callable[[Image], Image]) -> Message:
    def changed(images: tuple[PromptImage, ...]) -> tuple[PromptImage, ...]:
        return tuple(PromptImage(change(placed.image), placed.runs) for placed in images)

    if isinstance(message, Prefill | Warm) and message.images:
        return replace(message, images=changed(message.images))
    if isinstance(message, Generate) and any(prompt.images for prompt in message.prompts):
        prompts = [replace(prompt, images=changed(prompt.images)) for prompt in message.prompts]
        return replace(message, prompts=prompts)
    return message


def _without_pixels(message: Message) -> tuple[Message, list[bytes]]:
    by_digest: dict[str, bytes] = {}

    def take(image: Image) -> Image:
        by_digest.setdefault(image.digest, image.pixels)
        return replace(image, pixels=b"")

    return _map_images(message, take), list(by_digest.values())


def _with_pixels(message: Message, frames: Sequence[bytes | memoryview]) -> Message:
    """An image without a frame gets no pixels, for which a worker refuses it."""
    unread, by_digest = iter(frames), {}

    def fill(image: Image) -> Image:
        if image.digest not in by_digest:
            by_digest[image.digest] = bytes(next(unread, b""))
        return replace(image, pixels=by_digest[image.digest])

    return _map_images(message, fill)


def _seal_of(frames: Sequence[bytes | memoryview]) -> tuple[int, int] | None:
    is_sealed = len(frames) >= 3 and len(frames[2]) == _SEAL.size and frames[0] != b"Blocks"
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
    return _with_pixels(message, frames[3:]) if seal and len(frames) > 3 else message


class Numbering:
    """The sequence numbers of one end of a connection, in both directions."""

    def __init__(self) -> None:
        self._sent = 0
        self._received = 0

    def seal(self, message: Message) -> list[bytes]:
        self._sent += 1
        message, pixels = _without_pixels(message)
        frames = [*encode(message), b"", *pixels]
        frames[2] = _SEAL.pack(self._sent, _checksum(frames))
        return frames

    def follows_gap(self, frames: Sequence[bytes | memoryview]) -> bool:
        """Count a received message, and return whether its sequence number is not the expected one."""
        if (seal := _seal_of(frames)) is None:
            return False
        expected, self._received = self._received + 1, seal[0]
        return self._received != expected
