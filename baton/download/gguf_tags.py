"""Matches the tag in `owner/name:TAG` against the names of a repository's GGUF files."""

import re
from collections.abc import Iterable

from baton_engine.checkpoint.gguf import folder as gguf_folder

_TYPE = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|B?F16|F32|(MX|NV)FP4\w*)", re.IGNORECASE)
# Files that only accompany a model: vision towers and draft heads.
_COMPANION = re.compile(r"mmproj[^/]*$|(^|/)(mtp|eagle3?|dflash2?|dspark)[-_/]", re.IGNORECASE)


def models(names: Iterable[str]) -> list[str]:
    """List the GGUF models among a repository's files, each by its first part."""

    def is_model(name: str) -> bool:
        is_importance_matrix = "imatrix" in name.lower() and not _TYPE.search(name)
        return name.lower().endswith(".gguf") and not _COMPANION.search(name) and not is_importance_matrix

    return sorted({gguf_folder.parts(name)[0] for name in names if is_model(name)})


def matching(names: Iterable[str], tag: str) -> list[str]:
    """List the models that match a tag best, ignoring case. More than one means that it is ambiguous."""
    word = re.escape(_stem(tag))
    patterns = (
        rf"^{word}$",
        rf"(^|[-./])(?<!ud-){word}$",  # so that Q4_K_M does not also select Unsloth's UD-Q4_K_M
        rf"(^|[-._/]){word}$",
        rf"(^|[-._/]){word}[-./]",
    )
    stems = {name: _stem(name) for name in models(names)}
    matches = ([name for name, stem in stems.items() if re.search(pattern, stem)] for pattern in patterns)
    return next(filter(None, matches), [])


def tag_of(name: str, names: Iterable[str]) -> str:
    """Return a short tag that selects this model alone."""
    whole, known = gguf_folder.PART.sub("", name)[: -len(".gguf")], list(names)
    types = (match[0] for match in _TYPE.finditer(whole))
    return next((tag for tag in types if matching(known, tag) == [name]), whole)


def choices(names: Iterable[str]) -> str:
    known = list(names)
    return ", ".join(tag_of(name, known) for name in models(known))


def _stem(name: str) -> str:
    return gguf_folder.PART.sub("", name).lower().removesuffix(".gguf")
