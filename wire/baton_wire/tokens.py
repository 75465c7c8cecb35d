"""The message that carries a step's tokens. It has its own module so that the engine runs without msgspec."""

from dataclasses import dataclass

import msgspec

from baton_wire.messages import FinishReason


class Token(msgspec.Struct, omit_defaults=True, gc=False):
    """One sampled or scored token. Each step makes one per stream, and a struct is quicker to build."""

    attempt: str
    index: int  # its position in the whole sequence, counting the prompt
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # likeliest first
    finish: FinishReason | None = None  # set on an attempt's last token
    cached_tokens: int = 0  # prompt tokens that hit decode's prefix cache
    rank: int = 0  # 1 for the likeliest token; 0 without a `logprob`


@dataclass(frozen=True, slots=True)
class Tokens:
    """Decode to gateway: the tokens of one step, for all of that gateway's attempts."""

    tokens: list[Token]
