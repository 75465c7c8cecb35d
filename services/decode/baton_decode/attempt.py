"""A request and its choices, as decode holds them."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from baton_decode.grammar import Grammar
from baton_decode.scores import Scorer
from baton_engine import sampling
from baton_engine.engine import Engine
from baton_engine.sequence import Prompt as SharedPrompt
from baton_engine.sequence import Sequence
from baton_wire.messages import Choice, Generate, Prompt


@dataclass(eq=False)
class Request:
    """What its attempts have in common. It lasts as long as one of them."""

    id: str
    gateway: bytes
    rules: sampling.Rules
    grammar: Future[Grammar] | None  # while it is being compiled
    queued: list[Generate] = field(default_factory=list)  # for that
    attempts: set[str] = field(default_factory=set)  # queued ones too


@dataclass(eq=False)
class Attempt:
    id: str
    request: Request
    sequence: Sequence
    answered: bool  # the client has had a token, here or before a failover
    cached_tokens: int | None = None  # known once it has been admitted
    begun: bool = False  # a step has computed some of it
    warned_of_crossing: bool = False
    scorer: Scorer | None = None  # while it scores its prompt for the cache


@dataclass(frozen=True)
class Start:
    """All that an attempt is started from."""

    request: Request
    prompt: SharedPrompt
    choice: Choice
    reported: range


def token_range(prompt: Prompt, choice: Choice, context_limit: int) -> range:
    """The indices of the tokens to report."""
    first = len(prompt.tokens) + len(choice.output) if choice.score_from is None else choice.score_from
    return range(first, min(len(prompt.tokens) + prompt.max_tokens, context_limit))


def fault(message: Generate, engine: Engine) -> str | None:
    """Why it cannot be served. A gateway checks this too, but its tokenizer or its limit may differ."""
    if name := next(sampling.faults(message.sampling, engine.spec.config.vocabulary), None):
        return f"The value of {name} is out of range."
    return next(filter(None, (_prompt_fault(prompt, engine) for prompt in message.prompts)), None)


def _prompt_fault(prompt: Prompt, engine: Engine) -> str | None:
    limit = engine.spec.context_limit
    texts = [prompt.tokens, *(choice.output for choice in prompt.choices)]
    if not (prompt.tokens and all(map(engine.knows, texts))):
        return f"The prompt must be token ids from 0 to {engine.spec.config.vocabulary - 1:,}."
    for choice in prompt.choices:
        length, reported = len(prompt.tokens) + len(choice.output), token_range(prompt, choice, limit)
        if length + (prompt.max_tokens > 0) > limit:
            return f"The prompt has {length:,} tokens, but the context holds {limit:,}. Shorten it."
        if not (reported and 1 <= reported.start <= length <= reported.stop):
            return "The request leaves no token to score or to generate."
        if choice.number < 0 or prompt.ordinal < 0:
            return "The number of a choice is out of range."
    return None
