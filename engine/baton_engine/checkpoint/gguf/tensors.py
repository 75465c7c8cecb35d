"""Opens a GGUF file's tensors under transformers' names, and with transformers' order of rows."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from baton_config.model_files import read_object
from baton_config.settings import StartupError
from baton_engine.checkpoint.gguf.names import FAMILY_NAMES, LAYER_NAMES, MODEL_NAMES
from baton_engine.checkpoint.open_file import OpenFile, blank_source
from baton_engine.loading.restart import ModelChangedError
from baton_kernels import ggml
from baton_kernels.weights import Source, Stored, Weight, constant, join, quantized

LISTING = "gguf.json"  # in the model's folder. It lists the shards, any `mmproj` file, and their tensors


class Entry(NamedTuple):
    type: str
    shape: list[int]
    start: int
    size: int


class FilePart(NamedTuple):
    path: str
    identity: list[str | int] | None  # None for a file that is not downloaded yet
    tensors: dict[str, Entry]


IN_THE_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# For these families llama.cpp permutes q and k for interleaved (GPT-J) rope. Baton uses rotate-half (NeoX).
_INTERLEAVED = ("llama", "mixtral", "ministral3", "smollm3", "granite", "granitemoe", "granitemoehybrid")
_SHIFTED_NORMS = ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_VECTORS = ("ssm_a", "ssm_d")  # vectors that GGUF stores with extra axes


def weight(entry: Entry, source: Source, *, vector: bool = False) -> Weight:
    """Wrap a tensor as a vector, or as a matrix whose rows are all of its leading axes."""
    shape = math.prod(entry.shape[:-1]), entry.shape[-1]
    vector = vector or len(entry.shape) == 1
    if entry.type not in ggml.TYPES:
        return Weight(Stored(entry.type, (math.prod(shape),) if vector else shape, source))
    matrix = quantized(ggml.Ggml(entry.type, Stored("U8", (shape[0], entry.size // shape[0]), source)))
    return constant(matrix.read().ravel()) if vector else matrix


def open_part(
    part: list[Any], cache_folder: Path, files: contextlib.ExitStack
) -> tuple[dict[str, Entry], dict[str, Source]]:
    """Open a `FilePart`, as the listing stores it."""
    path, stamp, listed = part
    entries = {name: Entry(*entry) for name, entry in listed.items()}
    if stamp is None:
        return entries, {name: blank_source(name) for name in listed}
    try:
        file = OpenFile(Path(path), cache_folder, files)
    except OSError as error:
        raise StartupError(f"Cannot read the weights in {path}: {error.strerror}.") from None
    if file.identity != stamp:
        raise ModelChangedError(f"{path} was changed after the start. Start again to serve it.")
    return entries, file.sources({name: (own.start, own.start + own.size) for name, own in entries.items()})


def open_all(folder: Path, cache_folder: Path, files: contextlib.ExitStack) -> dict[str, Weight]:
    config, entries, sources = read_object(folder / "config.json"), dict[str, Entry](), dict[str, Source]()
    config = config.get("text_config", config)
    for shard in read_object(folder / LISTING)["parts"]:
        own_entries, own_sources = open_part(shard, cache_folder, files)
        entries |= own_entries
        sources |= own_sources

    family = config["model_type"]
    names = MODEL_NAMES | LAYER_NAMES | FAMILY_NAMES.get(family, {})
    if any(name.endswith(".ffn_gate_up_exps.weight") for name in entries):  # fused experts stay stacked
        prefix = names["ffn_down_exps"].partition("{}")[0]
        names["ffn_gate_up_exps.weight"] = f"{prefix}gate_up_proj"
        names["ffn_down_exps.weight"] = f"{prefix}down_proj"
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}

    def weights() -> Iterator[tuple[str, Weight]]:
        for name, entry in entries.items():
            layer, stem, suffix = _parse_name(name)
            if stem == "ffn_gate_inp_shexp":  # one row, which most files store as a vector
                entry = entry._replace(shape=[1, entry.shape[-1]])
            is_vector = suffix == ".bias" or stem.endswith("_norm") or stem in _VECTORS
            tensor = weight(entry, sources[name], vector=is_vector)
            if family in _INTERLEAVED and stem in heads:
                tensor = deinterleave(tensor, heads[stem])
            if family in _SHIFTED_NORMS and stem.endswith("norm") and stem != "ssm_norm":
                tensor = tensor + -1.0  # GGUF has already added the 1 that the model adds
            for part, rows in _split_fused(stem, tensor, config):
                hf_name = names.get(part + suffix) or names.get(part, part) + suffix
                hf_name = hf_name if layer is None else f"model.layers.{layer}.{hf_name}"
                if "{}" in hf_name:  # stacked experts
                    height = len(rows) // entry.shape[0]
                    for index in range(entry.shape[0]):
                        yield hf_name.replace("{}", str(index)), rows[index * height : (index + 1) * height]
                elif name not in IN_THE_CONFIG:
                    yield hf_name, rows

    named: dict[str, Weight] = {}
    for name, found in weights():
        if name in named:
            raise StartupError(f"Two tensors of the GGUF file stand for {name}. Convert the model again.")
        named[name] = found
    return named


def _split_fused(stem: str, rows: Weight, config: dict[str, Any]) -> list[tuple[str, Weight]]:
    if stem == "ssm_beta_alpha":
        return [("ssm_beta", rows[: len(rows) // 2]), ("ssm_alpha", rows[len(rows) // 2 :])]
    if stem == "attn_qkv_gate":
        gate = config.get("linear_num_value_heads", 0) * config.get("linear_value_head_dim", 0)
        return [("attn_qkv", rows[:-gate]), ("attn_gate", rows[-gate:])]
    return [(stem, rows)]


def _parse_name(name: str) -> tuple[str | None, str, str]:
    """Split `blk.3.attn_q.weight` into the layer, the stem and the suffix."""
    parts = re.fullmatch(r"(?:blk\.(\d+)\.)?(.*?)(\.[^.]*)?", name, re.DOTALL)
    assert parts
    return parts[1], parts[2], parts[3] or ""


def deinterleave(rows: Weight, heads: int) -> Weight:
    """Reorder each head's rows: the even ones first, and then the odd ones."""
    size = max(1, len(rows) // heads)
    return join(
        *(rows[first + odd : first + size : 2] for first in range(0, len(rows), size) for odd in (0, 1))
    )
