"""Builds the model folder that stands in for a GGUF file: config, tokenizer, templates and tensor listing."""

import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from baton_config.settings import StartupError
from baton_engine.checkpoint import derived_folder
from baton_engine.checkpoint.gguf.tensors import LISTING

if TYPE_CHECKING:
    from baton_engine.checkpoint.gguf.header import Header

logger = logging.getLogger(__name__)

PART = re.compile(r"-([0-9]{5})-of-([0-9]{5})(?=\.gguf$)", re.IGNORECASE)
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json", LISTING)


def is_gguf(file: Path) -> bool:
    """Tell by the name or by the first bytes, since Ollama names its files `sha256-...`."""
    try:
        with file.open("rb") as opened:
            return file.suffix.lower() == ".gguf" or opened.read(4) == b"GGUF"
    except OSError as error:
        raise StartupError(f"Cannot read {file}: {error.strerror}.") from None


def parts(name: str) -> list[str]:
    """List all the shards of a split GGUF file, given the name of any one."""
    if (match := PART.search(name)) is None:
        return [name]
    count = max(1, int(match[2]))
    return [PART.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)]


def of(file: Path, cache_folder: Path) -> Path:
    """Return the cached folder for a GGUF file, and write it if necessary."""
    paths = [file.absolute().with_name(name) for name in parts(file.name)]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise StartupError(f"{file} comes in {len(paths)} parts, and {missing[0]} is not beside it.")

    def derive() -> dict[str, Any]:
        from baton_engine.checkpoint.gguf import header  # only a first start imports the gguf package

        logger.info("Reading the header of %s", paths[0])
        return translate(header.read(paths))

    code = sorted(Path(__file__).parent.glob("*.py"))
    return derived_folder.cached(cache_folder / "gguf", paths, code, _FILES, derive)


def translate(header: "Header") -> dict[str, Any]:
    """Return the content of each of the folder's files."""
    from baton_engine.checkpoint.gguf import config, fused, tokenizer

    name = header.parts[0].path
    try:
        header = fused.split_qkv(header)
        files = {"config.json": config.translate(header), **tokenizer.files(header.metadata)}
    except KeyError as error:
        raise StartupError(f"{name} lacks {error.args[0]}, so it is no whole model.") from None
    except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError) as error:
        raise StartupError(f"The metadata in {name} is damaged: {error}. Download the file again.") from None
    return files | {LISTING: {"parts": header.parts}}
