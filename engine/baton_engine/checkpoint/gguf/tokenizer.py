"""Translates a GGUF file's tokenizer, chat templates and sampling defaults into Hugging Face's files."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from gguf import TokenType

from baton_config.settings import StartupError

Values = dict[str, Any]

_SPACE = "\u2581"
_CLITIC = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"  # llama.cpp knows only ASCII's cases
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


def _gpt4(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{_CLITIC}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased(digits: int, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Splitter(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary skips BPE (`ignore_merges`)
    bos: bool = False  # the default for add_bos_token


# GGUF stores only the pre-tokenizer's name, so its regexes are here.
_SPLITTERS = MappingProxyType({
    name: splitter
    for names, splitter in (
        ("gpt-2 phi-2 olmo", _Splitter((_GPT2,))),
        ("smollm starcoder refact", _Splitter((r"\p{N}", _GPT2))),
        ("llama3 llama-v3 llama-bpe falcon3 lfm2", _Splitter((_gpt4(3),), whole_words=True, bos=True)),
        ("dbrx smaug-bpe chatglm-bpe", _Splitter((_gpt4(3),))),
        ("glm4", _Splitter((_gpt4(3),), whole_words=True)),
        ("qwen2 deepseek-r1-qwen", _Splitter((_gpt4(1),))),
        ("qwen35", _Splitter((_gpt4(1, r"\p{L}\p{M}"),))),
        ("deepseek-v3", _Splitter(_DEEPSEEK)),
        ("tekken pixtral", _Splitter((_cased(1, ""),), whole_words=True, bos=True)),
        ("gpt-4o minimax-m2", _Splitter((_cased(3, f"{_CLITIC}?"),))),
    )
    for name in names.split()
})  # fmt: skip
# GGUF has room for three EOS ids, and often stores one. llama.cpp recognizes the others by name.
_EOS_NAMES = frozenset({
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>", "<|return|>",
    "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "[e~[",
})  # fmt: skip
_NAMED = MappingProxyType({"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"})
_SAMPLING = MappingProxyType({
    "temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
})  # fmt: skip


def files(metadata: Mapping[str, Any]) -> dict[str, Values]:
    """Return each file's content by its name. Raise KeyError if the metadata lacks a key."""
    tokens = metadata["tokenizer.ggml.tokens"]
    kinds = metadata.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens)
    vocabulary = {token: number for number, token in enumerate(tokens)}
    while kinds[len(vocabulary) - 1] == TokenType.UNUSED:  # rows that only pad the embedding
        vocabulary.popitem()
    named = {
        f"{name}_token": tokens[metadata[key]]
        for name, stem in _NAMED.items()
        if metadata.get(key := f"tokenizer.ggml.{stem}_token_id", len(tokens)) < len(vocabulary)
    }
    added = {
        token: kind != TokenType.USER_DEFINED
        for token, kind in zip(tokens, kinds, strict=True)
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    }
    stages, bos = _pipeline(metadata, vocabulary, added)
    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    tokenizer = stages | {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[token], "content": token, "special": special, **flags}
            | {"rstrip": _strips_right(metadata, token)}
            for token, special in added.items()
        ],
        "post_processor": _post_processor(metadata, tokens, bos),
    }
    return {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"}
        | named
        | _templates(metadata),
        "generation_config.json": _generation(metadata, {vocabulary[token] for token in _eos_tokens(added)}),
    }


