"""Buffers the deltas of a non-streaming request until its response is written."""

from collections.abc import Iterator

import msgspec

from baton_gateway.api.choices import TokenDelta
from baton_wire.tokens import Token

_Row = tuple[int, float | None, tuple[tuple[int, float], ...], str, int, int]
_ENCODER = msgspec.msgpack.Encoder()
_DECODER = msgspec.msgpack.Decoder(list[_Row])
_ARRAY_TAG = b"\xdd"  # msgpack's array32 tag, which a four-byte length follows


class Transcript:
    """Keeps deltas packed with msgpack, because Python objects would take ten times the memory."""

    __slots__ = ("_last", "_rows")

    def __init__(self, num_choices: int):
        self._rows = [bytearray() for _ in range(num_choices)]  # for each choice, all its deltas but the last
        self._last: dict[int, TokenDelta] = {}

    def extend(self, deltas: list[TokenDelta]) -> None:
        for delta in deltas:
            if delta.finish:
                self._last[delta.choice.index] = delta
            elif token := delta.token:
                row = (token.id, token.logprob, token.top, delta.text, delta.offset, delta.num_generated)
                self._rows[delta.choice.index] += _ENCODER.encode(row)

    def __iter__(self) -> Iterator[list[TokenDelta]]:
        """Yield each choice's deltas. All the choices must have finished."""
        for index, rows in enumerate(self._rows):
            last = self._last[index]
            count = max(last.choice.num_tokens - 1, 0)
            unpacked = _DECODER.decode(_ARRAY_TAG + count.to_bytes(4) + rows)
            yield [
                TokenDelta(last.choice, Token("", 0, token, logprob, top), text, offset, None, num_generated)
                for token, logprob, top, text, offset, num_generated in unpacked
            ] + [last]
