"""A request and its attempts as the decode worker holds them, and the checks that they pass on arrival."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from baton_decode.grammar import Grammar
from baton_decode.scores import ScoreCursor
from baton_engine.adapters.adapter import Adapter
from baton_engine.engine import Engine
from baton_engine.sampling import SamplingRules, invalid_settings
from baton_engine.sequence import Sequence
from baton_engine.tokens import Prompt
from baton_wire import messages
from baton_wire.images import ImageError


@dataclass(eq=False)
class Request:
    """What the attempts of one request have in common. It lasts as long as one of them does."""

    id: str
    gateway: bytes
    rules: SamplingRules
    pending_grammar: Future[Grammar] | None
    adapter: Adapter | None
    queued: list[messages.Generate] = field(default_factory=list)  # until the grammar has compiled
    attempts: set[str] = field(default_factory=set)  # with those that are queued


@dataclass(frozen=True)
class PendingAttempt:
    """An attempt that is not yet in the engine."""

    request: Request
    prompt: Prompt
    choice: messages.Choice
    reported: range  # the indices of the tokens to send back


@dataclass(eq=False)
class Attempt:
    """One choice of a request, running on this worker."""

    id: str
    request: Request
    sequence: Sequence
    has_answered: bool  # the client has had a token, from here or before a failover
    score_cursor: ScoreCursor | None  # set while the scores of its prompt go into the score cache
    num_cached_tokens: int | None = None  # known once it has been admitted
    has_warned_of_crossing: bool = False


def reported_range(prompt: messages.PromptChoices, choice: messages.Choice, context_limit: int) -> range:
    """Return the indices of the tokens to send back: first those that are scored, then those to generate."""
    first = len(prompt.tokens) + len(choice.output) if choice.score_from is None else choice.score_from
    return range(first, min(len(prompt.tokens) + prompt.max_tokens, context_limit))


def reason_to_refuse(message: messages.Generate, engine: Engine) -> str | None:
    """Say why a request cannot be served. The gateway checks too, but its tokenizer or limit may differ."""
    if name := next(invalid_settings(message.sampling, engine.spec.config.vocabulary), None):
        return f"The value of {name} is out of range."
    return next(filter(None, (_reason_to_refuse_prompt(prompt, engine) for prompt in message.prompts)), None)


def _reason_to_refuse_prompt(prompt: messages.PromptChoices, engine: Engine) -> str | None:
    limit = engine.spec.context_limit
    texts = [prompt.tokens, *(choice.output for choice in prompt.choices)]
    if not (prompt.tokens and all(map(engine.in_vocabulary, texts))):
        return f"The prompt must be token ids from 0 to {engine.spec.config.vocabulary - 1:,}."
    for choice in prompt.choices:
        length, reported = len(prompt.tokens) + len(choice.output), reported_range(prompt, choice, limit)
        if length + (prompt.max_tokens > 0) > limit:
            return f"The prompt has {length:,} tokens, but the context holds {limit:,}. Shorten it."
        if not (reported and 1 <= reported.start <= length <= reported.stop):
            return "The request leaves no token to score or to generate."
        if choice.number < 0 or prompt.ordinal < 0:
            return "The number of a choice or a prompt is out of range."
    try:
        engine.check_images(prompt.tokens, prompt.images)
    except ImageError as error:
        return str(error)
    return None
