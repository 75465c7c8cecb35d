"""GGUF files of a small Llama, written with the gguf package. tests/llama_cpp has llama.cpp write them."""

import json
import os
from pathlib import Path

import gguf
from safetensors.torch import load_file

from baton.download import models
from baton_engine.checkpoint.gguf import header
from baton_engine.settings import SourceSettings
from benchmarks.testbed import checkpoints
from tests.engine import driving

SIZES = {"hidden_size": 64, "intermediate_size": 96}


def folder(file):
    return models.fetch_config(str(file), SourceSettings(cache_dir=Path(os.environ["BATON_CACHE_DIR"])))


def load(file, **settings):
    return driving.load(folder(file), **settings)


def metadata(file):
    return header.read([file]).metadata


def contents(source):
    """Writes a checkpoint there, and returns its metadata and tensors as GGUF has them."""
    checkpoints.write_tokenizer(checkpoints.write(source, "llama", **SIZES))
    config, model = (json.loads((source / name).read_text()) for name in ("config.json", "tokenizer.json"))
    model, names, tensors = model["model"], gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # a head's halves alternate
            tensor = tensor.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
        tensors[names.get_name(name, [".weight"])] = tensor.float().numpy()
    return {
        "general.architecture": "llama",
        "llama.block_count": 2,
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": list(model["vocab"]),
        "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(model["vocab"]) - 3),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": checkpoints.CHAT_TEMPLATE,
    }, tensors


def save(file, metadata, tensors, kind=lambda name: "F32", **splitting):
    """`kind(name)` is a matrix's type. A value that is None is left out. Returns the first file."""
    writer = gguf.GGUFWriter(file, metadata["general.architecture"], **splitting)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            unsigned = type(value) is int
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            )
    for name, values in tensors.items():
        if values is not None:
            stored = gguf.GGMLQuantizationType[kind(name) if values.ndim > 1 else "F32"]
            writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(file)[0]
