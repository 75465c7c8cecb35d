"""Save SmolLM2 as a Phi-3 LongRoPE model: a small one with trained weights, for tests and load tests.

Up to the boundary it computes what SmolLM2 computes. Past it every rotary frequency changes, as in Phi-3.5,
but so mildly that the text stays fluent, unless a server keeps the KV from before the boundary.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from baton.download import models
from baton.flags import argument_type
from baton_config.settings import StartupError, whole_number
from baton_engine.settings import EngineSettings

_FUSED = (("qkv_proj", "q_proj", "k_proj", "v_proj"), ("gate_up_proj", "gate_proj", "up_proj"))


def write(source: Path, out: Path, boundary: int) -> Path:
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    weights = load_file(source / "model.safetensors")
    for whole, first, *rest in _FUSED:
        for name in [name for name in weights if f".{first}." in name]:
            parts = [weights.pop(name.replace(first, part)) for part in (first, *rest)]
            weights[name.replace(first, whole)] = torch.cat(parts)
    save_file(weights, out / "model.safetensors", {"format": "pt"})

    config = json.loads((source / "config.json").read_bytes())
    pairs = config["hidden_size"] // config["num_attention_heads"] // 2
    config |= {
        "model_type": "phi3",
        "architectures": ["Phi3ForCausalLM"],
        "original_max_position_embeddings": boundary,
        "rope_scaling": {
            "rope_type": "longrope",
            "short_factor": [1.0] * pairs,
            # The fastest rotation is slowed by 4%, and the slowest by half.
            "long_factor": [round(1.04 + 0.96 * (pair / (pairs - 1)) ** 4, 4) for pair in range(pairs)],
            "attention_factor": 1.0,
        },
    }
    (out / "config.json").write_text(json.dumps(config, indent=2))
    return out


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.longrope_model", description=__doc__)
    parser.add_argument("out", type=Path, metavar="FOLDER")
    parser.add_argument(
        "--boundary",
        type=argument_type(whole_number(2, 8191)),
        default=4096,
        help="the longest short sequence (default: %(default)s)",
    )
    arguments = parser.parse_args()
    try:
        source = models.fetch_weights("HuggingFaceTB/SmolLM2-135M-Instruct", EngineSettings())
        print(f"Serve it with: baton serve {write(source, arguments.out, arguments.boundary)}")
    except (StartupError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
