"""Serves a Mistral checkpoint whose only tokenizer is `tekken.json`, the file of mistral-common.

Its folder in the cache has the files that transformers' format would have, and links to the rest.
"""

import base64
import contextlib
from pathlib import Path
from typing import Any

from baton_config.model_files import read_object
from baton_config.settings import StartupError
from baton_engine.checkpoint import bpe, derived_folder, tekken_template

FILE = "tekken.json"

_FILES = ("tokenizer.json", "tokenizer_config.json")
_NAMED = (("unk_token", "<unk>"), ("bos_token", "<s>"), ("eos_token", "</s>"), ("pad_token", "<pad>"))
# Files up to version 7 may leave these out.
_FIRST_SPECIAL_TOKENS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]",
    "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
)  # fmt: skip


def with_tokenizer(source: Path, cache_folder: Path) -> Path:
    """Return a folder with the model and a tokenizer.json. That is `source`, unless it needs converting."""
    if (source / "tokenizer.json").exists() or not (source / FILE).is_file():
        return source
    inputs = [source / name for name in (FILE, "tokenizer_config.json")]
    code = [Path(module) for module in (__file__, bpe.__file__, tekken_template.__file__)]
    folder = derived_folder.cached(
        cache_folder / "tekken", list(filter(Path.exists, inputs)), code, _FILES, lambda: _translate(source)
    )
    _link(source, folder)
    return folder


def _link(source: Path, folder: Path) -> None:
    """Link the files that `source` has now, since its weights may have been downloaded or replaced."""
    wanted = {path.name: path for path in source.iterdir() if path.name not in _FILES}
    try:
        for link in filter(Path.is_symlink, folder.iterdir()):
            if link.readlink() != wanted.get(link.name):
                link.unlink(missing_ok=True)
        for name, path in wanted.items():
            with contextlib.suppress(FileExistsError):
                (folder / name).symlink_to(path)
    except OSError as error:
        raise StartupError(
            f"Cannot link the files of {source} in {folder}: {error.strerror}. "
            "Choose another folder with --cache-dir."
        ) from None


def _translate(source: Path) -> dict[str, Any]:
    tekken = read_object(source / FILE)
    try:
        special = _special_tokens(tekken)
        tokenizer = _tokenizer(tekken, special)
        version = int(tekken["config"]["version"].removeprefix("v"))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise StartupError(f"{source / FILE} is not a Tekken tokenizer: {error!r}.") from None
    settings: dict[str, Any] = {name: token for name, token in _NAMED if token in special}
    if template := tekken_template.of(version, can_think="[THINK]" in special):
        settings["chat_template"] = template
    settings |= {key: value for key, value in read_object(source / _FILES[1]).items() if value is not None}
    return dict(
        zip(_FILES, (tokenizer, settings | {"tokenizer_class": "PreTrainedTokenizerFast"}), strict=True)
    )


def _special_tokens(tekken: dict[str, Any]) -> list[str]:
    listed = {entry["rank"]: entry["token_str"] for entry in tekken.get("special_tokens") or ()}
    named = listed or dict(enumerate(_FIRST_SPECIAL_TOKENS))
    count = tekken["config"]["default_num_special_tokens"]
    return [named.get(number, f"<SPECIAL_{number}>") for number in range(count)]


def _tokenizer(tekken: dict[str, Any], special: list[str]) -> dict[str, Any]:
    """The special tokens come first. The file lists more ordinary ones than the model has rows for."""
    from baton_config.vocabulary import byte_level_piece  # here, so that the engine runs without msgspec

    entries = tekken["vocab"][: tekken["config"]["default_vocab_size"] - len(special)]
    tokens = [*special, *(byte_level_piece(base64.b64decode(entry["token_bytes"])) for entry in entries)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    merges = bpe.infer_merges(vocabulary, set(special))
    return bpe.byte_level([tekken["config"]["pattern"]], vocabulary, merges, whole_words=True) | {
        "version": "1.0",
        "added_tokens": [bpe.added_token(token, number) for number, token in enumerate(special)],
        "post_processor": bpe.post_processor(tokens, {"bos": special.index("<s>")}),
    }
