"""Small seeded checkpoints, written by transformers, and adapters for them."""

import copy
import hashlib
import itertools
import json
import math
import shutil
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

BOUNDARY = 100  # of the small LongRoPE model, and no multiple of a block
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n"
)

SMALL: dict[str, Any] = {
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}

_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {
    "gemma3": _TOWER,
    "gemma4": _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    "gemma4_unified": {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 16, "output_proj_dims": 32},
    "qwen3_5": {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 64,
    },
    "mistral3": _TOWER | {"model_type": "pixtral"},
}


def longrope(pairs: int, boundary: int) -> dict[str, Any]:
    return {
        "original_max_position_embeddings": boundary,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 10_000.0,
            "short_factor": [1 + pair / 50 for pair in range(pairs)],
            "long_factor": [1.3 + pair for pair in range(pairs)],
        },
    }


def noise(name: str, shape: Sequence[int]) -> NDArray[np.float32]:
    """Return uniform noise of variance 1, made from a hash so that every host gets the same bits."""
    words = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * math.prod(shape)), "<i2")
    return np.reshape(words * np.float32(math.sqrt(3) / 2**15), shape)


def write(
    folder: Path,
    family: str,
    *,
    dtype: str = "bfloat16",
    seed: int = 0,
    tokenizer: Path | None = None,
    shard: str = "1GB",
    wrapper: str | None = None,
    **fields: Any,
) -> Path:
    """Write a checkpoint. `tokenizer` is SmolLM2's folder, and `wrapper` is a multimodal model type."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    if tokenizer:
        fields = {"vocab_size": 49_152, "tie_word_embeddings": True} | fields
    if family == "gemma4_text":
        fields = {"vocab_size_per_layer_input": (SMALL | fields)["vocab_size"]} | fields
    config = AutoConfig.for_model(family, **copy.deepcopy(SMALL | fields))
    if wrapper:
        tied = {"tie_word_embeddings": config.tie_word_embeddings}
        config = AutoConfig.for_model(wrapper, text_config=config, vision_config=VISION[wrapper], **tied)
    model = (AutoModelForImageTextToText if wrapper else AutoModelForCausalLM).from_config(config)  # type: ignore[no-untyped-call]
    # Far larger than the usual start, so that attention is sharp and a fault in it changes the logits.
    for name, tensor in model.state_dict().items():
        values = torch.tensor(noise(f"{seed} {name}", tensor.shape))
        if tensor.dim() > 1:
            tensor.copy_(values * (1.5 / math.sqrt(tensor.shape[-1])))
        elif family.startswith("gemma4") and "q_norm" in name:  # its scores have no scale of their own
            tensor.copy_((0.2 * values + 1) / 8)
        elif name.endswith("A_log"):  # so that the state remembers dozens of tokens
            tensor.copy_(values - 3)
        else:
            tensor.copy_(0.2 * values + ("norm" in name or "scal" in name))
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    for file in tokenizer.glob("tokenizer*") if tokenizer else ():
        shutil.copyfile(file, folder / file.name)
    return folder


def write_adapter(
    folder: Path,
    base: Path,
    seed: int,
    rank: int = 4,
    targets: tuple[str, ...] = ("self_attn.o_proj", "mlp.up_proj"),
) -> Path:
    """Write a LoRA adapter for the `targets` in each layer of `base`, which has one file of weights."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {}
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    with safe_open(base / "model.safetensors", "numpy") as weights:
        for name in weights.keys():  # noqa: SIM118 (it is no dict)
            if (module := name.removesuffix(".weight")).endswith(targets):
                outputs, inputs = weights.get_slice(name).get_shape()
                for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                    values = noise(f"{seed} {module} {half}", shape) * np.float32(0.2)
                    tensors[f"base_model.model.{module}.lora_{half}.weight"] = values
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def write_tokenizer(folder: Path) -> Path:
    """Write a byte-level tokenizer of `SMALL`'s size: three markers, the bytes, and pairs of letters."""
    import tokenizers
    from tokenizers.models import BPE
    from tokenizers.pre_tokenizers import ByteLevel

    markers, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], sorted(ByteLevel.alphabet())
    merges = list(itertools.product("Ġ" + string.ascii_lowercase, string.ascii_letters))
    merges = merges[: SMALL["vocab_size"] - len(markers) - len(alphabet)]
    tokens = [*markers, *alphabet, *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(markers)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "GPT2Tokenizer", "eos_token": markers[2], "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
