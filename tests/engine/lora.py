"""Seeded LoRA adapters that PEFT writes, PEFT as their oracle, and engines that run them."""

import math
import os
import re
import warnings
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from baton_engine.adapters.peft_files import read_adapter
from baton_engine.settings import LoraSettings
from baton_kernels.backend import LowRank, Replacement
from benchmarks.testbed.checkpoints import noise
from tests.engine import driving

ABSORBED = "kv_b_proj"
EVERY_KIND = {
    "enable_lora_experts": True,
    "enable_lora_embeddings": True,
    "enable_lora_norms": True,
    "max_lora_trained_tokens": 1000,
}


def write(folder, base, seed=0, save_embedding_layers="auto", **config):
    """By default it adapts every linear module that Baton can adapt, the head among them."""
    model = driving.Oracle(base).model
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    if model.config.model_type == "nemotron_h":  # PEFT refuses it, since fused Mamba kernels would skip it
        linears = [name for name in linears if not name.endswith("out_proj")]
    usual = {"r": 4, "lora_alpha": 6, "target_modules": [name for name in linears if ABSORBED not in name]}
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, LoraConfig(**usual | config))
        for name, tensor in model.named_parameters():
            if "lora_" in name:  # large enough that a misplaced row changes the logits
                values = noise(f"{seed} {name}", tensor.shape) * 0.5 / math.sqrt(tensor.shape[-1])
                tensor.data.copy_(torch.tensor(values))  # in place, so that tied matrices stay tied
            elif tensor.requires_grad:  # a replaced module, or trained tokens
                tensor.data = tensor.data * torch.tensor(1 + 0.3 * noise(f"{seed} {name}", tensor.shape))
        model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return folder


def write_every_kind(folder, base):
    """Adapt the experts and the embeddings, and replace the head and every norm."""
    model = driving.Oracle(base).model
    text = {name: own for name, own in model.named_modules() if not re.search("vis|audio|projector", name)}
    stacks = (name for name, own in model.named_parameters() if ".experts." in name and own.ndim == 3)
    norms = (name for name, own in text.items() if "RMSNorm" in type(own).__name__ and [*own.parameters()])
    return write(
        folder,
        base,
        target_modules=[name for name, own in text.items() if isinstance(own, torch.nn.Embedding)],
        target_parameters=[*stacks] or None,
        modules_to_save=["lm_head", *norms],
    )


def oracle(folder, base):
    peer = driving.Oracle(base)
    with warnings.catch_warnings(action="ignore"):
        peer.model = PeftModel.from_pretrained(peer.model, folder, torch_device="cpu")
    return peer


def load(base, max_loras=2, max_lora_rank=8, room=None, **settings):
    return driving.load(base, lora=LoraSettings(True, max_loras, max_lora_rank, **room or {}), **settings)


def read(folder, engine):
    return read_adapter(folder, engine.adapter_layout, Path(os.environ["BATON_CACHE_DIR"]))


def seeded(layout, seed, rank=4, only=""):
    """Make an adapter in memory, for the modules that have `only` in their names and have room."""

    def matrix(name, *shape):
        return noise(f"{seed} {name}", shape) * 0.5 / math.sqrt(shape[-1])

    def rows(name, shape):
        ids = np.arange(1, shape[0], 3)[: layout.max_trained_tokens] if len(shape) == 2 else np.arange(1)
        return Replacement(ids, matrix(name, len(ids), shape[-1]) + (len(shape) == 1))

    return layout.fit(
        {
            name: LowRank(matrix(f"{name} a", rank, inputs), matrix(f"{name} b", outputs, rank))
            for name, (outputs, inputs) in layout.shapes.items()
            if only in name
        },
        {
            name: rows(name, own.shape)
            for name, own in layout.replaceable.items()
            if own.targets and only in name
        },
    )


def generate(engine, requests, max_tokens=8, **sampling):
    """All at once. A request is a prompt and its adapter, if any. Returns each one's picks or failure."""
    sequences = [
        driving.add(
            engine, prompt, range(len(prompt), len(prompt) + max_tokens), str(number), adapter=own, **sampling
        )
        for number, (prompt, own) in enumerate(requests)
    ]
    return driving.finish(engine, {sequence: [] for sequence in sequences})
