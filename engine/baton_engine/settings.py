"""The engine's settings, which are flags of both the prefill and the decode worker."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from baton_config.settings import byte_size, json_object, setting, whole_number

DRAFT_POOL_SHARE = 1 / 4  # the size of a draft model's KV pool, as a share of its target's
_QUANTIZATIONS = ("none", "int8", "int4")
_MTP_METHODS = ("mtp", "deepseek_mtp", "glm4_moe_mtp", "qwen3_5_mtp", "qwen3_next_mtp")  # alike in vLLM too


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
class Speculation:
    """vLLM's `--speculative-config`."""

    model: str | None = None
    num_speculative_tokens: int | None = None  # an upper limit, since the engine chooses each draft's length
    quantization: str | None = None
    revision: str | None = None
    method: str = "draft_model"  # or mtp, which by default takes the head in the target's own checkpoint

    @classmethod
    def parse(cls, text: str) -> "Speculation":
        given = {key: value for key, value in json_object(text).items() if value is not None}
        method = given.pop("method", "ngram" if given.get("model") == "ngram" else "draft_model")
        if method == "ngram":  # n-gram speculation is on by default
            return cls()
        if method not in ("draft_model", *_MTP_METHODS):
            raise ValueError(f"Baton has the methods draft_model, mtp and ngram, and no {method!r}")
        for ignored in ("draft_tensor_parallel_size", "max_model_len", "enforce_eager"):
            given.pop(ignored, None)
        if unknown := given.keys() - cls.__match_args__:
            raise ValueError(f"Baton has no {', '.join(sorted(unknown))} there")
        if given.get("quantization", "none") not in _QUANTIZATIONS:
            raise ValueError(f"expected a quantization among {', '.join(_QUANTIZATIONS)}")
        limit = given.pop("num_speculative_tokens", None)
        texts = {key: str(value) for key, value in given.items()}
        texts["method"] = "mtp" if method in _MTP_METHODS else method
        return cls(num_speculative_tokens=None if limit is None else whole_number(1)(str(limit)), **texts)

    def applied_to(self, target: "EngineSettings") -> "EngineSettings":
        """Derive the draft model's settings. It runs on rank 0, with no adapter and a smaller KV pool."""
        settings = replace(
            target.without_lora(),
            revision=self.revision if self.model else self.revision or target.revision,
            quantization=self.quantization or "none",
            kv_cache_memory=int(target.pool_bytes * DRAFT_POOL_SHARE),
            max_model_len=None,
            tensor_parallel_size=1,
            language_model_only=True,  # it sees only the placeholder tokens
        )
        if self.method == "mtp":  # the head is a layer of the target, so it takes such overrides as rope's
            return MtpHeadSettings(**vars(settings))
        return replace(settings, hf_overrides=None)


@dataclass(frozen=True)
class LoraSettings:
    """The room for LoRA adapters."""

    enable_lora: bool = setting(False, "let requests use LoRA adapters; it changes no answer without one")
    max_loras: int = setting(1, "adapters that one step can use", parse=whole_number(1, 256))
    max_lora_rank: int = setting(16, "highest rank that an adapter may have", parse=whole_number(1, 512))
    max_cpu_loras: int = setting(
        4, "adapters that LLM keeps in host memory; a server keeps all that are loaded", parse=whole_number(1)
    )
    enable_lora_experts: bool = setting(False, "make room for adapters on routed experts")
    enable_lora_embeddings: bool = setting(False, "make room for LoRA matrices on the embeddings")
    enable_lora_norms: bool = setting(False, "make room for adapters that replace norms (modules_to_save)")
    max_lora_trained_tokens: int = setting(
        0,
        "tokens whose embeddings and rows of the LM head an adapter may replace; modules_to_save takes all",
        parse=whole_number(0),
    )

    @property
    def num_slots(self) -> int:
        return self.max_loras if self.enable_lora else 0


