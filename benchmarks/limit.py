"""The roofline: the machine's measured bandwidth and arithmetic, and the least work that a model needs."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from baton_engine.loading.model_spec import ModelSpec
from baton_engine.settings import EngineSettings
from baton_kernels.int4 import FOUR_BITS
from baton_kernels.ops import Conv, Experts
from baton_kernels.weights import bits
from benchmarks.workloads import Workload

WEIGHT_FORMATS = ("bfloat16", "int8", "4-bit")
_BFLOAT16_BYTES = 2


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Limit:
    bytes_per_second: float
    flops_per_second: float
    arithmetic: str  # the type that `flops_per_second` was measured in
    int8_ops_per_second: float
    typical_bytes_per_second: float = 0  # a median; the fields above are maxima


class Roofline:
    def __init__(self, folder: Path) -> None:
        self._program = folder / "roofline"
        flags = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
        source = Path(__file__).with_name("roofline.cpp")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", self._program], check=True)

    def measure(self) -> Limit:
        return Limit(**json.loads(subprocess.check_output([self._program, str(usable_cores())])))


@dataclass(frozen=True)
class ModelCost:
    """The sizes that decide the memory traffic and the FLOPs of a dense model."""

    layer_weights: int  # in the matrices of all layers
    head_weights: int
    embedding_weights: int  # 0 if the embedding is tied to the head
    query_width: int  # summed over heads and layers
    key_width: int
    vocabulary: int
    int4_bytes: int = 0  # the weight bytes that one step reads in int4
    is_dense: bool = True  # the roofline does not apply to experts or recurrent layers

    @classmethod
    def read(cls, folder: Path) -> "ModelCost":
        config = json.loads((folder / "config.json").read_bytes())
        config |= config.get("text_config", {})
        hidden, layers, heads = (
            config[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads")
        )
        head_size = config.get("head_dim") or hidden // heads
        queries = layers * heads * head_size
        keys = layers * (config.get("num_key_value_heads") or heads) * head_size
        matrices = hidden * (2 * queries + 2 * keys + 3 * layers * config["intermediate_size"])
        head = hidden * config["vocab_size"]
        embedding = 0 if config.get("tie_word_embeddings") else head
        outline = ModelSpec.read(folder, EngineSettings(quantization="int4")).encoded_graph
        dense = not any(isinstance(node, Experts | Conv) for node in outline.nodes)
        int4_bytes = outline.weight_bytes() - round(embedding * FOUR_BITS.bits / 8)
        return cls(matrices, head, embedding, queries, keys, config["vocab_size"], int4_bytes, dense)

    @property
    def weight_bytes(self) -> int:
        return _BFLOAT16_BYTES * (self.layer_weights + self.head_weights + self.embedding_weights)

    def kv_bytes(self, tokens: float, value_bytes: int = _BFLOAT16_BYTES) -> float:
        return 2 * value_bytes * self.key_width * tokens

    def prefill_flops(self, tokens: int) -> float:
        """Count a prompt's operations in matmuls, with logits for the last token only, and in attention."""
        matmuls = 2 * (self.layer_weights * tokens + self.head_weights)
        return matmuls + 4 * self.query_width * tokens * (tokens + 1) / 2

    def step_bytes(self, workload: Workload, weights: str = "bfloat16") -> float:
        """Return the bytes that a decode step reads at the workload's mean context length.

        Beside quantized weights, the KV is counted in 8 bits.
        """
        count, tokens = self.layer_weights + self.head_weights, workload.streams * workload.mean_context
        if weights == "bfloat16":
            return _BFLOAT16_BYTES * count + self.kv_bytes(tokens)
        return {"int8": count * bits("int8") / 8, "4-bit": self.int4_bytes}[weights] + self.kv_bytes(
            tokens, 1
        )

    def best_rate(self, workload: Workload, limit: Limit, weights: str = "bfloat16") -> float:
        """Return the output tokens per second if prefill and each decode step ran at the roofline.

        Quantized weights, and the 8-bit KV beside them, are multiplied at the int8 peak.
        """
        peak = limit.flops_per_second if weights == "bfloat16" else limit.int8_ops_per_second
        token_ops = (
            2 * (self.layer_weights + self.head_weights) + 4 * self.query_width * workload.mean_context
        )
        step = max(
            self.step_bytes(workload, weights) / limit.bytes_per_second, workload.streams * token_ops / peak
        )
        prefill = workload.streams * self.prefill_flops(workload.prompt) / peak
        return workload.streams * workload.output / (prefill + (workload.output - 1) * step)
