"""The five checks on text. Each fails only on evidence, and raises `Unsupported` where it cannot get any."""

import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal

from baton.remote import RemoteError
from baton.verify.completion import Completion, Difference, logprob_difference, text_difference
from baton.verify.repetition import ENDING, RepeatedPrompt, continues_repetition
from baton.verify.target import Target, Unsupported

_ROUNDING_NATS = 0.5  # ordinary servers round differently in prefill and in decode, but by far less
_TOKENS_COMPARED = 16
_PASSPHRASES = ("amber kettle", "silent walnut", "copper meadow", "violet anchor", "paper thunder")
FILLER = (
    "The lighthouse keeper kept a record of every ship that passed the cape. ",
    "In winter the supply boat came only once a month, and often it was late. ",
    "Her brother mended nets in the village and wrote long letters about the weather. ",
    "One night the lamp failed, and she climbed the stairs with a box of matches. ",
)


@dataclass(frozen=True)
class Outcome:
    result: Literal["passed", "FAILED", "skipped", "ERROR"]
    detail: str
    difference: Difference | None = None


def rope_crossing(target: Target, boundary: int) -> Outcome:
    """Check that tokens past the rope boundary are the same after generated text as after a prompt."""
    repeated = RepeatedPrompt.measure(target)
    sentences = repeated.sentences_within(boundary - 2)
    if sentences < 4:
        raise Unsupported(f"{boundary:,} tokens are too few for this check's prompt")
    prompt, prompt_length = repeated.text(sentences), repeated.num_tokens(sentences)
    lead = boundary + 1 - prompt_length  # tokens to generate before the comparison begins
    _require_context(target, boundary + 1 + _TOKENS_COMPARED)
    running = _with_length(target.complete(prompt, lead + _TOKENS_COMPARED), prompt_length)
    if not running.has_logprobs:
        raise Unsupported("the server gives no log-probabilities, which tell a fault from a near tie")
    written = "".join(token.text for token in running.tokens[:lead])
    # Any other text might be split into other tokens when it is sent back.
    if len(running.tokens) < lead or not continues_repetition(written):
        raise Unsupported("the model did not keep repeating a sentence up to the boundary")
    fresh = _with_length(target.complete(prompt + written, _TOKENS_COMPARED), boundary + 1)
    if (fresh.cached_tokens or 0) > repeated.num_tokens(2):
        raise Unsupported("the server cannot be kept from reusing the KV under test")

    crossed = running.tokens[lead:]
    divergence = text_difference(fresh.tokens, crossed)
    difference = logprob_difference(fresh.tokens, crossed, _ROUNDING_NATS)
    if difference is None and divergence is not None and not is_near_tie(divergence):
        difference = divergence
    if difference is not None:
        detail = f"past {boundary:,} tokens, a running sequence parts from the same text sent anew"
        return Outcome("FAILED", detail, replace(difference, index=lead + difference.index))
    agreed = divergence.index if divergence else len(crossed)
    if not agreed:
        raise Unsupported("the first token past the boundary was a near tie")
    return Outcome("passed", f"{agreed} tokens past {boundary:,} match the same text sent anew")


def fp8_long_context(target: Target, boundary: int) -> Outcome:
    """Check that a model which finishes a repeated sentence in a short prompt does so in a long one."""
    repeated = RepeatedPrompt.measure(target)
    sentences = repeated.sentences_within(boundary) + 5
    _require_context(target, repeated.num_tokens(sentences + 1))
    count = len(ENDING.split()) - 1  # a word is a token or more, so this stays inside the sentence
    short = target.complete(repeated.text(4), count)
    if not short.text or not continues_repetition(short.text):
        raise Unsupported("the model cannot finish a repeated sentence even in a short prompt")
    long = _with_length(target.complete(repeated.text(sentences), count), repeated.num_tokens(sentences))
    where = f"after {repeated.num_tokens(sentences):,} tokens"
    if difference := text_difference(short.tokens, long.tokens):
        return Outcome("FAILED", f"{where}, the model loses a sentence that it had just read", difference)
    return Outcome("passed", f"the model still finishes a repeated sentence {where}")


def warm_cache_loop(target: Target) -> Outcome:
    """Check that a request which hits the prefix cache gets the same answer as with a cold cache."""
    salt = secrets.token_hex(8)
    prompt = f"{salt}\n{''.join(FILLER * 4)}\n\nThe next morning, to everyone's surprise,"
    cold, warm = (target.complete(prompt, 2 * _TOKENS_COMPARED, salt=salt) for _ in range(2))
    if fault := _failure_if_unequal([(cold, warm)], "when the request is repeated"):
        return fault
    if warm.cached_tokens == 0:
        raise Unsupported("the repeat found nothing in a prefix cache, and was equal")
    return Outcome("passed", f"the repeat has the same {_what_is_compared(warm)}")


