"""A GGUF file's tensors, with the names and the order of rows that transformers gives them."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from baton_engine.open_file import OpenFile
from baton_engine.restart import ModelChangedError
from baton_kernels import ggml
from baton_kernels.weights import Source, Stored, Weight, constant, join, quantized
from baton_wire.folder import read_object
from baton_wire.settings import StartupError

LISTING = "gguf.json"  # of the parts and their tensors, in the model's folder


class Entry(NamedTuple):
    type: str
    shape: list[int]
    start: int
    size: int


class Part(NamedTuple):
    path: str
    identity: list[str | int]
    tensors: dict[str, Entry]


_OF_MODEL = MappingProxyType({
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
})  # fmt: skip
# A key without a suffix stands for both the weight and the bias. {} is an expert's number.
_OF_LAYER = MappingProxyType({
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
})  # fmt: skip


def _experts(
    prefix: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> dict[str, str]:
    names = {"gate": gate, "up": up, "down": down}
    return {f"ffn_{part}_exps": f"{prefix}experts.{{}}.{name}" for part, name in names.items()}


_GEMMA = MappingProxyType(
    {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
)
_OF_FAMILY = MappingProxyType({
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "mixtral": _experts("mlp.", "w1", "w3", "w2"),
    "minimax_m2": _experts("mlp.", "w1", "w3", "w2") | {"exp_probs_b.bias": "mlp.e_score_correction_bias"},
    "granitemoe": _experts("block_sparse_moe.") | {"ffn_gate_inp": "block_sparse_moe.router"},
    "gpt_oss": {"ffn_gate_inp": "mlp.router"},
    "gemma3_text": dict(_GEMMA),
    "gemma4_text": _GEMMA | _experts("") | {
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    },
})  # fmt: skip
_IN_THE_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# Where llama.cpp turns neighbouring dimensions of a head, and not half against half.
_PAIRED = ("llama", "mixtral", "ministral3", "smollm3", "granite", "granitemoe")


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
    names = _OF_LAYER | _OF_FAMILY.get(family, {})
    if any(name.endswith(".ffn_gate_up_exps.weight") for name in entries):  # then both stay stacked
        prefix = names["ffn_down_exps"].partition("{}")[0]
        names["ffn_gate_up_exps.weight"] = f"{prefix}gate_up_proj"
        names["ffn_down_exps.weight"] = f"{prefix}down_proj"
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}

    def weights() -> Iterator[tuple[str, Weight]]:
        for name, entry in entries.items():
            layer, stem, suffix = _parsed(name)
            found = weight(entry, sources[name], vector=suffix == "bias")
            if family in _PAIRED and stem in heads:
                found = _halves_apart(found, heads[stem])
            if family == "gemma3_text" and stem.endswith("norm"):  # stored with the 1 that the model adds
                found = found + -1.0
            table, prefix = (_OF_MODEL, "") if layer is None else (names, f"model.layers.{layer}.")
            own = prefix + (table.get(f"{stem}.{suffix}") or f"{table.get(stem, stem)}.{suffix}")
            if "{}" in own:
                rows = len(found) // entry.shape[0]
                for expert in range(entry.shape[0]):
                    yield own.replace("{}", str(expert)), found[expert * rows : (expert + 1) * rows]
            elif name not in _IN_THE_CONFIG:
                yield own, found

    return dict(weights())


def _parsed(name: str) -> tuple[str | None, str, str]:
    match = re.match(r"blk\.(\d+)\.", name)
    stem, _, suffix = name[match.end() if match else 0 :].rpartition(".")
    return match[1] if match else None, stem, suffix


def _halves_apart(rows: Weight, heads: int) -> Weight:
    """In each head, the even rows and then the odd ones."""
    size = max(1, len(rows) // heads)
    return join(
        *(rows[first + odd : first + size : 2] for first in range(0, len(rows), size) for odd in (0, 1))
    )
