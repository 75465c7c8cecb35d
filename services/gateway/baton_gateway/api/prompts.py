"""Validates prompts and output lengths. A prompt is never empty, and is never truncated unless asked."""

from collections.abc import Collection
from typing import NamedTuple

from baton_gateway.errors import ApiError, invalid
from baton_gateway.limits import MAX_TEXT_LENGTH
from baton_gateway.text.tokenizer import Tokenizer


def _too_long_error(param: str, size: str, context_limit: int) -> ApiError:
    # litellm and LangChain recognize this error by the words "prompt is too long".
    return invalid(
        param,
        f"The prompt is too long: it has {size}, but the context holds {context_limit:,} tokens, "
        "output included. Shorten it, or raise --max-model-len.",
        "context_length_exceeded",
    )


def check_token_ids(ids: Collection[int], vocab_size: int, param: str) -> None:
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
        raise _too_long_error(param, f"{len(text):,} characters", context_limit)
    check_text_length(text, param)
    ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    if tokenizer.special.issuperset(ids):
        raise empty_prompt_error(param)
    return ids


def empty_prompt_error(param: str) -> ApiError:
    message = (
        f"There is no text in {param}: it is empty, or holds only special tokens. Did the client drop it?"
    )
    return invalid(param, message, "empty_prompt")


class OutputLimit(NamedTuple):
    """A request's limit on the length of its output."""

    requested: int | None = None  # is refused if it does not fit in the context
    param: str = "max_tokens"  # the field that it came from
    default: int | None = None  # applies if none was requested, and is lowered to fit

    @property
    def is_set(self) -> bool:
        return self.requested is not None or self.default is not None

    def max_tokens(self, prompt_length: int, context_limit: int, prompt_param: str) -> int:
        room = context_limit - prompt_length
        if room < (0 if self.requested == 0 else 1):
            raise _too_long_error(prompt_param, f"{prompt_length:,} tokens", context_limit)
        if self.requested is None:
            return min(room, self.default or room)
        if self.requested > room:
            message = (
                f"The prompt is too long: it has {prompt_length:,} tokens and {self.param} is "
                f"{self.requested:,}, but the context holds {context_limit:,}. "
                f"Lower {self.param} to {room:,}, shorten the prompt, or raise --max-model-len."
            )
            raise invalid(self.param, message, "context_length_exceeded")
        return self.requested
