"""Opens the tensors of an `mmproj` file under transformers' names, and in transformers' layouts."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from baton_config.model_files import read_object
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.gguf.tensors import LISTING, Entry, deinterleave, open_part, weight
from baton_kernels import ggml
from baton_kernels.weights import Floats, Source, Stored, Weight, constant

_PATCHES = "v.patch_embd.weight"
# Gemma 4's sound encoder, and a copy of a row of the language model's embedding.
_UNUSED = re.compile(r"(mm\.)?a\.|v\.token_embd\.img_break")


class _Names(NamedTuple):
    """As in `names`, a key without a suffix stands for all of a module's tensors."""

    model: Mapping[str, str]
    layers: str  # the prefix of the names in `layer`, before a layer's number
    layer: Mapping[str, str]


def _attention(module: str, output: str) -> dict[str, str]:
    return {f"attn_{name}": f"{module}.{name}_proj" for name in "qkv"} | {"attn_out": f"{module}.{output}"}


def _gated_mlp(module: str) -> dict[str, str]:
    return {f"ffn_{name}": f"{module}.{name}_proj" for name in ("gate", "up", "down")}


def _siglip(tower: str, projector: Mapping[str, str]) -> _Names:
    own = {
        "v.patch_embd": f"{tower}.embeddings.patch_embedding",
        "v.position_embd": f"{tower}.embeddings.position_embedding",
        "v.post_ln": f"{tower}.post_layernorm",
    }
    layer = {"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
    return _Names(
        {**own, **projector}, f"{tower}.encoder.layers", layer | _attention("self_attn", "out_proj")
    )


_GEMMA4_LINEARS = MappingProxyType(_attention("self_attn", "o_proj") | _gated_mlp("mlp"))
_QWEN = _Names(
    {
        "v.patch_embd": "visual.patch_embed.proj",
        "v.position_embd": "visual.pos_embed",
        "v.post_ln": "visual.merger.norm",
        "mm.0": "visual.merger.linear_fc1",
        "mm.2": "visual.merger.linear_fc2",
    },
    "visual.blocks",
    {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
    | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
)
_NAMES = MappingProxyType({
    "idefics3": _siglip("vision_model", {"mm.model.fc": "connector.modality_projection.proj"}),
    "gemma3": _siglip("vision_tower", {
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    }),
    "gemma4": _Names(
        {
            "v.patch_embd": "vision_tower.patch_embedder.input_proj",
            "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
            "v.std_bias": "vision_tower.std_bias",
            "v.std_scale": "vision_tower.std_scale",
            "mm.input_projection": "embed_vision.embedding_projection",
        },
        "vision_tower.encoder.layers",
        {
            **_GEMMA4_LINEARS,
            **{f"{name}.weight": f"{module}.linear.weight" for name, module in _GEMMA4_LINEARS.items()},
            "attn_q_norm": "self_attn.q_norm",
            "attn_k_norm": "self_attn.k_norm",
            "ln1": "input_layernorm",
            "attn_post_norm": "post_attention_layernorm",
            "ln2": "pre_feedforward_layernorm",
            "ffn_post_norm": "post_feedforward_layernorm",
        },
    ),
    "mistral3": _Names(
        {
            "v.patch_embd": "vision_tower.patch_conv",
            "v.pre_ln": "vision_tower.ln_pre",
            "mm.input_norm": "multi_modal_projector.norm",
            "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
            "mm.1": "multi_modal_projector.linear_1",
            "mm.2": "multi_modal_projector.linear_2",
        },
        "vision_tower.transformer.layers",
        {"ln1": "attention_norm", "ln2": "ffn_norm"}
        | _attention("attention", "o_proj")
        | _gated_mlp("feed_forward"),
    ),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
})  # fmt: skip


def open_all(
    folder: Path, config: Config, cache_folder: Path, files: contextlib.ExitStack
) -> dict[str, Stored | Weight]:
    """A tensor that transformers has no name for keeps its own, by which it is then refused."""
    family, vision = config.get("model_type"), Config(config.get("vision_config"))
    entries, sources = open_part(read_object(folder / LISTING)["mmproj"], cache_folder, files)
    tensors = {
        name: _tensor(entry, sources[name]) for name, entry in entries.items() if not _UNUSED.match(name)
    }

    def kernel(name: str) -> Floats:
        del tensors[name]
        return weight(entries[name], sources[name]).read().reshape(entries[name].shape)

    if family == "gemma3" and (name := "mm.soft_emb_norm.weight") in entries:
        tensors[name] = weight(entries[name], sources[name]) + -1.0  # the file has the 1 that the model adds
    elif family == "gemma4" and _PATCHES in entries:
        channels_last = np.moveaxis(kernel(_PATCHES), 1, -1)
        tensors[_PATCHES] = constant(channels_last.reshape(len(channels_last), -1))
    elif family.startswith("qwen") and {_PATCHES, f"{_PATCHES}.1"} <= entries.keys():  # one for each frame
        frames = np.stack([kernel(_PATCHES), kernel(f"{_PATCHES}.1")], 2)
        tensors[_PATCHES] = constant(frames.reshape(-1, *frames.shape[2:]))
    elif family == "mistral3":
        for name in [name for name in tensors if name.endswith(("attn_q.weight", "attn_k.weight"))]:
            tensors[name] = deinterleave(weight(entries[name], sources[name]), vision.heads)
    # Older converters gave SigLIP's two MLP matrices each other's names.
    up = entries.get("v.blk.0.ffn_up.weight")
    is_swapped = up is not None and up.shape[-1] != vision.count("hidden_size")
    return {_renamed(name, _NAMES[family], is_swapped): tensor for name, tensor in tensors.items()}


def _tensor(entry: Entry, source: Source) -> Stored | Weight:
    return (
        weight(entry, source) if entry.type in ggml.TYPES else Stored(entry.type, tuple(entry.shape), source)
    )


def _renamed(name: str, names: _Names, is_swapped: bool) -> str:
    table, prefix, own = names.model, "", name
    if layer := re.fullmatch(r"v\.blk\.(\d+)\.(.+)", name):
        table, prefix, own = names.layer, f"{names.layers}.{layer[1]}.", layer[2]
    module, _, suffix = own.rpartition(".")
    if is_swapped:
        module = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}.get(module, module)
    if own in table:
        return prefix + table[own]
    return f"{prefix}{table[module]}.{suffix}" if module in table else name
