"""The regexes that cut text into words before byte-level BPE. GGUF stores only a name for them."""

from types import MappingProxyType
from typing import NamedTuple

_CLITIC = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"  # llama.cpp knows only ASCII's cases
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEFAULT = (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", r"[0-9]{3}")
_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff]+"  # DeepSeek's first tokenizers count every script from U+0800 on
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")
# DeepSeek-LLM lists the letters that have a case, and misses these.
_RARE_LETTERS = (
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab6f"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_RARE_LETTERS}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _CJK,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


def _gpt4(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{_CLITIC}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased(
    digits: int, ending: str, upper: str = _UPPER, lower: str = _LOWER, after_marks: str = r"\r\n/"
) -> str:
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[{after_marks}]*|{_SPACES}"


# The publisher's own pattern. llama.cpp's approximates it, and does not cut camelCase.
_KIMI = r"\p{Han}+|" + _cased(
    3,
    f"{_CLITIC}?",
    upper=r"[\p{L}\p{M}&&[^\p{Ll}\p{Han}]]",
    lower=r"[\p{L}\p{M}&&[^\p{Lu}\p{Lt}\p{Han}]]",
    after_marks=r"\r\n",
)


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each one cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary skips BPE (`ignore_merges`)
    bos: bool = False  # the default for add_bos_token


BY_NAME = MappingProxyType({
    name: pre_tokenizer
    for names, pre_tokenizer in (
        ("default", PreTokenizer(_DEFAULT)),
        ("gpt-2 phi-2 olmo gigachat a.x-4.0 mellum trillion granite-docling", PreTokenizer((_GPT2,))),
        ("smollm starcoder refact minerva-7b mellum2", PreTokenizer((r"\p{N}", _GPT2))),
        (
            "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2",
            PreTokenizer((_gpt4(3),), whole_words=True, bos=True),
        ),
        ("dbrx smaug-bpe chatglm-bpe", PreTokenizer((_gpt4(3),))),
        ("glm4 glm5", PreTokenizer((_gpt4(3),), whole_words=True)),
        ("qwen2 deepseek-r1-qwen kormo megrez", PreTokenizer((_gpt4(1),))),
        ("qwen35", PreTokenizer((_gpt4(1, r"\p{L}\p{M}"),))),
        ("deepseek-llm", PreTokenizer(_DEEPSEEK_LLM)),
        ("deepseek-coder", PreTokenizer(_DEEPSEEK_CODER)),
        ("deepseek-v3 joyai-llm", PreTokenizer(_DEEPSEEK_V3)),
        ("kimi-k2", PreTokenizer((_KIMI,), whole_words=True)),
        ("tekken pixtral", PreTokenizer((_cased(1, ""),), whole_words=True, bos=True)),
        ("gpt-4o minimax-m2 kanana2", PreTokenizer((_cased(3, f"{_CLITIC}?"),))),
    )
    for name in names.split()
})  # fmt: skip
