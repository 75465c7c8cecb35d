"""Builds the parts of a tokenizer.json for a BPE vocabulary that was published in another format."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

Values = dict[str, Any]
Merges = list[tuple[str, str]]


def infer_merges(
    vocabulary: Mapping[str, int], added: Container[str], rank: Callable[[int], float] = float
) -> Merges:
    """Derive merges that act as SentencePiece and tiktoken do: the pair of the lowest-ranked token first.

    `rank` takes a token's id. By default the id is the rank, as in tiktoken.
    """
    pairs = [
        (token[:cut], token[cut:])
        for token in vocabulary
        if token not in added
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    return sorted(pairs, key=lambda pair: (rank(vocabulary[pair[0] + pair[1]]), -len(pair[0])))


def byte_level(
    patterns: Sequence[str], vocabulary: Mapping[str, int], merges: Merges, *, whole_words: bool
) -> Values:
    """Return the pre-tokenizer, model and decoder. With `whole_words`, a word that is a token skips BPE."""
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    ]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": whole_words},
        "decoder": as_bytes,
    }


def added_token(content: str, number: int, *, special: bool = True, rstrip: bool = False) -> Values:
    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    return {"id": number, "content": content, "special": special, **flags, "rstrip": rstrip}


def post_processor(tokens: Sequence[str], ids: Mapping[str, int]) -> Values:
    """Put `ids["bos"]` before a text and `ids["eos"]` after it, where `ids` has them."""
    pieces = [
        {"SpecialToken" if name in ids else "Sequence": {"id": name, "type_id": 0}}
        for name in ("bos", "A", "eos")
        if name in (*ids, "A")
    ]
    special = {
        name: {"id": name, "ids": [number], "tokens": [tokens[number]]} for name, number in ids.items()
    }
    return {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": special}