def _pipeline(metadata: Mapping[str, Any], vocabulary: dict[str, int], added: Values) -> tuple[Values, bool]:
    """Return tokenizer.json's stages from normalizer to decoder, and the default for add_bos_token."""
    kind, model = metadata["tokenizer.ggml.model"], {"type": "BPE", "vocab": vocabulary}
    if kind == "gpt2":
        if (splitter := _SPLITTERS.get(name := metadata.get("tokenizer.ggml.pre", "default"))) is None:
            raise StartupError(
                f"The GGUF file's tokenizer.ggml.pre is {name!r}, and Baton knows {', '.join(_SPLITTERS)}. "
                "With another one, text would be cut into the wrong tokens."
            )
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        return {
            "normalizer": {"type": "NFC"} if metadata.get("tokenizer.ggml.normalizer.nfc") else None,
            "pre_tokenizer": {
                "type": "Sequence",
                "pretokenizers": [*map(_split, splitter.patterns), as_bytes],
            },
            "model": model | {"merges": _merges(metadata, vocabulary), "ignore_merges": splitter.whole_words},
            "decoder": as_bytes,
        }, splitter.bos
    if kind not in ("llama", "gemma4"):
        raise StartupError(f"The GGUF file's tokenizer is {kind!r}, and Baton reads gpt2, llama and gemma4.")

    normalizers: list[Values] = [_replace(" ", _SPACE)]
    decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if metadata.get("tokenizer.ggml.add_space_prefix", kind == "llama"):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    if kind == "llama":
        merges = _infer_merges(vocabulary, metadata["tokenizer.ggml.scores"], added)
    else:
        merges = _merges(metadata, vocabulary)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": model | {"merges": merges, "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }, True


def _split(pattern: str) -> Values:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _replace(old: str, new: str) -> Values:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _merges(metadata: Mapping[str, Any], vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.split(" ", 1) for merge in metadata["tokenizer.ggml.merges"])
    return [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _infer_merges(
    vocabulary: Mapping[str, int], scores: Sequence[float], added: Values
) -> list[tuple[str, str]]:
    """Derive BPE merges that act as SentencePiece does: the best-scoring pair first, leftmost on a tie."""
    pairs = [
        (token[:cut], token[cut:])
        for token in vocabulary
        if token not in added
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    return sorted(pairs, key=lambda pair: (-scores[vocabulary[pair[0] + pair[1]]], -len(pair[0])))


def _strips_right(metadata: Mapping[str, Any], token: str) -> bool:
    """Whether a token swallows the whitespace after it. Phi-3's do, and GGUF does not record that."""
    is_phi3 = (metadata["general.architecture"], metadata["tokenizer.ggml.model"]) == ("phi3", "llama")
    return is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")


def _post_processor(metadata: Mapping[str, Any], tokens: Sequence[str], bos: bool) -> Values:
    # Early Gemma 4 files turn off add_bos_token, although the model needs a BOS.
    bos = metadata.get("tokenizer.ggml.add_bos_token", bos) or metadata["tokenizer.ggml.model"] == "gemma4"
    wanted = {"bos": bos, "eos": metadata.get("tokenizer.ggml.add_eos_token")}
    ids = {name: metadata[f"tokenizer.ggml.{name}_token_id"] for name in wanted if wanted[name]}
    pieces = [
        {"SpecialToken" if name in ids else "Sequence": {"id": name, "type_id": 0}}
        for name in ("bos", "A", "eos")
        if name in (*ids, "A")
    ]
    special = {
        name: {"id": name, "ids": [number], "tokens": [tokens[number]]} for name, number in ids.items()
    }
    return {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": special}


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


def _generation(metadata: Mapping[str, Any], ends: set[int]) -> Values:
    keys = (f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
    # A sampler that transformers lacks keeps its GGUF key, so that the gateway can refuse it by name.
    defaults = {
        _SAMPLING.get(key.removeprefix("general.sampling."), key): value
        for key, value in metadata.items()
        if key.startswith("general.sampling.")
    }
    if defaults.get("repetition_penalty", 1) == 1:
        defaults.pop("general.sampling.penalty_last_n", None)
    if suppressed := metadata.get("tokenizer.ggml.suppress_tokens"):
        defaults["suppress_tokens"] = list(suppressed)
    ends = ends | set(metadata.get("tokenizer.ggml.eos_token_ids", ()))  # Ollama's key
    return defaults | {"eos_token_id": sorted(ends | {metadata[key] for key in keys if key in metadata})}
