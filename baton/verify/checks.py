"""The five checks. Each fails only on evidence, and raises `Unsupported` where it cannot get any."""

import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal

from baton.remote import RemoteError
from baton.verify.answer import Answer, Difference, logprob_difference, text_difference
from baton.verify.refrain import ENDING, Refrain, follows_refrain
from baton.verify.target import Target, Unsupported

# Ordinary servers round differently in prefill and in decode, and stay well within this many nats.
_ROUNDING = 0.5
_TOKENS_COMPARED = 16
_PASSPHRASES = ("amber kettle", "silent walnut", "copper meadow", "violet anchor", "paper thunder")
NOTES = (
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
    """What follows the boundary must not depend on whether the text before it was generated or given."""
    refrain = Refrain.measure(target)
    sentences = refrain.sentences_within(boundary - 2)
    if sentences < 4:
        raise Unsupported(f"{boundary:,} tokens are too few for this check's prompt")
    prompt, lead = refrain.prompt(sentences), boundary + 1 - refrain.length(sentences)
    _need_context(target, boundary + 1 + _TOKENS_COMPARED)
    running = _whole(target.complete(prompt, lead + _TOKENS_COMPARED), refrain.length(sentences))
    if not running.has_logprobs:
        raise Unsupported("the server gives no log-probabilities, which tell a fault from a near tie")
    written = "".join(token.text for token in running.tokens[:lead])
    # Any other text might be split into other tokens when it is sent back.
    if len(running.tokens) < lead or not follows_refrain(written):
        raise Unsupported("the model did not keep repeating a sentence up to the boundary")
    fresh = _whole(target.complete(prompt + written, _TOKENS_COMPARED), boundary + 1)
    if (fresh.cached_tokens or 0) > refrain.length(2):
        raise Unsupported("the server cannot be kept from reusing the KV under test")

    crossed = running.tokens[lead:]
    parting = text_difference(fresh.tokens, crossed)
    difference = logprob_difference(fresh.tokens, crossed, _ROUNDING)
    if difference is None and parting is not None and not is_near_tie(parting):
        difference = parting
    if difference is not None:
        detail = f"past {boundary:,} tokens, a running sequence parts from the same text sent anew"
        return Outcome("FAILED", detail, replace(difference, index=lead + difference.index))
    agreed = parting.index if parting else len(crossed)
    if not agreed:
        raise Unsupported("the first token past the boundary was a near tie")
    return Outcome("passed", f"{agreed} tokens past {boundary:,} match the same text sent anew")


def fp8_long_context(target: Target, boundary: int) -> Outcome:
    """A model that finishes a repeated sentence in a short prompt must finish it in a long one."""
    refrain = Refrain.measure(target)
    sentences = refrain.sentences_within(boundary) + 5
    _need_context(target, refrain.length(sentences + 1))
    count = len(ENDING.split()) - 1  # a word is a token or more, so this stays inside the sentence
    short = target.complete(refrain.prompt(4), count)
    if not short.text or not follows_refrain(short.text):
        raise Unsupported("the model cannot finish a repeated sentence even in a short prompt")
    long = _whole(target.complete(refrain.prompt(sentences), count), refrain.length(sentences))
    where = f"after {refrain.length(sentences):,} tokens"
    if difference := text_difference(short.tokens, long.tokens):
        return Outcome("FAILED", f"{where}, the model loses a sentence that it had just read", difference)
    return Outcome("passed", f"the model still finishes a repeated sentence {where}")


def warm_cache_loop(target: Target) -> Outcome:
    """The second of two equal requests must get the first one's answer."""
    salt = secrets.token_hex(8)
    prompt = f"{salt}\n{''.join(NOTES * 4)}\n\nThe next morning, to everyone's surprise,"
    cold, warm = (target.complete(prompt, 2 * _TOKENS_COMPARED, salt=salt) for _ in range(2))
    if fault := _inequality([(cold, warm)], "when the request is repeated"):
        return fault
    if warm.cached_tokens == 0:
        raise Unsupported("the repeat found nothing in a prefix cache, and was equal")
    return Outcome("passed", f"the repeat has the same {_compared(warm)}")


def batch_drift(target: Target) -> Outcome:
    """Requests of different lengths must answer together as they do one at a time."""
    prompts = [
        f"{secrets.token_hex(4)} Remember this passphrase: {phrase}.\n"
        f"{''.join((NOTES * 3)[: 2 + 2 * number])}\n"
        "Question: What is the passphrase, and what was the story about?\nAnswer:"
        for number, phrase in enumerate(_PASSPHRASES)
    ]
    target.complete("Hello", 1)  # learns what the server supports, before the threads would each ask
    # Together first: that is the run which a cache that ignores salts must not shorten.
    with ThreadPoolExecutor(len(prompts)) as pool:
        together = list(pool.map(lambda prompt: target.complete(prompt, _TOKENS_COMPARED), prompts))
    alone = [target.complete(prompt, _TOKENS_COMPARED) for prompt in prompts]
    cause = "between together and alone"
    if any(answer.cached_tokens for answer in alone):
        cause += " (or cold and cached, as the server ignores cache_salt)"
    return _inequality(list(zip(alone, together, strict=True)), cause) or Outcome(
        "passed", f"{len(prompts)} requests have the same {_compared(alone[0])} together and alone"
    )


def lost_prompt(target: Target) -> Outcome:
    """A server must not hide that a prompt is missing, cut or given a second BOS token."""
    greeted = target.complete("Hello", 1)  # a server that refuses everything would otherwise pass
    answer = _unless_refused(target, "")
    if answer is not None:
        return Outcome("FAILED", f"an empty prompt was answered, with {answer.text!r}")
    shown = ["an empty prompt is refused"]
    if len(tokens := target.chat_tokens()) > 1:
        if tokens[0] == tokens[1]:
            return Outcome("FAILED", f"a chat prompt starts with token {tokens[0]} twice")
        shown.append("BOS is not doubled")
    if target.context and greeted.prompt_tokens:
        refrain = Refrain.measure(target)
        sentences = refrain.sentences_within(target.context) + 2
        sent, answer = refrain.length(sentences), _unless_refused(target, refrain.prompt(sentences))
        if answer is None:
            shown.append("an overlong prompt is refused")
        elif answer.prompt_tokens and answer.prompt_tokens <= target.context:
            return Outcome(
                "FAILED", f"a prompt of {sent:,} tokens was cut to {answer.prompt_tokens:,} in silence"
            )
    return Outcome("passed", ", ".join(shown))


def _need_context(target: Target, tokens: int) -> None:
    if target.context and target.context < tokens:
        raise Unsupported(f"it needs a context of {tokens:,} tokens, and the server has {target.context:,}")


def _whole(answer: Answer, tokens: int) -> Answer:
    if answer.prompt_tokens != tokens:
        raise Unsupported(f"a prompt meant to have {tokens:,} tokens was counted as {answer.prompt_tokens}")
    return answer


def _unless_refused(target: Target, prompt: str) -> Answer | None:
    try:
        return target.complete(prompt, 1)
    except RemoteError as error:
        if error.is_refusal:
            return None
        raise


def is_near_tie(difference: Difference) -> bool:
    """Whether rounding could have tipped the choice, going by each side that had a token there."""
    expected, got = difference.expected, difference.got
    if expected is None or got is None:  # servers leave the end-of-text token out, so go by confidence
        token = expected or got
        return token is None or (token.logprob or 0) < -_ROUNDING
    return all(
        (ours.logprob or 0) - ours.alternatives.get(theirs.text, float("-inf")) <= 2 * _ROUNDING
        for ours, theirs in ((expected, got), (got, expected))
    )


def _compared(answer: Answer) -> str:
    return "tokens and log-probabilities" if answer.has_logprobs else "text"


def _inequality(pairs: Sequence[tuple[Answer, Answer]], when: str) -> Outcome | None:
    for find, what in (
        (text_difference, "the text changes"),
        (logprob_difference, "only log-probabilities change"),
    ):
        if found := [difference for a, b in pairs if (difference := find(a.tokens, b.tokens))]:
            share = f", in {len(found)} of {len(pairs)} requests" if len(pairs) > 1 else ""
            return Outcome("FAILED", f"{what} {when}{share}", found[0])
    return None
