"""Builds the model folder that stands in for a GGUF file: config, tokenizer, templates and tensor listing."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from baton_config.settings import StartupError
from baton_engine.checkpoint import derived_folder
from baton_engine.checkpoint.gguf.tensors import LISTING

if TYPE_CHECKING:
    from baton_engine.checkpoint.gguf.header import Header

logger = logging.getLogger(__name__)

PART = re.compile(r"-([0-9]{5})-of-([0-9]{5})(?=\.gguf$)", re.IGNORECASE)
_FILES = (
    "config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json",
    "preprocessor_config.json", LISTING,
)  # fmt: skip
_TOWER_TYPES = ("bf16", "f16", "f32")  # the best first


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


def mmproj_files(names: Iterable[str]) -> list[str]:
    """List the files that hold a vision tower, the best first."""

    def rank(name: str) -> int:
        return next((at for at, kind in enumerate(_TOWER_TYPES) if kind in name.lower()), len(_TOWER_TYPES))

    return sorted(sorted(name for name in names if re.search(r"(?i)mmproj[^/]*\.gguf$", name)), key=rank)


def of(file: Path, cache_folder: Path) -> Path:
    """Return the cached folder for a GGUF file and any `mmproj` file beside it, and write it if necessary."""
    paths = [file.absolute().with_name(name) for name in parts(file.name)]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise StartupError(f"{file} comes in {len(paths)} parts, and {missing[0]} is not beside it.")
    beside = (path.name for path in paths[0].parent.glob("*") if path not in paths and path.is_file())
    towers = [paths[0].with_name(name) for name in mmproj_files(beside)]

    def derive() -> dict[str, Any]:
        from baton_engine.checkpoint.gguf import header  # only a first start imports the gguf package

        logger.info("Reading the header of %s", paths[0])
        files = translate(model := header.read(paths))
        return files | _with_tower(towers, model, files)

    code = sorted(Path(__file__).parent.glob("*.py"))
    return derived_folder.cached(cache_folder / "gguf", [*paths, *towers], code, _FILES, derive)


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
    return files | {"preprocessor_config.json": {}, LISTING: {"parts": header.parts}}


def _with_tower(paths: list[Path], model: "Header", files: dict[str, Any]) -> dict[str, Any]:
    """Return the files that a tower changes. Of those that fit, one with the model's name is preferred."""
    from baton_engine.checkpoint.gguf import header, mmproj

    fitting = []
    for path in paths:
        try:
            tower = header.read([path])
            fitting.append((tower, mmproj.translate(tower, model, files)))
        except StartupError as error:
            logger.warning("The vision tower in %s is not used. %s", path, error)
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            logger.warning("The vision tower in %s is not used. Its metadata is damaged: %r.", path, error)
    if not fitting:
        return {}
    name = model.metadata.get("general.name")
    tower, configs = min(fitting, key=lambda each: each[0].metadata.get("general.name") != name)
    logger.info("The vision tower is in %s", tower.parts[0].path)
    return configs | {LISTING: files[LISTING] | {"mmproj": tower.parts[0]}}
