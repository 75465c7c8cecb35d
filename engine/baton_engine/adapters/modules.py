"""Relates a checkpoint's matrices to transformers' modules, on which adapters are trained.

They are mostly the same. But transformers has renamed a few modules, and llama.cpp's converter splits some
matrices and reorders others in ways that the model's graph follows and does not undo.
"""

import re
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.weights import text_model_name
from baton_engine.models.qwen3_5 import delta_net_widths
from baton_kernels.step import Ints

_RENAMED = (
    (re.compile(r"\.block_sparse_moe\."), ".mlp."),
    (re.compile(r"\.router\.layer\b"), ".router"),
    (re.compile(r"\.self_attn\.gate_proj\b"), ".self_attn.g_proj"),
    (re.compile(r"(\.experts\.\d+)\.w1\b"), r"\1.gate_proj"),
    (re.compile(r"(\.experts\.\d+)\.w3\b"), r"\1.up_proj"),
    (re.compile(r"(\.experts\.\d+)\.w2\b"), r"\1.down_proj"),
)


class ModuleRows(NamedTuple):
    """A matrix as a selection from a module's: it equals `weight[rows][:, columns]`."""

    module: str
    num_outputs: int  # of the whole module
    rows: Ints
    columns: Ints


def standard_name(name: str) -> str:
    """Give one spelling to the names that a module or its tensor has in different checkpoints."""
    name = text_model_name(name)
    for old, new in _RENAMED:
        name = old.sub(new, name)
    return name


def module_rows(name: str, shape: tuple[int, ...], config: Config) -> ModuleRows:
    """Find where the checkpoint's matrix `name`.weight comes from."""
    whole = ModuleRows(standard_name(name), shape[0], np.arange(shape[0]), np.arange(shape[1]))
    parent, _, own = whole.module.rpartition(".")
    if parent.endswith(".shared_mlp") and own in ("gate_proj", "up_proj"):  # Granite 4 in a GGUF file
        rows = whole.rows + (shape[0] if own == "up_proj" else 0)
        return ModuleRows(f"{parent}.input_linear", 2 * shape[0], rows, whole.columns)
    if parent.endswith(".linear_attn"):
        if config.get("model_type") == "qwen3_next" and own in ("in_proj_qkv", "in_proj_z"):
            rows = _sorted_by_part(config)
            own_rows = rows[: shape[0]] if own == "in_proj_qkv" else rows[-shape[0] :]
            return ModuleRows(f"{parent}.in_proj_qkvz", len(rows), own_rows, whole.columns)
        if config.flag("tiled_value_heads"):
            if own == "out_proj":
                return whole._replace(columns=_tiled(whole.columns, config))
            num_untiled = 2 * delta_net_widths(config)[0] if own == "in_proj_qkv" else 0
            whole.rows[num_untiled:] = _tiled(whole.rows[num_untiled:], config)
    return whole


def _sorted_by_part(config: Config) -> Ints:
    """Order the rows of Qwen3-Next's `in_proj_qkvz`, which come by key head, as all of q, k, v and z."""
    (keys, values, _), key_heads = delta_net_widths(config), config.count("linear_num_key_heads")
    by_head = np.arange(2 * (keys + values)).reshape(key_heads, -1)
    ends = list(accumulate(width // key_heads for width in (keys, keys, values)))
    return np.concatenate([part.ravel() for part in np.split(by_head, ends, axis=1)])


def _tiled(indices: Ints, config: Config) -> Ints:
    """Order value heads as Qwen3.5's GGUF files do: each key head's first, then its second, and so on."""
    key_heads = config.count("linear_num_key_heads")
    per_key_head = config.count("linear_num_value_heads") // key_heads
    return indices.reshape(key_heads, per_key_head, -1).swapaxes(0, 1).flatten()
