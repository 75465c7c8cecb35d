"""A request as decode holds it."""

from dataclasses import dataclass

from baton_engine import sampling
from baton_engine.engine import Engine
from baton_engine.sequence import Sequence
from baton_wire.messages import Generate


@dataclass(eq=False)
class Attempt:
    request: Generate
    gateway: bytes
    sequence: Sequence
    cached_tokens: int | None = None  # known once it has been admitted
    begun: bool = False  # a step has computed some of it
    answered: bool = False  # the client has had a token, here or before a failover
    warned_of_crossing: bool = False


def token_range(request: Generate, context_limit: int) -> range:
    """The indices of the tokens to report."""
    first = len(request.tokens) if request.score_from is None else request.score_from
    return range(first, min(request.prompt_length + request.sampling.max_tokens, context_limit))


def fault(request: Generate, engine: Engine) -> str | None:
    """Why it cannot be served. A gateway checks this too, but its tokenizer or its limit may differ."""
    limit, length = engine.spec.context_limit, len(request.tokens)
    if not engine.knows(request.tokens):
        return f"The prompt must be token ids from 0 to {engine.spec.size.vocabulary - 1:,}."
    if name := next(sampling.faults(request.sampling, engine.spec.size.vocabulary), None):
        return f"The value of {name} is out of range."
    if length + (request.sampling.max_tokens > 0) > limit:
        return f"The prompt has {length:,} tokens, but the context holds {limit:,}. Shorten it."
    reported = token_range(request, limit)
    if not (
        reported and 1 <= reported.start <= length <= reported.stop and 1 <= request.prompt_length <= length
    ):
        return "The request leaves no token to score or to generate."
    return None
