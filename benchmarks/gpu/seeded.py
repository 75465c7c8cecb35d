"""Writes a Llama with seeded weights and a tokenizer of bytes, about as fast as the disk takes it."""

import json
import math
import string
from collections.abc import Mapping
from itertools import chain, islice, product
from pathlib import Path

import numpy as np
import tokenizers
import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


def write(folder: Path, sizes: Mapping[str, int]) -> Path:
    """`sizes` are keys of its config. Once it is whole, it is not written again."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    hidden, inner, vocabulary = sizes["hidden_size"], sizes["intermediate_size"], sizes["vocab_size"]
    queries, keys = (sizes[key] * sizes["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    layer = {
        "self_attn.q_proj": (queries, hidden), "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden), "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,), "post_attention_layernorm": (hidden,),
    }  # fmt: skip
    ends = {
        "model.embed_tokens": (vocabulary, hidden),
        "lm_head": (vocabulary, hidden),
        "model.norm": (hidden,),
    }
    layers = [
        {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
        for number in range(sizes["num_hidden_layers"])
    ]
    generator = np.random.default_rng(0)
    files: dict[str, str] = {}
    noise = torch.tensor(generator.standard_normal(1_000_003, np.float32) / math.sqrt(hidden)).bfloat16()

    def tensor(shape: tuple[int, ...]) -> torch.Tensor:
        turned, count = noise.roll(int(generator.integers(len(noise)))), math.prod(shape)
        values = turned.repeat(-(-count // len(noise)))[:count].view(shape)
        return values if len(shape) > 1 else values + 1

    for number, shapes in enumerate([ends, *layers]):
        tensors, file = (
            {f"{name}.weight": tensor(shape) for name, shape in shapes.items()},
            f"{number}.safetensors",
        )
        save_file(tensors, folder / file)
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    _write_tokenizer(folder, vocabulary)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16", **sizes}))
    return folder


def _write_tokenizer(folder: Path, size: int) -> None:
    words = map("".join, product(string.ascii_letters, repeat=3))
    tokens = islice(chain(["<unk>", "<s>", "</s>"], sorted(ByteLevel.alphabet()), words), size)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: at for at, token in enumerate(tokens)}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        ByteLevel(add_prefix_space=False),
        tokenizers.decoders.ByteLevel(),
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "</s>", "chat_template": _TEMPLATE})
    )
