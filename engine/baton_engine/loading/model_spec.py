"""All that follows from a model's config and a worker's settings, before any weight is read."""

import contextlib
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from baton_config.settings import StartupError
from baton_engine import models
from baton_engine.checkpoint import config, quantization, tensor_files
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.weights import Checkpoint, Placeholders
from baton_engine.models import rope
from baton_engine.settings import EngineSettings, Speculation
from baton_kernels import int4
from baton_kernels.cache import CacheShape
from baton_kernels.graph import Graph
from baton_kernels.weights import Dtype


@dataclass(frozen=True)
class ModelSpec:
    config: Config
    rope: rope.Rope
    dtype: Dtype
    quantization: str
    traced: Graph  # with placeholders for weights, until `with_checkpoint`
    cache: CacheShape
    blocks: int
    context_limit: int
    ranks: int

    @classmethod
    def read(cls, folder: Path, settings: EngineSettings) -> "ModelSpec":
        own = config.read(folder, settings.hf_overrides or {}, models.FAMILIES, settings.cache_folder)
        scheme = quantization.read_scheme(own)
        if scheme.stays_quantized and settings.quantization != "none":
            raise StartupError(
                f"This model's weights come quantized ({scheme.method}), and --quantization "
                f"{settings.quantization} would round them again. Leave the flag out."
            )
        wide = settings.dtype == "float32" or (settings.dtype == "auto" and own.get("dtype") == "float32")
        dtype: Dtype = "float32" if wide else "bfloat16"
        traced = models.trace(own, Placeholders(scheme))
        regimes = rope.regimes(own, settings.rope_policy)

        kv_dtype = {"auto": dtype, "fp8": "fp8_e4m3"}.get(settings.kv_cache_dtype, settings.kv_cache_dtype)
        cache = traced.cache_shape(kv_dtype, settings.block_size)
        blocks = settings.pool_bytes // cache.block_bytes
        limit = _context_limit(settings, regimes.positions, cache, blocks)
        return cls(
            own,
            regimes,
            dtype,
            settings.quantization,
            traced,
            cache,
            blocks,
            limit,
            settings.tensor_parallel_size,
        )

    @classmethod
    def read_unsized(cls, folder: Path, settings: EngineSettings) -> "ModelSpec":
        """Like `read`, but a pool whose size is still open need not hold `--max-model-len`."""
        is_open = settings.kv_cache_memory is None
        return cls.read(folder, replace(settings, max_model_len=None) if is_open else settings)

    def with_pool(self, settings: EngineSettings) -> "ModelSpec":
        blocks = settings.pool_bytes // self.cache.block_bytes
        limit = _context_limit(settings, self.rope.positions, self.cache, blocks)
        return replace(self, blocks=blocks, context_limit=limit)

    def with_checkpoint(
        self, folder: Path, settings: EngineSettings, files: contextlib.ExitStack
    ) -> "ModelSpec":
        """Trace the stored tensors in place of placeholders. They can be read until `files` is closed."""
        tensors = tensor_files.open_all(folder, settings.cache_folder, files)
        checkpoint = Checkpoint(folder, tensors, self.config)
        traced = models.trace(self.config, checkpoint)
        if "num_hidden_layers" in (settings.hf_overrides or {}):  # the user asks for the first layers alone
            checkpoint.ignore_layers_from(self.config.layers)
        checkpoint.check_all_read()
        return replace(self, traced=traced)

    @property
    def weight_type(self) -> str:
        """What the matrices are held in, as a flag or the checkpoint names it."""
        if (scheme := quantization.read_scheme(self.config)).stays_quantized:
            return scheme.method
        return self.dtype if self.quantization == "none" else self.quantization

    @cached_property
    def outline(self) -> Graph:
        """The graph with every weight's encoding. What int4 cannot take in whole groups becomes int8."""
        graph = int4.quantize(self.traced) if self.quantization == "int4" else self.traced
        return graph.encoded(self.dtype if self.quantization == "none" else "int8", self.dtype)


class Draft(NamedTuple):
    folder: Path
    speculation: Speculation

    def settings(self, target: EngineSettings) -> EngineSettings:
        """The draft model's own. It runs in int8, unless it comes quantized or the user chose otherwise."""
        own = self.speculation.applied_to(target)
        is_quantized = ModelSpec.read(self.folder, own).config.get("quantization_config")
        return own if self.speculation.quantization or is_quantized else replace(own, quantization="int8")


def _context_limit(settings: EngineSettings, positions: int, cache: CacheShape, blocks: int) -> int:
    wanted, rows = settings.max_model_len, settings.step_rows
    entries = bisect_right(
        range(1, blocks + 1), blocks, key=lambda count: cache.max_blocks(count * cache.block_size, rows)
    )
    held = entries * cache.block_size
    if wanted is not None and wanted > positions:
        raise StartupError(f"--max-model-len is {wanted:,}, but this model allows {positions:,}. Lower it.")
    if held < (wanted or 1):
        needed = cache.max_blocks(wanted or 1, rows) * cache.block_bytes
        raise StartupError(
            f"A KV pool of {settings.pool_bytes:,} bytes holds {held:,} tokens, too few for "
            f"a context of {wanted or cache.block_size:,}. "
            f"Raise --kv-cache-memory to {-(-needed // 2**20)}MiB or more"
            + (", or lower --max-model-len." if wanted else ".")
        )
    return wanted or min(positions, held)
