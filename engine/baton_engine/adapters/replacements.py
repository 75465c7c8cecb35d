"""Reads the weights that an adapter has in place of the model's: `modules_to_save`, and trained tokens."""

from collections.abc import Mapping

import numpy as np

from baton_engine.adapters.adapter import MERGE_ADVICE, AdapterError
from baton_engine.adapters.layout import HEAD, AdapterLayout
from baton_engine.adapters.modules import standard_name
from baton_engine.adapters.peft_config import PeftConfig
from baton_engine.checkpoint.weights import EMBEDDINGS
from baton_kernels.backend import Replacement
from baton_kernels.weights import Stored, Weight

_TRAINED_TOKENS = ".token_adapter.trainable_tokens_delta"


def is_embedding(name: str) -> bool:
    return f"{name}.weight" in EMBEDDINGS


def read_replacements(
    tensors: Mapping[str, Stored], config: PeftConfig, layout: AdapterLayout
) -> tuple[dict[str, Replacement], dict[str, Stored]]:
    """Return the replaced rows of each module, and the tensors that are not replacements."""
    replaced, others = {}, {}
    is_tied = layout.config.flag("tie_word_embeddings")
    for key, tensor in tensors.items():
        module = key.removesuffix(_TRAINED_TOKENS).removesuffix(".weight")
        name, has_tokens = standard_name(module), key.endswith(_TRAINED_TOKENS)
        if name not in layout.replaceable or not (has_tokens or config.saves(module, loosely=True)):
            others[key] = tensor
        elif not has_tokens:
            replaced[name] = _read(name, tensor, None, layout)
        elif (tokens := config.trained_tokens(module, is_embedding=is_embedding(name))) is not None:
            replaced[name] = _read(name, tensor, tokens, layout)
        elif not (is_tied and name == HEAD):  # which follows the embedding
            raise AdapterError(f"It has {key}, which trainable_token_indices does not name. Save it again.")
    for name in list(filter(is_embedding, replaced)) if is_tied and HEAD not in replaced else ():
        if config.ties_weights or config.trained_tokens(name, is_embedding=True):
            replaced[HEAD] = replaced[name]
            if config.saves(name):
                others = {key: each for key, each in others.items() if standard_name(key) != f"{HEAD}.weight"}
    for name in sorted(layout.replaceable.keys() - replaced.keys()):
        if config.saves(name) or config.trained_tokens(name, is_embedding=is_embedding(name)):
            raise AdapterError(f"It has no weights for {name}, which its config replaces. Save it again.")
    return replaced, others


def _read(name: str, tensor: Stored, tokens: list[int] | None, layout: AdapterLayout) -> Replacement:
    """Read a whole weight, or else its rows for these tokens."""
    whole = layout.replaceable[name].shape
    if tensor.shape != (expected := whole if tokens is None else (len(tokens), whole[-1])):
        way_out = "Use the model that it was trained on."
        if tokens is None and tensor.shape[1:] == whole[1:] != ():
            way_out = f"Baton cannot resize a model's vocabulary. {MERGE_ADVICE}"
        raise AdapterError(f"Its weights for {name} have the shape {tensor.shape}, not {expected}. {way_out}")
    ids = np.arange(whole[0] if len(whole) == 2 else 1) if tokens is None else np.array(tokens, np.int64)
    if not len(ids) or len(set(ids.tolist())) < len(ids):
        raise AdapterError(f"Its trainable_token_indices for {name} are empty or repeat. Save it again.")
    if ids.max() >= whole[0]:
        raise AdapterError(
            f"It trains token {ids.max()}, but {name} has {whole[0]:,} rows, and Baton cannot resize a "
            f"model's vocabulary. {MERGE_ADVICE}"
        )
    layout.check_replaced(name, len(ids))
    order = ids.argsort()
    return Replacement(ids[order], Weight(tensor).read().reshape(len(ids), -1)[order])
