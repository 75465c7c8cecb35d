"""All that follows from a model's config and a worker's settings, before any weight is read."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from baton_engine import config, models, quantization, rope
from baton_engine.checkpoint import Placeholders
from baton_engine.config import Config
from baton_engine.settings import EngineSettings
from baton_kernels import int4
from baton_kernels.cache import CacheShape
from baton_kernels.graph import Graph
from baton_kernels.weights import Dtype
from baton_wire.settings import StartupError


@dataclass(frozen=True)
class ModelSpec:
    config: Config
    rope: rope.Rope
    dtype: Dtype
    quantization: str
    traced: Graph  # with placeholders for weights
    cache: CacheShape
    blocks: int
    context_limit: int
    ranks: int

    @classmethod
    def read(cls, folder: Path, settings: EngineSettings) -> "ModelSpec":
        own = config.read(folder, settings.hf_overrides or {}, models.FAMILIES, settings.cache_folder)
        scheme = quantization.read_scheme(own)
        if scheme.typical and settings.quantization != "none":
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

    def encoded(self, graph: Graph) -> Graph:
        """What int4 cannot take, because its inputs are not whole groups, becomes int8."""
        graph = int4.quantize(graph) if self.quantization == "int4" else graph
        return graph.encoded(self.dtype if self.quantization == "none" else "int8", self.dtype)

    @cached_property
    def outline(self) -> Graph:
        """For sizes."""
        return self.encoded(self.traced)


def _context_limit(settings: EngineSettings, positions: int, cache: CacheShape, blocks: int) -> int:
    wanted, rows = settings.max_model_len, settings.step_rows
    entries = bisect_right(
        range(1, blocks + 1), blocks, key=lambda count: cache.most_blocks(count * cache.block_size, rows)
    )
    held = entries * cache.block_size
    if wanted is not None and wanted > positions:
        raise StartupError(f"--max-model-len is {wanted:,}, but this model allows {positions:,}. Lower it.")
    if held < (wanted or 1):
        needed = cache.most_blocks(wanted or 1, rows) * cache.block_bytes
        raise StartupError(
            f"A KV pool of {settings.pool_bytes:,} bytes holds {held:,} tokens, too few for "
            f"a context of {wanted or cache.block_size:,}. "
            f"Raise --kv-cache-memory to {-(-needed // 2**20)}MiB or more"
            + (", or lower --max-model-len." if wanted else ".")
        )
    return wanted or min(positions, held)
