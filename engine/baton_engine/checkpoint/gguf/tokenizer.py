"""The tokenizer, chat templates and sampling defaults in a GGUF file, as the hub's files have them."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from gguf import TokenType

from baton_config.settings import StartupError

Values = dict[str, Any]

_SPACE = "\u2581"
_ENDING = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"  # llama.cpp knows only ASCII's cases
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
)


def _gpt4(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{_ENDING}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased(digits: int, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


class _Splitter(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is taken without merging
    bos: bool = False  # unless the file says


# A file only names the way in which text is cut into words.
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
        ("gpt-4o minimax-m2", _Splitter((_cased(3, f"{_ENDING}?"),))),
    )
    for name in names.split()
})  # fmt: skip
# A file has room for three ids that end an answer, and often has one. llama.cpp knows the rest by name.
_ENDS = frozenset({
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>", "<|return|>",
    "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "[e~[",
})  # fmt: skip
_NAMED = MappingProxyType({"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"})
_SAMPLING = MappingProxyType({
    "temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
})  # fmt: skip


def files(metadata: Mapping[str, Any]) -> dict[str, Values]:
    """Raises KeyError for a key that the file lacks."""
    tokens = metadata["tokenizer.ggml.tokens"]
    kinds = metadata.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens)
    vocabulary = {token: number for number, token in enumerate(tokens)}
    while kinds[len(vocabulary) - 1] == TokenType.UNUSED:  # rows that only pad the embedding
        vocabulary.popitem()
    named = {
        f"{name}_token": tokens[metadata[key]]
        for name, own in _NAMED.items()
        if metadata.get(key := f"tokenizer.ggml.{own}_token_id", len(tokens)) < len(vocabulary)
    }
    added = {
        token: kind != TokenType.USER_DEFINED
        for token, kind in zip(tokens, kinds, strict=True)
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    }
    stages, bos = _stages(metadata, vocabulary, added)
    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    tokenizer = stages | {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[token], "content": token, "special": special, **flags}
            | {"rstrip": _eats_blanks(metadata, token)}
            for token, special in added.items()
        ],
        "post_processor": _framing(metadata, tokens, bos),
    }
    return {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"}
        | named
        | _templates(metadata),
        "generation_config.json": _generation(metadata, {vocabulary[each] for each in _ends(added)}),
    }


def _stages(metadata: Mapping[str, Any], vocabulary: dict[str, int], added: Values) -> tuple[Values, bool]:
    """All that turns text into ids and back, and whether a text begins with BOS unless the file says."""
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
            "model": model | {"merges": _listed(metadata, vocabulary), "ignore_merges": splitter.whole_words},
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
        merges = _by_score(vocabulary, metadata["tokenizer.ggml.scores"], added)
    else:
        merges = _listed(metadata, vocabulary)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": model | {"merges": merges, "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }, True


def _split(pattern: str) -> Values:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _replace(old: str, new: str) -> Values:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _listed(metadata: Mapping[str, Any], vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.split(" ", 1) for merge in metadata["tokenizer.ggml.merges"])
    return [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _by_score(vocabulary: Mapping[str, int], scores: Sequence[float], added: Values) -> list[tuple[str, str]]:
    """SentencePiece joins the pair that makes the best token, and of equals the first, which then grows."""
    pairs = [
        (token[:cut], token[cut:])
        for token in vocabulary
        if token not in added
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    return sorted(pairs, key=lambda pair: (-scores[vocabulary[pair[0] + pair[1]]], -len(pair[0])))


def _eats_blanks(metadata: Mapping[str, Any], token: str) -> bool:
    """Those after it, as Phi-3's markers do. The file does not say so."""
    is_phi3 = (metadata["general.architecture"], metadata["tokenizer.ggml.model"]) == ("phi3", "llama")
    return is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")


def _framing(metadata: Mapping[str, Any], tokens: Sequence[str], bos: bool) -> Values:
    # Early files of Gemma 4 deny the BOS that it needs.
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


def _ends(added: Values) -> frozenset[str]:
    """In Harmony, <|end|> closes a message, and the answer goes on."""
    return (_ENDS - {"<|end|>"} if "<|return|>" in added else _ENDS).intersection(added)


def _generation(metadata: Mapping[str, Any], ends: set[int]) -> Values:
    keys = (f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
    # A sampler that has no name on the hub keeps its key, so that the gateway can refuse it by that.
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
