"""Times `LLM.embed` against OpenVINO and ONNX Runtime on all-MiniLM-L6-v2, and what HTTP adds to a query.

The peers come from `pip install openvino onnxruntime`. Every engine starts from texts and ends with
normalized vectors. The peers get batches of 32 in the order given, as an indexer sends them, and also sorted
by length, as sentence-transformers does it. The engines take turns, and each figure is the best round's.
"""

import argparse
import http.client
import json
import math
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from baton import LLM
from baton.table import table
from baton_kernels.cpu import cores
from benchmarks.client import BenchmarkError
from benchmarks.testbed.fleet import Fleet

_MODEL, _ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_MAX_TOKENS, _BATCH = 256, 32
_QUERY = "How do I keep the KV cache on a disk across restarts?"
_SECONDS_PER_TURN = 0.3
_PAUSE_SECONDS = 0.1  # until the previous engine's threads have stopped spinning
_MIN_COSINE = 0.9  # below this, an engine is computing something else
_NUMERICS: Mapping[str, Mapping[str, Any]] = {
    "float32": {}, "bfloat16": {"dtype": "bfloat16"}, "int8": {"quantization": "int8", "dtype": "bfloat16"},
}  # fmt: skip

Embed = Callable[[list[str]], Any]


def _workloads(tokenizer: Tokenizer) -> dict[str, list[str]]:
    docs = "\n\n".join(path.read_text() for path in sorted((Path(__file__).parents[1] / "docs").glob("*.md")))
    paragraphs = [each for each in re.split(r"\n\s*\n", docs) if len(each.split()) > 3]
    whole_words = [word for word in docs.split() if len(tokenizer.encode(word).ids) == 3]
    return {
        "mixed lengths": paragraphs[:: len(paragraphs) // 128][:128],
        "32 x 128 tokens": [" ".join(whole_words[at * 126 : (at + 1) * 126]) for at in range(_BATCH)],
        "one query": [_QUERY],
    }


def _padding_peer(run: Callable[[dict[str, Any]], Any], tokenizer: Tokenizer, sorts: bool) -> Embed:
    def embed(texts: list[str]) -> Any:
        order = sorted(range(len(texts)), key=lambda at: len(texts[at]) * sorts)
        vectors = np.empty((len(texts), 384), np.float32)
        for start in range(0, len(texts), _BATCH):
            batch = tokenizer.encode_batch_fast([texts[at] for at in order[start : start + _BATCH]])
            ids, mask = (
                np.array([each.ids for each in batch]),
                np.array([each.attention_mask for each in batch]),
            )
            states = run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})[0]
            vectors[order[start : start + _BATCH]] = (mask[:, None].astype(np.float32) @ states)[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def _peers(threads: int) -> Iterator[tuple[str, Callable[[dict[str, Any]], Any]]]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so that it cannot call home
    openvino, onnxruntime = import_module("openvino"), import_module("onnxruntime")
    plain, quantized = (hf_hub_download(_ONNX_MODEL, f"onnx/model{end}.onnx") for end in ("", "_quantized"))
    for name, hint in (("float32", "f32"), ("bfloat16", "bf16")):
        config = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": threads}
        yield f"OpenVINO {name}", openvino.Core().compile_model(plain, "CPU", config)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for name, file in (("float32", plain), ("int8", quantized)):
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        yield f"ONNX Runtime {name}", lambda inputs, own=session: own.run(None, inputs)  # type: ignore[misc]


def _baton(llm: LLM) -> Embed:
    return lambda texts: [
        each.outputs.embedding for each in llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
    ]


def _median_seconds(work: Callable[..., object], *arguments: object) -> float:
    time.sleep(_PAUSE_SECONDS)
    deadline, times = time.perf_counter() + _SECONDS_PER_TURN, []
    while (began := time.perf_counter()) < deadline:
        work(*arguments)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _compare(
    engines: Mapping[str, Embed], workloads: Mapping[str, list[str]], tokens: Mapping[str, int], rounds: int
) -> None:
    sample = workloads["mixed lengths"][:_BATCH]
    exact = np.array(engines["Baton float32"](sample))
    cosines = {name: (np.array(embed(sample)) * exact).sum(1).min() for name, embed in engines.items()}
    if wrong := [name for name, cosine in cosines.items() if not cosine > _MIN_COSINE]:
        raise BenchmarkError(f"The vectors of {wrong[0]} are not the model's.")
    best: dict[tuple[str, str], float] = {}
    for _ in range(rounds):
        for workload, texts in workloads.items():
            for name, embed in engines.items():
                if workload == "mixed lengths" or not name.endswith("sorted"):
                    best[name, workload] = min(
                        best.get((name, workload), math.inf), _median_seconds(embed, texts)
                    )

    def figure(name: str, workload: str) -> str:
        if (seconds := best.get((name, workload))) is None:
            return "-"
        return (
            f"{seconds * 1000:.2f} ms"
            if workload == "one query"
            else f"{tokens[workload] / seconds:,.0f} tokens/s"
        )

    rows = [[name, *(figure(name, each) for each in workloads), f"{cosines[name]:.5f}"] for name in engines]
    print(table([["", *workloads, "worst cosine"], *rows]), flush=True)


def _time_http(in_process: Embed, rounds: int) -> None:
    body = json.dumps({"input": _QUERY, "encoding_format": "base64"})
    with (
        Fleet(_MODEL, decode=()) as fleet,
        closing(http.client.HTTPConnection(fleet.url.removeprefix("http://"))) as connection,
    ):

        def post() -> None:
            connection.request("POST", "/v1/embeddings", body.encode())
            json.load(connection.getresponse())["data"]

        pairs = [(_median_seconds(post), _median_seconds(in_process, [_QUERY])) for _ in range(2 * rounds)]
    remote, local = (1000 * min(times) for times in zip(*pairs, strict=True))
    print(f"One query: {remote:.2f} ms over HTTP and {local:.2f} ms in process, so {remote - local:+.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    tokenizer = Tokenizer.from_file(hf_hub_download(_MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(_MAX_TOKENS)
    workloads = _workloads(tokenizer)
    tokens = {name: sum(map(len, tokenizer.encode_batch(texts))) for name, texts in workloads.items()}
    tokenizer.enable_padding()
    engines = {f"Baton {name}": _baton(LLM(_MODEL, **settings)) for name, settings in _NUMERICS.items()}
    for name, run in _peers(cores.default_threads()):
        engines[name] = _padding_peer(run, tokenizer, sorts=False)
        engines[f"{name}, sorted"] = _padding_peer(run, tokenizer, sorts=True)
    _compare(engines, workloads, tokens, rounds)
    _time_http(engines["Baton float32"], rounds)


if __name__ == "__main__":
    main()
