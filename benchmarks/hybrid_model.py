"""Write a seeded Qwen3.5 of a billion weights, with the layers of Qwen3.5-2B and SmolLM2's tokenizer."""

import argparse
import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from baton.download import models


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hybrid_model", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    config = AutoConfig.for_model(
        "qwen3_5_text", vocab_size=49_152, hidden_size=2048, intermediate_size=6144, num_hidden_layers=16,
        num_attention_heads=8, num_key_value_heads=2, head_dim=256, linear_num_key_heads=16,
        linear_num_value_heads=16, tie_word_embeddings=True, bos_token_id=1, eos_token_id=2,
    )  # fmt: skip
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)  # type: ignore[no-untyped-call]
    for file in models.fetch_config("HuggingFaceTB/SmolLM2-135M-Instruct").glob("tokenizer*"):
        shutil.copyfile(file, folder / file.name)


if __name__ == "__main__":
    main()
