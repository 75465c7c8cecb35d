"""Size, and mean KL divergence from transformers in float32, of `--quantization int4` and of other files."""

import argparse
import inspect
import json
import textwrap
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
from transformers import AutoModelForCausalLM

from baton.download import models
from baton_engine.loading import loader
from baton_engine.settings import EngineSettings
from baton_kernels.step import Chunk
from baton_kernels.weights import Floats

_TOKENS, _CHUNK_TOKENS = 1024, 256


class _Model(NamedTuple):
    size: int  # of the weights, in bytes
    logits: Callable[[list[int], int], Floats]  # takes a text's next chunk, and the position where it starts


def _texts(folder: Path) -> dict[str, list[int]]:
    texts = {
        "prose": Path("/usr/share/common-licenses/GPL-3").read_text(),
        "code": inspect.getsource(textwrap),
        "held out": topics[
            "execmodel"
        ],  # int4's bit widths were chosen on the other two. Tune nothing on it.
    }
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return {name: tokenizer.encode(text).ids[:_TOKENS] for name, text in texts.items()}


def _truths(folder: Path, texts: dict[str, list[int]]) -> dict[str, torch.Tensor]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return {name: model(torch.tensor([ids])).logits[0].log_softmax(-1) for name, ids in texts.items()}


def _baton(path: Path) -> _Model:
    """Run a GGUF file as it is, or a checkpoint's folder in int4."""
    settings = EngineSettings(
        quantization="none" if path.is_file() else "int4", max_num_batched_tokens=_CHUNK_TOKENS
    )
    engine = loader.load(models.fetch_weights(str(path), settings), settings)

    def logits(ids: list[int], start: int) -> Floats:
        engine.runner.run([Chunk(ids, start, list(range(_TOKENS // 16)), 0, len(ids))], [])
        return engine.runner.logits(len(ids))

    return _Model(path.stat().st_size if path.is_file() else engine.spec.encoded_graph.weight_bytes(), logits)


def _openvino(folder: Path, properties: dict[str, str]) -> _Model:
    import openvino

    request = openvino.compile_model(folder / "openvino_model.xml", "CPU", properties).create_infer_request()

    def logits(ids: list[int], start: int) -> Floats:
        if start == 0:
            request.reset_state()
        inputs = {
            "input_ids": np.array([ids]),
            "position_ids": start + np.arange(len(ids))[None],
            "attention_mask": np.ones((1, start + len(ids)), np.int64),
            "beam_idx": np.zeros(1, np.int32),
        }
        return np.array(request.infer(inputs)["logits"][0])

    return _Model((folder / "openvino_model.bin").stat().st_size, logits)


def _divergence(model: _Model, ids: list[int], truth: torch.Tensor) -> float:
    rows = [model.logits(ids[at : at + _CHUNK_TOKENS], at) for at in range(0, len(ids), _CHUNK_TOKENS)]
    logprobs = torch.tensor(np.concatenate(rows)).log_softmax(-1)
    return float((truth.exp() * (truth - logprobs)).sum(-1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("model", help="of a family whose layers all keep their whole KV")
    add("others", nargs="*", type=Path, metavar="PATH", help="a GGUF file, or a folder exported for OpenVINO")
    add("--properties", type=json.loads, default={}, metavar="JSON", help="for OpenVINO's CPU plugin")
    arguments = parser.parse_args()
    folder = models.fetch_weights(arguments.model, EngineSettings())
    texts = _texts(folder)
    truths = _truths(folder, texts)
    for path in (None, *arguments.others):
        model = _openvino(path, arguments.properties) if path and path.is_dir() else _baton(path or folder)
        scores = (f"{name} {_divergence(model, ids, truths[name]):.4f}" for name, ids in texts.items())
        print(f"{path.name if path else 'int4'}: {model.size / 1e6:,.0f} MB, {', '.join(scores)}", flush=True)


if __name__ == "__main__":
    main()
