"""Checks the GGUF metadata outside the architecture's prefix, and refuses any key that Baton does not know.

Forks of llama.cpp add keys under their own prefixes that change how the tensors must be read.
"""

import re
from collections.abc import Mapping
from typing import Any

from baton_config.settings import StartupError

_HONOURED = re.compile(
    r"""tokenizer\.ggml\.(model|pre|tokens|token_type|scores|merges|suppress_tokens|normalizer\.nfc)
    | tokenizer\.ggml\.(add_bos_token|add_eos_token|add_space_prefix|\w+_token_ids?)
    | tokenizer\.chat_template(\..+)?
    | general\.sampling\.(temp|top_k|top_p|min_p|penalty_repeat)
    | split\..+
    """,
    re.VERBOSE,
)
_IGNORED = re.compile(
    r"""general\.(?!sampling\.).+                                 # descriptions of the model
    | (quantize|imatrix|mradermacher)\..+                         # how the file was made
    | [\w-]+\.(author|url|license|source|commit|version|quantized_\w+)  # a publisher's stamp
    | tokenizer\.(chat_templates|huggingface\.json)               # duplicates of other keys
    | tokenizer\.ggml\.(token_type_count|add_sep_token)           # for pairs of texts
    | tokenizer\.ggml\.clean_spaces                               # Baton never tidies a model's text
    | general\.sampling\.(xtc_threshold|mirostat_tau|mirostat_eta)  # for samplers that must be off
    """,
    re.VERBOSE,
)
_IGNORED_WHEN_OFF = re.compile(
    r"""tokenizer\.ggml\.(add_\w+_token|normalizer\.\w+|remove_extra_whitespaces|precompiled_charsmap)
    | tokenizer\.ggml\.dna_auto_tags
    | general\.sampling\.(xtc_probability|mirostat)
    """,
    re.VERBOSE,
)


def _is_known(key: str, metadata: Mapping[str, Any]) -> bool:
    if key == "general.sampling.penalty_last_n":  # -1 means all tokens, which is what Baton penalizes
        return bool(metadata[key] == -1 or metadata.get("general.sampling.penalty_repeat", 1) == 1)
    if key == "tokenizer.ggml.metaspace.prepend_scheme":  # SentencePiece follows add_space_prefix instead
        return bool(metadata[key] == "never" or metadata.get("tokenizer.ggml.model") == "llama")
    if _HONOURED.fullmatch(key) or _IGNORED.fullmatch(key):
        return True
    return bool(_IGNORED_WHEN_OFF.fullmatch(key)) and not metadata[key]


def check(metadata: Mapping[str, Any], architecture: str) -> None:
    if (kind := metadata.get("general.type", "model")) != "model":
        raise StartupError(f"The GGUF file's general.type is {kind!r}. Give the file of a whole model.")
    others = (key for key in metadata if not key.startswith(f"{architecture}."))
    if unknown := sorted(key for key in others if not _is_known(key, metadata)):
        raise StartupError(
            f"The GGUF file sets {', '.join(unknown)}, which Baton cannot honour, so the answers could be "
            "wrong. Choose another file of this model. A key that is only a description can be taken out "
            "with `gguf-new-metadata --remove-metadata KEY`."
        )
