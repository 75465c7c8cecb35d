"""A GGUF file's tensors, with the names and the order of rows that transformers gives them."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from baton_config.model_files import read_object
from baton_config.settings import StartupError
from baton_engine.checkpoint.gguf.names import OF_FAMILY, OF_LAYER, OF_MODEL
from baton_engine.checkpoint.open_file import OpenFile
from baton_engine.loading.restart import ModelChangedError
from baton_kernels import ggml
from baton_kernels.weights import Source, Stored, Weight, constant, join, quantized

LISTING = "gguf.json"  # of the parts and their tensors, in the model's folder


class Entry(NamedTuple):
    type: str
    shape: list[int]
    start: int
    size: int


class FilePart(NamedTuple):
    path: str
    identity: list[str | int]
    tensors: dict[str, Entry]


_IN_THE_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# Where llama.cpp turns neighbouring dimensions of a head, and not half against half.
_PAIRED = ("llama", "mixtral", "ministral3", "smollm3", "granite", "granitemoe", "granitemoehybrid")
_VECTORS = ("ssm_a", "ssm_d", "ssm_norm")  # stored with more axes


def weight(entry: Entry, source: Source, *, vector: bool = False) -> Weight:
    """Matrices lie one below the other."""
    shape = math.prod(entry.shape[:-1]), entry.shape[-1]
    vector = vector or len(entry.shape) == 1
    if entry.type not in ggml.TYPES:
        return Weight(Stored(entry.type, (math.prod(shape),) if vector else shape, source))
    matrix = quantized(ggml.Ggml(entry.type, Stored("U8", (shape[0], entry.size // shape[0]), source)))
    return constant(matrix.read().ravel()) if vector else matrix


def open_all(folder: Path, cache_folder: Path, files: contextlib.ExitStack) -> dict[str, Weight]:
    config, entries, sources = read_object(folder / "config.json"), dict[str, Entry](), dict[str, Source]()
    for path, stamp, listed in read_object(folder / LISTING)["parts"]:
        try:
            file = OpenFile(Path(path), cache_folder, files)
        except OSError as error:
            raise StartupError(f"Cannot read the weights in {path}: {error.strerror}.") from None
        if file.identity != stamp:
            raise ModelChangedError(f"{path} was changed after the start. Start again to serve it.")
        own = {name: Entry(*entry) for name, entry in listed.items()}
        entries |= own
        sources |= file.sources({name: (each.start, each.start + each.size) for name, each in own.items()})

    family = config["model_type"]
    names = OF_MODEL | OF_LAYER | OF_FAMILY.get(family, {})
    if any(name.endswith(".ffn_gate_up_exps.weight") for name in entries):  # then both stay stacked
        prefix = names["ffn_down_exps"].partition("{}")[0]
        names["ffn_gate_up_exps.weight"] = f"{prefix}gate_up_proj"
        names["ffn_down_exps.weight"] = f"{prefix}down_proj"
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}

    def weights() -> Iterator[tuple[str, Weight]]:
        for name, entry in entries.items():
            layer, stem, suffix = _parsed(name)
            if stem == "ffn_gate_inp_shexp":  # one row, which most files store as a vector
                entry = entry._replace(shape=[1, entry.shape[-1]])
            found = weight(entry, sources[name], vector=suffix == ".bias" or stem in _VECTORS)
            if family in _PAIRED and stem in heads:
                found = _halves_apart(found, heads[stem])
            if family.startswith(("gemma3", "qwen3_5")) and stem.endswith("norm") and stem != "ssm_norm":
                found = found + -1.0  # it is stored with the 1 that the model adds
            for part, rows in _unmerged(stem, found, config):
                own = names.get(part + suffix) or names.get(part, part) + suffix
                own = own if layer is None else f"model.layers.{layer}.{own}"
                if "{}" in own:
                    height = len(rows) // entry.shape[0]
                    for expert in range(entry.shape[0]):
                        yield own.replace("{}", str(expert)), rows[expert * height : (expert + 1) * height]
                elif name not in _IN_THE_CONFIG:
                    yield own, rows

    named: dict[str, Weight] = {}
    for name, found in weights():
        if name in named:
            raise StartupError(f"Two tensors of the GGUF file stand for {name}. Convert the model again.")
        named[name] = found
    return named


def _unmerged(stem: str, rows: Weight, config: dict[str, Any]) -> list[tuple[str, Weight]]:
    if stem == "ssm_beta_alpha":
        return [("ssm_beta", rows[: len(rows) // 2]), ("ssm_alpha", rows[len(rows) // 2 :])]
    if stem == "attn_qkv_gate":
        gate = config.get("linear_num_value_heads", 0) * config.get("linear_value_head_dim", 0)
        return [("attn_qkv", rows[:-gate]), ("attn_gate", rows[-gate:])]
    return [(stem, rows)]


def _parsed(name: str) -> tuple[str | None, str, str]:
    parts = re.fullmatch(r"(?:blk\.(\d+)\.)?(.*?)(\.[^.]*)?", name, re.DOTALL)
    assert parts
    return parts[1], parts[2], parts[3] or ""


def _halves_apart(rows: Weight, heads: int) -> Weight:
    """In each head, the even rows and then the odd ones."""
    size = max(1, len(rows) // heads)
    return join(
        *(rows[first + odd : first + size : 2] for first in range(0, len(rows), size) for odd in (0, 1))
    )
