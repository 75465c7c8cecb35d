"""The flags that both workers take."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton_wire.settings import byte_size, json_object, setting, whole_number


def _block_size(text: str) -> int:
    size = whole_number(1, 1024)(text)
    if size % 16:
        raise ValueError(f"expected a multiple of 16, got {size}")
    return size


@dataclass(frozen=True)
class EngineSettings:
    dtype: str = setting(
        "auto",
        "type of the weights and of matrix products; auto is float32 for float32 checkpoints, else bfloat16",
        choices=("auto", "bfloat16", "float32"),
    )
    kv_cache_dtype: str = setting(
        "auto",
        "type of the KV cache; auto follows --dtype, and fp8 is fp8_e4m3",
        choices=("auto", "fp8", "fp8_e4m3", "fp8_e5m2", "int8"),
    )
    kv_cache_memory: int = setting(
        2 * 1024**3,
        "size of each worker's KV pool, such as 2GiB; memory is taken as it fills",
        parse=byte_size,
    )
    max_model_len: int | None = setting(
        None,
        "context limit in tokens, prompt and output together (default: the model's, or what the pool holds)",
        parse=whole_number(2),
    )
    max_num_seqs: int = setting(256, "sequences that a worker runs at once", parse=whole_number(1, 4096))
    max_num_batched_tokens: int = setting(
        256, "tokens computed in one step; longer prompts go in chunks", parse=whole_number(1, 2**20)
    )
    block_size: int = setting(16, "tokens in a KV block, a multiple of 16", parse=_block_size)
    enable_prefix_caching: bool = setting(True, "reuse the KV of prefixes that were seen before")
    rope_policy: str = setting(
        "exact",
        "LongRoPE factors: by each sequence's own length (exact), or the long ones throughout (long)",
        choices=("exact", "long"),
    )
    hf_overrides: dict[str, Any] | None = setting(
        None, "JSON object whose keys replace those of the model's config.json", parse=json_object
    )
    backend: str = setting("auto", "kernels to run on", choices=("auto", "cpu", "reference"))
    cpu_isa: str = setting(
        "auto",
        "instruction set of the cpu back end; give a mixed fleet the one that all its hosts have",
        choices=("auto", "avx512_bf16", "avx512", "avx2", "neon", "portable"),
    )
    threads: int | None = setting(
        None,
        "most threads that a worker uses (default: the cores it may run on)",
        parse=whole_number(1, 1024),
    )
    cache_dir: Path | None = setting(
        None, "folder for packed weights and claims on cores (default: ~/.cache/baton)", parse=Path
    )

    @property
    def cache_folder(self) -> Path:
        return self.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton"
