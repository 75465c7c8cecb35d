"""Validates prompts and output lengths. A prompt is never empty, and is never truncated unless asked."""

from collections.abc import Collection, Sequence

from baton_gateway.errors import ApiError, invalid
from baton_gateway.fleet.dispatcher import Capacity
from baton_gateway.images.pictures import Picture, locate
from baton_gateway.images.vision import Vision
from baton_gateway.limits import MAX_TEXT_LENGTH
from baton_gateway.text.tokenizer import Tokenizer
from baton_wire.images import ImageError, PromptImage

CONTEXT_OVERFLOW = "context_length_exceeded"

_WAYS_TO_FIT = {
    "model": "which is all that the model allows. Shorten it.",
    "max_model_len": "which --max-model-len set. Shorten it, or raise that.",
    "kv_cache_memory": "which is all that the KV pool holds. Shorten it, or raise --kv-cache-memory.",
}


def too_long_error(param: str, size: str, capacity: Capacity) -> ApiError:
    # Agents compact when they read Anthropic's "prompt is too long: N tokens > M", and some parse N and M.
    return invalid(
        param,
        f"The prompt is too long: {size} tokens > {capacity.context_limit - 1} maximum. With the output, the "
        f"context holds {capacity.context_limit:,} tokens, {_WAYS_TO_FIT[capacity.context_bound]}",
        CONTEXT_OVERFLOW,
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
    text: str,
    tokenizer: Tokenizer,
    capacity: Capacity | None,
    param: str,
    *,
    add_special_tokens: bool,
    has_images: bool = False,
) -> list[int]:
    if capacity and (least := len(text) // tokenizer.longest_token) > capacity.context_limit:
        raise too_long_error(param, f"at least {least}", capacity)  # it is not worth tokenizing
    check_text_length(text, param)
    ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    if tokenizer.special.issuperset(ids) and not has_images:
        raise empty_prompt_error(param)
    return ids


def locate_images(
    pictures: Sequence[Picture], prompt: list[int], vision: Vision | None, param: str
) -> tuple[PromptImage, ...]:
    try:
        return locate(pictures, prompt, vision.image_token) if vision and pictures else ()
    except ImageError as error:
        raise invalid(param, str(error)) from None


def empty_prompt_error(param: str) -> ApiError:
    message = (
        f"There is no text in {param}: it is empty, or holds only special tokens. Did the client drop it?"
    )
    return invalid(param, message, "empty_prompt")


def fit_output(limit: int | None, prompt_length: int, capacity: Capacity, prompt_param: str) -> int:
    """Return how many tokens may follow a prompt. Agents ask for more than fits, so `limit` gives way."""
    room = capacity.context_limit - prompt_length
    if room < (0 if limit == 0 else 1):
        raise too_long_error(prompt_param, str(prompt_length), capacity)
    return room if limit is None else min(room, limit)
