"""The message that carries a step's tokens. It has its own module so that the engine runs without msgspec."""

from dataclasses import dataclass

import msgspec

from baton_wire.messages import FinishReason


class Token(msgspec.Struct, omit_defaults=True, gc=False):
    """There is one for each stream in each step, so it is a struct: quicker to build, encode and decode."""

    attempt: str
    index: int  # in the whole sequence, so a scored prompt token has one below the prompt's length
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # likeliest first
    finish: FinishReason | None = None  # set on an attempt's last token
    cached_tokens: int = 0  # of the prompt, found in decode's prefix cache
    rank: int = 0  # from 1, where there is a `logprob`


@dataclass(frozen=True, slots=True)
class Tokens:
    """Decode to gateway, once a step."""

    tokens: list[Token]
