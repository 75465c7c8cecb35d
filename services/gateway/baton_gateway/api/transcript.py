"""The steps of an unstreamed request, packed until its response is written."""

from collections.abc import Iterator

import msgspec

from baton_gateway.api.choices import Step
from baton_wire.tokens import Token

_Row = tuple[int, float | None, tuple[tuple[int, float], ...], str, int, int]
_ENCODER = msgspec.msgpack.Encoder()
_DECODER = msgspec.msgpack.Decoder(list[_Row])
_ARRAY = b"\xdd"  # msgpack's header of an array, which its length follows in four bytes


class Transcript:
    """As objects, steps would take ten times the memory."""

    def __init__(self, choices: int):
        self._rows = [bytearray() for _ in range(choices)]  # of each choice's steps before its last
        self._last: dict[int, Step] = {}

    def extend(self, steps: list[Step]) -> None:
        for step in steps:
            if step.finish:
                self._last[step.choice.index] = step
            elif token := step.token:
                row = (token.id, token.logprob, token.top, step.text, step.offset, step.generated)
                self._rows[step.choice.index] += _ENCODER.encode(row)

    def __iter__(self) -> Iterator[list[Step]]:
        """Each choice's steps, once all the choices have finished."""
        for index, rows in enumerate(self._rows):
            last = self._last[index]
            count = max(last.choice.length - 1, 0)
            yield [
                Step(last.choice, Token("", 0, token, logprob, top), text, offset, None, generated)
                for token, logprob, top, text, offset, generated in _DECODER.decode(
                    _ARRAY + count.to_bytes(4) + rows
                )
            ] + [last]
