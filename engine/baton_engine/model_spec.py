"""All that follows from a model's config and a worker's settings, before any weight is read."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from baton_engine import rope
from baton_engine.config import Dimensions, Fields, read_json
from baton_engine.models import FAMILIES
from baton_engine.models.decoder import Decoder, WeightSource
from baton_engine.settings import EngineSettings
from baton_kernels.cache import ELEMENT_BYTES, CacheShape
from baton_kernels.ops import GROUP, Weight
from baton_wire.settings import StartupError


@dataclass(frozen=True)
class ModelSpec:
    family: str
    config: Fields
    size: Dimensions
    rope: rope.Rope
    scale_block: tuple[int, int] | None  # of an fp8 checkpoint
    dtype: str
    cache: CacheShape
    blocks: int
    context_limit: int

    @classmethod
    def read(cls, folder: Path, settings: EngineSettings) -> "ModelSpec":
        values = _overridden(read_json(folder / "config.json"), settings.hf_overrides or {})
        family = values.get("model_type")
        if not isinstance(family, str) or family not in FAMILIES:
            raise StartupError(
                f"Baton cannot run models of type {family!r}. Choose one of: {', '.join(FAMILIES)}."
            )
        config = Fields({**FAMILIES[family].defaults, **values})
        for key, usual in (("hidden_act", "silu"), ("mlp_bias", False)):
            if config.get(key, usual) != usual:
                raise StartupError(
                    f"Baton cannot run a model whose {key} is {config.get(key)!r}, only {usual!r}."
                )
        size = Dimensions.read(config)
        rotary = rope.resolve(config, size.head_size, settings.rope_policy)

        stored = config.get("dtype", config.get("torch_dtype"))
        dtype = {"auto": "float32" if stored == "float32" else "bfloat16"}.get(settings.dtype, settings.dtype)
        kv_dtype = {"auto": dtype, "fp8": "fp8_e4m3"}.get(settings.kv_cache_dtype, settings.kv_cache_dtype)
        cache = CacheShape(kv_dtype, settings.block_size, size.layers, size.kv_heads, size.head_size)
        blocks = settings.pool_bytes // cache.block_bytes
        limit = _context_limit(settings, rotary.positions, cache, blocks)
        return cls(family, config, size, rotary, _scale_block(config), dtype, cache, blocks, limit)

    def build(self, source: WeightSource) -> Decoder:
        return FAMILIES[self.family].build(self.config, self.size, source)

    def weight_bytes(self, quantized: bool = False) -> int:
        sizes = []

        def count(name: str, /, *shape: int) -> Weight:
            sizes.append(math.prod(shape))
            return Weight(name, shape, lambda start, stop: np.zeros((stop - start, *shape[1:]), np.float32))

        model = self.build(count)
        if not quantized:
            return sum(sizes) * ELEMENT_BYTES[self.dtype]
        table = math.prod(model.embedding.shape)
        in_products = sum(sizes) - (0 if model.head is model.embedding else table)
        return in_products * (GROUP + 4) // GROUP + table * ELEMENT_BYTES[self.dtype]


def _overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Rope has an older and a newer spelling. An override in either replaces what the file says in both."""
    spellings = ("rope_scaling", "rope_parameters")
    general = ("rope_theta", "partial_rotary_factor")
    own = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(own, dict):
        return config | overrides
    lifted = {key: own[key] for key in general if key in own}
    scaling = {key: value for key, value in own.items() if key not in general}
    rest = {key: value for key, value in config.items() if key not in spellings}
    return rest | lifted | ({} if overrides.keys() & spellings else {"rope_parameters": scaling}) | overrides


def _scale_block(config: Fields) -> tuple[int, int] | None:
    match config.get("quantization_config"):
        case None:
            return None
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if (
            min(rows, columns) > 0
        ):
            return rows, columns
        case quantization:
            method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
            raise StartupError(
                f"This checkpoint is quantized with {method!r}. Baton loads float32, bfloat16, float16 and "
                "block-scaled fp8 weights: use the model that this one was made from."
            )


def _context_limit(settings: EngineSettings, positions: int, cache: CacheShape, blocks: int) -> int:
    wanted, held = settings.max_model_len, blocks * cache.block_size
    if wanted is not None and wanted > positions:
        raise StartupError(f"--max-model-len is {wanted:,}, but this model allows {positions:,}. Lower it.")
    if held < (wanted or 1):
        needed = -(-(wanted or 1) // cache.block_size) * cache.block_bytes
        raise StartupError(
            f"A KV pool of {settings.pool_bytes:,} bytes holds {held:,} tokens, too few for "
            f"a context of {wanted or cache.block_size:,}. "
            f"Raise --kv-cache-memory to {-(-needed // 2**20)}MiB or more"
            + (", or lower --max-model-len." if wanted else ".")
        )
    return wanted or min(positions, held)
