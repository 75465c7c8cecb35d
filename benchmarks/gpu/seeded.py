"""Models of any family with seeded weights and a tokenizer of bytes, in memory or on disk."""

import json
import math
import string
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from baton_engine import models
from baton_engine.checkpoint import quantization
from baton_engine.checkpoint.weights import Placeholders, TracedTensors
from baton_engine.loading.model_spec import ModelSpec
from baton_engine.settings import EngineSettings
from baton_kernels.weights import Source, Stored, Weight

_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
_PERIOD = 2_000_006  # bytes, after which a tensor repeats. Half of it is prime, so no two rows are equal


class SeededTensors(Placeholders):
    """Tensors that are slices of one noise buffer, at offsets hashed from their names. Vectors are near 1."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__(quantization.Scheme())
        noise = torch.tensor(np.random.default_rng(0).standard_normal(_PERIOD // 2, np.float32))
        small = noise / math.sqrt(hidden_size)
        self._matrices, self._vectors = (
            each.bfloat16().view(torch.uint8).numpy().tobytes() for each in (small, small + 1)
        )
        self.tensors: dict[str, tuple[tuple[int, ...], Source]] = {}

    def weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        noise, start = self._matrices if len(shape) > 1 else self._vectors, 2 * zlib.crc32(name.encode())

        def fetch(offset: int, size: int) -> bytes:
            at = (start + offset) % _PERIOD
            whole, rest = divmod(size, _PERIOD)
            turned = noise[at:] + noise[:at] if size > _PERIOD - at else noise[at : at + size]
            return b"".join([turned] * whole + [turned[:rest]])

        _, source = self.tensors.setdefault(name, (shape, Source(fetch, lambda: name)))
        return Weight(Stored("BF16", super().weight(name, shape).shape, source))


def write_config(folder: Path, config: Mapping[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16", **config}))
    return folder


def _traced(folder: Path, settings: EngineSettings) -> tuple[ModelSpec, SeededTensors]:
    sized = ModelSpec.read_unsized(folder, settings)
    tensors = SeededTensors(sized.config.count("hidden_size"))
    traced = TracedTensors(tensors)
    return replace(sized, traced_graph=models.trace(sized.config, traced), tensors=traced), tensors


def spec(folder: Path, settings: EngineSettings) -> ModelSpec:
    """Return the model of the config in `folder`, with weights that are generated as they are read."""
    return _traced(folder, settings)[0]


def write(folder: Path, config: Mapping[str, Any]) -> Path:
    """Write a seeded checkpoint, unless `folder` already holds a complete one."""
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return folder
    tensors = _traced(write_config(folder, config), EngineSettings())[1].tensors

    def save(name: str) -> str:
        shape, source = tensors[name]
        data = torch.frombuffer(bytearray(source.fetch(0, 2 * math.prod(shape))), dtype=torch.bfloat16)
        save_file({name: data.view(shape)}, folder / f"{name}.safetensors")
        return f"{name}.safetensors"

    with ThreadPoolExecutor(4) as threads:
        files = dict(zip(tensors, threads.map(save, tensors), strict=True))
    _write_tokenizer(folder, config["vocab_size"])
    index.write_text(json.dumps({"weight_map": files}))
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
