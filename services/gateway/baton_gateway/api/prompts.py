"""The rules for prompts: never empty, never beyond the context, and cut only on request."""

from collections.abc import Collection

from baton_gateway.errors import ApiError, invalid
from baton_gateway.limits import MAX_TEXT_LENGTH
from baton_gateway.text.tokenizer import Tokenizer


def _too_long(param: str, size: str, context_limit: int) -> ApiError:
    # litellm and LangChain know this error by the words "prompt is too long".
    return invalid(
        param,
        f"The prompt is too long: it has {size}, but the context holds {context_limit:,} tokens, "
        "output included. Shorten it, or raise --max-model-len.",
        "context_length_exceeded",
    )


def check_ids(ids: Collection[int], vocab_size: int, param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        wrong = str(min(ids) if min(ids) < 0 else max(ids))[:24]
        raise invalid(param, f"{param} holds the token id {wrong}, but ids run from 0 to {vocab_size - 1:,}.")


def check_text_length(text: str, param: str) -> None:
    if len(text) > MAX_TEXT_LENGTH:
        raise invalid(
            param, f"The text of {param} has {len(text):,} characters, but the limit is {MAX_TEXT_LENGTH:,}."
        )


def encode_prompt(
    text: str, tokenizer: Tokenizer, context_limit: int | None, param: str, *, add_special_tokens: bool
) -> list[int]:
    if context_limit and len(text) > context_limit * tokenizer.longest_token:  # not worth tokenizing
        raise _too_long(param, f"{len(text):,} characters", context_limit)
    check_text_length(text, param)
    ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    if tokenizer.special.issuperset(ids):
        raise empty_prompt(param)
    return ids


def empty_prompt(param: str) -> ApiError:
    message = (
        f"There is no text in {param}: it is empty, or holds only special tokens. Did the client drop it?"
    )
    return invalid(param, message, "empty_prompt")


def output_limit(
    prompt_length: int,
    asked: int | None,
    default: int | None,
    context_limit: int,
    prompt_param: str,
    asked_param: str,
) -> int:
    """How many tokens may follow. With no limit given and no default, the rest of the context."""
    room = context_limit - prompt_length
    if room < (0 if asked == 0 else 1):
        raise _too_long(prompt_param, f"{prompt_length:,} tokens", context_limit)
    if asked is None:
        return min(room, default or room)
    if asked > room:
        raise invalid(
            asked_param,
            f"The prompt is too long: it has {prompt_length:,} tokens and {asked_param} is {asked:,}, "
            f"but the context holds {context_limit:,}. Lower {asked_param} to {room:,}, "
            "shorten the prompt, or raise --max-model-len.",
            "context_length_exceeded",
        )
    return asked
