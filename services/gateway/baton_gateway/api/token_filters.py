"""The request fields that favour tokens or rule them out: `logit_bias`, `bad_words`, `allowed_token_ids`."""

import re
from collections.abc import Collection, Iterable

from baton_gateway.api.prompts import check_token_ids
from baton_gateway.errors import invalid, quoted
from baton_gateway.text.tokenizer import Tokenizer

_MASK_BIAS = -1e8  # no logit outweighs this, and the engine still accepts it


def logit_bias(
    bias: dict[str, float], masked: Iterable[int], vocab_size: int
) -> tuple[tuple[int, float], ...]:
    by_id = {}
    for key, value in bias.items():
        if not re.fullmatch(r"-?[0-9]{1,18}", key):
            raise invalid(
                "logit_bias", f"The keys of logit_bias are token ids, and {quoted(key)} is not one."
            )
        by_id[int(key)] = value
    check_token_ids(by_id, vocab_size, "logit_bias")
    by_id |= {token: _MASK_BIAS for token in masked if 0 <= token < vocab_size}
    return tuple(sorted(by_id.items()))


def bad_word_tokens(words: Iterable[str], tokenizer: Tokenizer, vocab_size: int) -> list[tuple[int, ...]]:
    """Tokenize each word twice: as it begins a text, and as it follows a space."""
    spellings = {space + word.lstrip() for word in words for space in ("", " ")}
    encoded = {tuple(tokenizer.encode(text, add_special_tokens=False)) for text in spellings}
    return sorted(tokens for tokens in encoded if tokens and max(tokens) < vocab_size)


def allowed_mask(ids: Collection[int] | None, masked: set[int], vocab_size: int) -> bytes:
    """Return a bit for each token that may be sampled, or no bytes if the request allows them all."""
    if ids is None:
        return b""
    check_token_ids(ids, vocab_size, "allowed_token_ids")
    mask = bytearray(-(-vocab_size // 32) * 4)  # whole words, as a grammar's masks are
    for token in set(ids) - masked:
        mask[token // 8] |= 1 << token % 8
    if not any(mask):
        message = "Every one of allowed_token_ids is in bad_words, or suppressed by the model's own settings."
        raise invalid("allowed_token_ids", message)
    return bytes(mask)
