"""The flags that both workers take."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton_wire.settings import byte_size, json_object, setting, whole_number


def _block_size(text: str) -> int:
    size = whole_number(1, 1024)(text)
    if size % 16:
        raise ValueError(f"expected a multiple of 16, got {size}")
    return size


def _share(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text.strip()) or not 0 < float(text) <= 1:
        raise ValueError(f"expected a number above 0 and up to 1, got {text!r}")
    return float(text)


@dataclass(frozen=True)
class SourceSettings:
    """The gateway takes these too."""

    revision: str | None = setting(None, "branch, tag or commit of a model on the hub (default: main)")
    cache_dir: Path | None = setting(
        None, "folder for packed weights and claims on cores (default: ~/.cache/baton)", parse=Path
    )

    @property
    def cache_folder(self) -> Path:
        return self.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton"


@dataclass(frozen=True)
class EngineSettings(SourceSettings):
    dtype: str = setting(
        "auto",
        "type of the weights and of matrix products; auto is float32 for float32 checkpoints, else bfloat16",
        choices=("auto", "bfloat16", "float32"),
    )
    quantization: str = setting(
        "none", "quantize the weights once, at load", choices=("none", "int8", "int4")
    )
    kv_cache_dtype: str = setting(
        "auto",
        "type of the KV cache; auto follows --dtype, and fp8 is fp8_e4m3",
        choices=("auto", "fp8", "fp8_e4m3", "fp8_e5m2", "int8"),
    )
    kv_cache_memory: int | None = setting(
        None,
        "size of each worker's KV pool (default: 2GiB, taken as it fills; on a GPU, what the model leaves)",
        parse=byte_size,
    )
    gpu_memory_utilization: float = setting(
        0.9,
        "share of a GPU's memory for weights and KV; `serve` divides it among a card's workers",
        parse=_share,
    )
    max_model_len: int | None = setting(
        None,
        "context limit in tokens, prompt and output together (default: the model's, or what the pool holds)",
        parse=whole_number(2),
    )
    max_num_seqs: int = setting(256, "sequences that a worker runs at once", parse=whole_number(1, 4096))
    max_num_batched_tokens: int | None = setting(
        None,
        "tokens computed in one step; longer prompts go in chunks (default: 256, or 2048 on a GPU)",
        parse=whole_number(1, 2**20),
    )
    block_size: int = setting(16, "tokens in a KV block, a multiple of 16", parse=_block_size)
    enable_prefix_caching: bool = setting(True, "reuse the KV of prefixes that were seen before")
    speculation: bool = setting(True, "guess tokens from the text so far, which changes no answer")
    rope_policy: str = setting(
        "exact",
        "LongRoPE factors: by each sequence's own length (exact), or the long ones throughout (long)",
        choices=("exact", "long"),
    )
    hf_overrides: dict[str, Any] | None = setting(
        None, "JSON object whose keys replace those of the model's config.json", parse=json_object
    )
    backend: str = setting(
        "auto",
        "kernels to run on; auto is triton where there is a GPU",
        choices=("auto", "cpu", "triton", "reference"),
    )
    cpu_isa: str = setting(
        "auto",
        "instruction set of the cpu back end; it changes the speed, and no answer",
        choices=("auto", "avx512_bf16", "avx512", "avx2", "neon", "portable"),
    )
    threads: int | None = setting(
        None,
        "most threads that a worker uses (default: the cores it may run on)",
        parse=whole_number(1, 1024),
    )

    @property
    def pool_bytes(self) -> int:
        return 2 * 1024**3 if self.kv_cache_memory is None else self.kv_cache_memory

    @property
    def step_rows(self) -> int:
        return self.max_num_batched_tokens or 256
