"""Seeded LoRA adapters that PEFT writes, PEFT as their oracle, and engines that run them."""

import math
import os
import warnings
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from baton_engine.adapters.peft_files import read_adapter
from baton_engine.settings import LoraSettings
from baton_kernels.backend import LowRank
from benchmarks.testbed.checkpoints import noise
from tests.engine import driving

ABSORBED = "kv_b_proj"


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
                tensor.data = torch.tensor(
                    noise(f"{seed} {name}", tensor.shape) * 0.5 / math.sqrt(tensor.shape[-1])
                )
        model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return folder


def oracle(folder, base):
    peer = driving.Oracle(base)
    with warnings.catch_warnings(action="ignore"):
        peer.model = PeftModel.from_pretrained(peer.model, folder, torch_device="cpu")
    return peer


def load(base, max_loras=2, max_lora_rank=8, **settings):
    return driving.load(base, lora=LoraSettings(True, max_loras, max_lora_rank), **settings)


def read(folder, engine):
    return read_adapter(folder, engine.adapter_layout, Path(os.environ["BATON_CACHE_DIR"]))


def seeded(layout, seed, rank=4, only=""):
    """Make an adapter in memory, for the modules that have `only` in their names."""

    def matrix(name, *shape):
        return noise(f"{seed} {name}", shape) * 0.5 / math.sqrt(shape[-1])

    return layout.fit(
        {
            name: LowRank(matrix(f"{name} a", rank, inputs), matrix(f"{name} b", outputs, rank))
            for name, (outputs, inputs) in layout.shapes.items()
            if only in name
        }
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
