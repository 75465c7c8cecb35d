"""Chooses the labels by which a model answers a decision's question, and reads their probabilities.

A label is told from the others by its first token, so one step of the model answers a question.
"""

import decimal
import math
import string
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice, product
from typing import NamedTuple

from baton_gateway.text.tokenizer import Tokenizer

_MAX_LABEL_LENGTH = 64


class Label(NamedTuple):
    text: str
    tokens: frozenset[int]  # with which a reply may begin it: after a space or not, and capitalized or not


def _first_tokens(tokenizer: Tokenizer, spellings: Sequence[str]) -> frozenset[int]:
    """The line break stands for a template's last token, after which SentencePiece adds no space."""
    firsts: set[int] = set()
    for lead, spelling in product(("", " ", "\n"), spellings):
        tokens = tokenizer.encode(lead + spelling, add_special_tokens=False)
        firsts.update(islice((token for token in tokens if tokenizer.token_bytes(token).strip()), 1))
    return frozenset(firsts)


def own_labels(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Label] | None:
    """Return the options' own words as labels, unless their first tokens cannot tell them apart."""
    if not all(text.isprintable() and 0 < len(text.strip()) <= _MAX_LABEL_LENGTH for text in texts):
        return None
    labels = [Label(text, _first_tokens(tokenizer, [text, text[0].upper() + text[1:]])) for text in texts]
    tokens = [token for label in labels for token in label.tokens]
    is_plain = all(label.tokens for label in labels) and not set(tokens) & set(tokenizer.added.values())
    return labels if is_plain and len(set(tokens)) == len(tokens) else None


@lru_cache(16)
def letter_labels(tokenizer: Tokenizer) -> list[Label]:
    """Return A to Z, and then the pairs of letters that the model writes as one token."""
    letters = string.ascii_uppercase

    def whole_tokens(text: str) -> Iterator[int]:
        for token in _first_tokens(tokenizer, [text]):
            if tokenizer.token_bytes(token).strip() == text.encode():
                yield token

    texts = chain(letters, map("".join, product(letters, repeat=2)))
    return [Label(text, tokens) for text in texts if (tokens := frozenset(whole_tokens(text)))]


def probabilities(labels: Sequence[Label], logits: Mapping[int, float]) -> list[float]:
    """Take the softmax over these labels alone. `decimal` gives the same bits on every host, unlike libm."""
    context = decimal.Context(24, traps=[])
    largest = max(logits[token] for label in labels for token in label.tokens)
    weights = [
        math.fsum(float(context.exp(decimal.Decimal(logits[token] - largest))) for token in label.tokens)
        for label in labels
    ]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