@dataclass(frozen=True)
class SourceSettings:
    """Where a model comes from and what is cached for it. The gateway takes these flags too."""

    revision: str | None = setting(None, "branch, tag or commit of a model on the hub (default: main)")
    hf_overrides: dict[str, Any] | None = setting(
        None, "JSON object whose keys replace those of the model's config.json", parse=json_object
    )
    cache_dir: Path | None = setting(
        None,
        "folder for packed weights, compiled kernels and claims on cores (default: ~/.cache/baton)",
        parse=Path,
    )
    applies_adapter: bool = False  # not a flag: the command serves the adapter that lies beside the model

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
    quantization: str = setting("none", "quantize the weights once, at load", choices=_QUANTIZATIONS)
    kv_cache_dtype: str = setting(
        "auto",
        "type of the KV cache; auto is int8 beside 4-bit weights, else --dtype; fp8 is fp8_e4m3",
        choices=("auto", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2", "int8"),
    )
    kv_cache_memory: int | None = setting(
        None,
        "size of each worker's KV pool (default: its share of the memory that the model leaves)",
        parse=byte_size,
    )
    workers_per_host: int | None = setting(
        None,
        "CPU workers whose default KV pools share this memory (default: those that `serve` starts, or 2)",
        parse=whole_number(1),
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
    kv_disk_cache: Path | None = setting(
        None, "folder in which to keep KV across restarts; workers may share it (default: none)", parse=Path
    )
    kv_disk_size: int = setting(20 * 1024**3, "most that the KV in that folder takes", parse=byte_size)
    block_size: int = setting(16, "tokens in a KV block, a multiple of 16", parse=_block_size)
    enable_prefix_caching: bool = setting(True, "reuse the KV of prefixes that were seen before")
    language_model_only: bool = setting(False, "refuse images, and set no memory aside for a vision tower")
    speculation: bool = setting(True, "guess tokens from the text so far, which changes no answer")
    rope_policy: str = setting(
        "exact",
        "LongRoPE factors: by each sequence's own length (exact), or the long ones throughout (long)",
        choices=("exact", "long"),
    )
    backend: str = setting(
        "auto",
        "kernels to run on; auto is triton where a GPU can run the model",
        choices=("auto", "cpu", "triton", "reference"),
    )
    enforce_eager: bool = setting(False, "on a GPU, capture no CUDA graphs; it changes no answer")
    cpu_isa: str = setting(
        "auto",
        "instruction set of the cpu back end; it changes the speed, and no answer",
        choices=("auto", "avx512_bf16", "avx512_amx", "avx512", "avx2", "neon_i8mm", "neon", "portable"),
    )
    threads: int | None = setting(
        None,
        "most threads that a worker uses (default: the cores it may run on)",
        parse=whole_number(1, 1024),
    )
    tensor_parallel_size: int = setting(
        1, "ranks that each worker's model is divided among; it changes no answer", parse=whole_number(1, 64)
    )
    nnodes: int = setting(1, "machines that the ranks are spread over", parse=whole_number(1, 64))
    node_rank: int = setting(
        0, "which of them this is; the first takes the requests", parse=whole_number(0, 63)
    )
    master_addr: str = setting("127.0.0.1", "address of the first machine, at which the ranks meet")
    master_port: int = setting(
        29501,
        "its port, with several machines; `serve` counts up for each worker",
        parse=whole_number(1, 65535),
    )
    lora: LoraSettings = field(default_factory=LoraSettings)  # a group of its own, and not a flag

    def without_lora(self) -> "EngineSettings":
        return replace(self, lora=LoraSettings())

    @property
    def pool_bytes(self) -> int:
        """The KV pool's size. Until `placement` has sized a default pool, 2 GiB stands in for it."""
        return 2 * 1024**3 if self.kv_cache_memory is None else self.kv_cache_memory

    @property
    def host_workers(self) -> int:
        """How many workers share this host's memory: `workers_per_host`, or one of each role."""
        return self.workers_per_host or 2

    @property
    def local_ranks(self) -> int:
        """How many of a worker's ranks run on this machine."""
        return self.tensor_parallel_size // self.nnodes

    @property
    def step_rows(self) -> int:
        """The token budget of one step: `max_num_batched_tokens`, or its default on a CPU."""
        return self.max_num_batched_tokens or 256


class MtpHeadSettings(EngineSettings):
    """Settings that load a checkpoint's multi-token prediction head in place of its model."""
