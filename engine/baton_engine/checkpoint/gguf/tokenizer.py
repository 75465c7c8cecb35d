"""Translates a GGUF file's tokenizer, chat templates and sampling defaults into Hugging Face's files."""

import logging
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from gguf import TokenType

from baton_config.settings import StartupError
from baton_engine.checkpoint import bpe
from baton_engine.checkpoint.gguf import pre_tokenizers

logger = logging.getLogger(__name__)

Values = dict[str, Any]

_SPACE = "\u2581"
# GGUF has room for three EOS ids, and often stores one. llama.cpp recognizes the others by name.
_EOS_NAMES = frozenset({
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>", "<|return|>",
    "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "[e~[", "<|eot|>", "[EOS]", "[EOT]",
    "<EOT>", "<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>",
})  # fmt: skip
# Some exporters mark these as ordinary text, and a prompt would then spell them out. llama.cpp corrects that.
_ALWAYS_ADDED = _EOS_NAMES | {
    "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|fim_prefix|>", "<|fim_middle|>",
    "<|fim_suffix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>",
}  # fmt: skip
_SENTENCEPIECE_IDS = MappingProxyType({"unknown": 0, "bos": 1, "eos": 2})  # where the file gives none
_NAMED = MappingProxyType({"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"})
_SAMPLING = MappingProxyType({
    "temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
})  # fmt: skip


def files(metadata: Mapping[str, Any]) -> dict[str, Values]:
    """Return each file's content by its name. Raise KeyError if the metadata lacks a key."""
    tokens = [token or f"[EMPTY_{number}]" for number, token in enumerate(metadata["tokenizer.ggml.tokens"])]
    kinds = (metadata.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens))[: len(tokens)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    while kinds[len(vocabulary) - 1] == TokenType.UNUSED:  # rows that only pad the embedding
        vocabulary.popitem()
    ids = _special_ids(metadata, len(tokens))
    named = {
        f"{name}_token": tokens[ids[stem]]
        for name, stem in _NAMED.items()
        if ids.get(stem, len(tokens)) < len(vocabulary)
    }
    added = {
        token: kind != TokenType.USER_DEFINED
        for token, kind in zip(tokens, kinds, strict=True)
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        or (token in _ALWAYS_ADDED and token in vocabulary)
    }
    stages, bos = _pipeline(metadata, vocabulary, added)
    # Early Gemma 4 files turn off add_bos_token, although the model needs a BOS.
    bos = metadata.get("tokenizer.ggml.add_bos_token", bos) or metadata["tokenizer.ggml.model"] == "gemma4"
    wanted = {"bos": bos, "eos": metadata.get("tokenizer.ggml.add_eos_token")}
    tokenizer = stages | {
        "version": "1.0",
        "added_tokens": [
            bpe.added_token(token, vocabulary[token], special=special, rstrip=_strips_right(metadata, token))
            for token, special in added.items()
        ],
        "post_processor": bpe.post_processor(
            tokens, {name: ids[name] for name in wanted if wanted[name] and name in ids}
        ),
    }
    ends = {vocabulary[token] for token in _eos_tokens(added)}
    ends |= {ids[name] for name in ("eos", "eot", "eom") if name in ids}
    return {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"}
        | named
        | _templates(metadata),
        "generation_config.json": _generation(metadata, ends, len(tokens)),
    }


def _special_ids(metadata: Mapping[str, Any], size: int) -> dict[str, int]:
    """Read the special tokens' ids. One outside the vocabulary, such as -1, counts as absent."""
    defaults = _SENTENCEPIECE_IDS if metadata["tokenizer.ggml.model"] == "llama" else {}
    return dict(defaults) | {
        stem: number
        for stem in (*_NAMED.values(), "eot", "eom")
        if 0 <= (number := metadata.get(f"tokenizer.ggml.{stem}_token_id", -1)) < size
    }


def _pipeline(metadata: Mapping[str, Any], vocabulary: dict[str, int], added: Values) -> tuple[Values, bool]:
    """Return tokenizer.json's stages from normalizer to decoder, and the default for add_bos_token."""
    if (kind := metadata["tokenizer.ggml.model"]) == "gpt2":
        return _byte_level(metadata, vocabulary, added)
    if kind not in ("llama", "gemma4"):
        raise StartupError(f"The GGUF file's tokenizer is {kind!r}, and Baton reads gpt2, llama and gemma4.")

    normalizers: list[Values] = [_replace(" ", _SPACE)]
    decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if metadata.get("tokenizer.ggml.add_space_prefix", kind == "llama"):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    if kind == "llama":
        scores = metadata.get("tokenizer.ggml.scores") or [0] * len(metadata["tokenizer.ggml.tokens"])
        merges = bpe.infer_merges(vocabulary, added, lambda number: -scores[number])
    else:
        merges = _merges(metadata, vocabulary)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }, True


def _byte_level(
    metadata: Mapping[str, Any], vocabulary: dict[str, int], added: Values
) -> tuple[Values, bool]:
    if not (name := metadata.get("tokenizer.ggml.pre")):
        name = "default"
        logger.warning(
            "The GGUF file does not name its pre-tokenizer, so llama.cpp's default is used. "
            "A newer conversion of the model may answer better."
        )
    if (pre := pre_tokenizers.BY_NAME.get(name)) is None:
        raise StartupError(
            f"The GGUF file's tokenizer.ggml.pre is {name!r}, and Baton knows "
            f"{', '.join(pre_tokenizers.BY_NAME)}. With another one, text would be cut into the wrong tokens."
        )
    if name == "kimi-k2" and not metadata.get("tokenizer.ggml.merges"):  # as in tiktoken, an id is a rank
        merges = bpe.infer_merges(vocabulary, added)
    else:
        merges = _merges(metadata, vocabulary)
    normalizer = {"type": "NFC"} if metadata.get("tokenizer.ggml.normalizer.nfc") else None
    stages = bpe.byte_level(pre.patterns, vocabulary, merges, whole_words=pre.whole_words)
    return {"normalizer": normalizer} | stages, pre.bos


def _replace(old: str, new: str) -> Values:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _merges(metadata: Mapping[str, Any], vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    """Read the merges. One that names a token outside the vocabulary can never apply."""
    pairs = (merge.partition(" ") for merge in metadata["tokenizer.ggml.merges"])
    return [(a, b) for a, _, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _strips_right(metadata: Mapping[str, Any], token: str) -> bool:
    """Whether a token swallows the whitespace after it. Phi-3's do, and GGUF does not record that."""
    is_phi3 = (metadata["general.architecture"], metadata["tokenizer.ggml.model"]) == ("phi3", "llama")
    return is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")


def _templates(metadata: Mapping[str, Any]) -> Values:
    templates = [
        {"name": name or "default", "template": source}
        for key, source in metadata.items()
        for head, _, name in [key.removeprefix("tokenizer.").partition(".")]
        if head == "chat_template"
    ]
    return {"chat_template": templates} if templates else {}


def _eos_tokens(added: Values) -> frozenset[str]:
    """Pick the added tokens that end an answer. In Harmony, <|end|> ends only a message."""
    return (_EOS_NAMES - {"<|end|>"} if "<|return|>" in added else _EOS_NAMES).intersection(added)


def _generation(metadata: Mapping[str, Any], ends: set[int], size: int) -> Values:
    def known_ids(key: str) -> list[int]:
        return [number for number in metadata.get(f"tokenizer.ggml.{key}", ()) if 0 <= number < size]

    # A sampler that transformers lacks keeps its GGUF key, so that the gateway can refuse it by name.
    defaults = {
        _SAMPLING.get(key.removeprefix("general.sampling."), key): value
        for key, value in metadata.items()
        if key.startswith("general.sampling.")
    }
    if defaults.get("repetition_penalty", 1) == 1:
        defaults.pop("general.sampling.penalty_last_n", None)
    if suppressed := known_ids("suppress_tokens"):
        defaults["suppress_tokens"] = suppressed
    return defaults | {"eos_token_id": sorted(ends.union(known_ids("eos_token_ids")))}  # Ollama's key