def batch_drift(target: Target) -> Outcome:
    """Check that requests of different lengths get the same answers in a batch as one at a time."""
    prompts = [
        f"{secrets.token_hex(4)} Remember this passphrase: {phrase}.\n"
        f"{''.join((FILLER * 3)[: 2 + 2 * number])}\n"
        "Question: What is the passphrase, and what was the story about?\nAnswer:"
        for number, phrase in enumerate(_PASSPHRASES)
    ]
    target.complete("Hello", 1)  # probes the server's features once, before each thread would
    # The batch goes first, so that its prefills really run together, even if the cache ignores salts.
    with ThreadPoolExecutor(len(prompts)) as pool:
        together = list(pool.map(lambda prompt: target.complete(prompt, _TOKENS_COMPARED), prompts))
    alone = [target.complete(prompt, _TOKENS_COMPARED) for prompt in prompts]
    cause = "between together and alone"
    if any(answer.cached_tokens for answer in alone):
        cause += " (or cold and cached, as the server ignores cache_salt)"
    detail = f"{len(prompts)} requests have the same {_what_is_compared(alone[0])} together and alone"
    return _failure_if_unequal(list(zip(alone, together, strict=True)), cause) or Outcome("passed", detail)


def lost_prompt(target: Target) -> Outcome:
    """Check that the server does not silently accept an empty prompt, truncate one, or double its BOS."""
    greeting = target.complete("Hello", 1)  # a server that refuses everything would otherwise pass
    if (answer := _unless_refused(target, "")) is not None:
        return Outcome("FAILED", f"an empty prompt was answered, with {answer.text!r}")
    findings = ["an empty prompt is refused"]
    if len(tokens := target.chat_tokens()) > 1:
        if tokens[0] == tokens[1]:
            return Outcome("FAILED", f"a chat prompt starts with token {tokens[0]} twice")
        findings.append("BOS is not doubled")
    if target.context and greeting.prompt_tokens:
        repeated = RepeatedPrompt.measure(target)
        sentences = repeated.sentences_within(target.context) + 2
        sent, answer = repeated.num_tokens(sentences), _unless_refused(target, repeated.text(sentences))
        if answer is None:
            findings.append("an overlong prompt is refused")
        elif answer.prompt_tokens and answer.prompt_tokens <= target.context:
            detail = f"a prompt of {sent:,} tokens was cut to {answer.prompt_tokens:,} in silence"
            return Outcome("FAILED", detail)
    return Outcome("passed", ", ".join(findings))


def _require_context(target: Target, tokens: int) -> None:
    if target.context and target.context < tokens:
        raise Unsupported(f"it needs a context of {tokens:,} tokens, and the server has {target.context:,}")


def _with_length(answer: Completion, tokens: int) -> Completion:
    if answer.prompt_tokens != tokens:
        raise Unsupported(f"a prompt meant to have {tokens:,} tokens was counted as {answer.prompt_tokens}")
    return answer


def _unless_refused(target: Target, prompt: str) -> Completion | None:
    try:
        return target.complete(prompt, 1)
    except RemoteError as error:
        if error.is_refusal:
            return None
        raise


def is_near_tie(difference: Difference) -> bool:
    """Whether the two tokens were so close in probability that rounding could have decided between them."""
    expected, got = difference.expected, difference.got
    if expected is None or got is None:  # servers omit EOS, so go by the other token's probability
        token = expected or got
        return token is None or (token.logprob or 0) < -_ROUNDING_NATS
    return all(
        (ours.logprob or 0) - ours.alternatives.get(theirs.text, float("-inf")) <= 2 * _ROUNDING_NATS
        for ours, theirs in ((expected, got), (got, expected))
    )


def _what_is_compared(answer: Completion) -> str:
    return "tokens and log-probabilities" if answer.has_logprobs else "text"


def _failure_if_unequal(pairs: Sequence[tuple[Completion, Completion]], when: str) -> Outcome | None:
    changes = {"the text changes": text_difference, "only log-probabilities change": logprob_difference}
    for what, find in changes.items():
        if found := [difference for a, b in pairs if (difference := find(a.tokens, b.tokens))]:
            share = f", in {len(found)} of {len(pairs)} requests" if len(pairs) > 1 else ""
            return Outcome("FAILED", f"{what} {when}{share}", found[0])
    return None
