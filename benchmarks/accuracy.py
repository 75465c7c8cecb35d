"""Size, and mean KL divergence from transformers in float32, of `--quantization int4` and of GGUF files."""

import argparse
import inspect
import textwrap
from pathlib import Path

import numpy as np
import tokenizers
import torch
from transformers import AutoModelForCausalLM

from baton.download import models
from baton_engine.loading import loader
from baton_engine.settings import EngineSettings
from baton_kernels.step import Chunk

_TOKENS = 1024


def _texts(folder: Path) -> dict[str, list[int]]:
    texts = {
        "prose": Path("/usr/share/common-licenses/GPL-3").read_text(),
        "code": inspect.getsource(textwrap),
    }
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return {name: tokenizer.encode(text).ids[:_TOKENS] for name, text in texts.items()}


def _truths(folder: Path, texts: dict[str, list[int]]) -> dict[str, torch.Tensor]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return {name: model(torch.tensor([ids])).logits[0].log_softmax(-1) for name, ids in texts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("model", help="of a family whose layers all keep their whole KV")
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE.gguf")
    arguments = parser.parse_args()
    folder = models.fetch_weights(arguments.model, EngineSettings())
    texts = _texts(folder)
    truths = _truths(folder, texts)
    for file in (None, *arguments.files):
        settings = EngineSettings(quantization="none" if file else "int4", max_num_batched_tokens=256)
        engine = loader.load(models.fetch_weights(str(file or folder), settings), settings)
        size = file.stat().st_size if file else engine.spec.encoded_graph.weight_bytes()
        print(f"{file.name if file else 'int4'}: {size / 1e6:,.0f} MB", end="")
        for name, ids in texts.items():
            rows = []
            for start in range(0, len(ids), 256):
                chunk = ids[start : start + 256]
                engine.runner.run([Chunk(chunk, start, list(range(_TOKENS // 16)), 0, len(chunk))], [])
                rows.append(engine.runner.logits(len(chunk)))
            truth, logprobs = truths[name], torch.tensor(np.concatenate(rows)).log_softmax(-1)
            print(f", {name} {(truth.exp() * (truth - logprobs)).sum(-1).mean():.4f}", end="")
        print(flush=True)


if __name__ == "__main__":
    main()
