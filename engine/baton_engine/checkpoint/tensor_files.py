"""Finds and opens the weight files in a model's folder.

The safetensors package validates each file, but the bytes are read here: its numpy reader has no bfloat16 or
fp8, and its torch reader would import torch in every worker.
"""

import contextlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors

from baton_config.model_files import read_object
from baton_config.settings import StartupError
from baton_engine.checkpoint.gguf import tensors as gguf_tensors
from baton_engine.checkpoint.open_file import OpenFile, blank_source
from baton_kernels.weights import Stored, Weight

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_LARGEST_HEADER = 100_000_000  # bytes, by the format's specification


def names(folder: Path) -> list[str]:
    """List the weight files' names. As in transformers, a single file takes precedence over an index."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    listed = read_object(folder / INDEX).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(name, str) for name in listed.values()):
        raise StartupError(f"{folder / INDEX} is damaged: it has no weight_map. Delete it and start again.")
    return sorted(set(listed.values()))


def _paths(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists() or (folder / INDEX).exists():
        return [folder / name for name in names(folder)]
    if found := sorted(folder.glob("*.safetensors")):
        return found
    raise StartupError(f"{folder} has no .safetensors file. Convert the weights, or give a GGUF file.")


def open_all(
    folder: Path, cache_folder: Path, files: contextlib.ExitStack, wanted: Callable[[str], object] = bool
) -> Mapping[str, Stored | Weight]:
    """List the tensors of the files that have any whose name is `wanted`. Those files stay open."""
    if (folder / gguf_tensors.LISTING).exists():
        return gguf_tensors.open_all(folder, cache_folder, files)
    tensors: dict[str, Stored] = {}
    for path in _paths(folder):
        try:
            with contextlib.ExitStack() as file:
                in_file = tensors_in(OpenFile(path, cache_folder, file))
                if not any(map(wanted, in_file)):
                    continue
                files.push(file.pop_all())
        except (OSError, safetensors.SafetensorError) as error:
            raise StartupError(
                f"Cannot read the weights in {path}: {error}. Download the file again."
            ) from None
        if duplicates := in_file.keys() & tensors.keys():
            raise StartupError(
                f"{min(duplicates)} is in {path.name} and in another file of {folder}. Remove one."
            )
        tensors |= in_file
    return tensors


def _read_header(read: Callable[[int, int], bytes]) -> tuple[dict[str, Any], int]:
    """Return a safetensors file's description of each tensor, and the offset at which their data start."""
    if not 0 < (size := int.from_bytes(read(0, 8), "little")) <= _LARGEST_HEADER:
        raise ValueError("it does not begin as a safetensors file does")
    header = dict(json.loads(read(8, size)))
    header.pop("__metadata__", None)
    return header, 8 + size


def outline(file_name: str, read: Callable[[int, int], bytes]) -> dict[str, Stored]:
    """List the tensors of a file that is not downloaded yet. They have types and shapes, but no values."""
    try:
        return {
            name: Stored(info["dtype"], tuple(info["shape"]), blank_source(name))
            for name, info in _read_header(read)[0].items()
        }
    except (ValueError, LookupError, TypeError) as error:
        raise StartupError(f"Cannot read the header of {file_name}: {error}.") from None


def tensors_in(file: OpenFile) -> dict[str, Stored]:
    """List the tensors of a safetensors file. Raises `SafetensorError` if it is damaged or cut short."""
    with safetensors.safe_open(f"/dev/fd/{file.fileno()}", "numpy"):
        header, data = _read_header(file.read)
    sources = file.sources(
        {name: [data + at for at in info["data_offsets"]] for name, info in header.items()}
    )
    return {name: Stored(info["dtype"], tuple(info["shape"]), sources[name]) for name, info in header.items()}
