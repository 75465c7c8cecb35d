"""What a model's config and a worker's settings determine: the graph, the dtype and the KV cache's shape."""

import logging
import weakref
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from baton_config.settings import StartupError
from baton_engine import models
from baton_engine.adapters.graph_pass import add_adapter_ops
from baton_engine.adapters.layout import AdapterLayout
from baton_engine.checkpoint import quantization, tensor_files
from baton_engine.checkpoint.config import Config, read_config
from baton_engine.checkpoint.gguf.tensors import LISTING
from baton_engine.checkpoint.weights import Checkpoint, Placeholders, Tensors, TracedTensors
from baton_engine.models import mtp, rope
from baton_engine.settings import EngineSettings, LoraSettings, MtpHeadSettings, Speculation
from baton_engine.vision.splicing import Splicing
from baton_engine.vision.tower import LazyTower, TowerSpec
from baton_kernels import int4, ops
from baton_kernels.cache import CacheShape
from baton_kernels.graph import Graph
from baton_kernels.groups import Grouping
from baton_kernels.weights import Dtype, Stored
from baton_wire import metadata
from baton_wire.messages import ContextBound

logger = logging.getLogger(__name__)


class _PoolTooSmallError(StartupError):
    def __init__(self, message: str, needed_bytes: int) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes


class VisionSupport(NamedTuple):
    """A model's vision tower, or why there is none. A model whose tower cannot run still serves text."""

    tower: TowerSpec | None
    files: ExitStack  # the tower's, which outlive the language model's until the first image
    refusal: str = "Baton has no vision tower for it."

    @classmethod
    def read(
        cls, folder: Path, config: Config, settings: EngineSettings, has_weights: bool
    ) -> "VisionSupport":
        files = ExitStack()
        if not config.get("vision_config"):
            is_gguf = (folder / LISTING).exists()
            return cls(
                None, files, "No mmproj file beside it fits." if is_gguf else "It is a text-only model."
            )
        if settings.language_model_only:
            return cls(None, files, "It was loaded with --language-model-only.")
        try:
            tower = TowerSpec.read(folder, settings, files if has_weights else None)
            if tower.format.token_id not in range(config.vocabulary):
                raise StartupError(f"Its image token, {tower.format.token_id}, is not in its vocabulary.")
        except StartupError as error:
            files.close()
            if has_weights:
                logger.warning("This model will refuse images. %s", error)
            return cls(None, files, str(error))
        weakref.finalize(tower, files.close)
        return cls(tower, files)


@dataclass(frozen=True)
class ModelSpec:
    config: Config
    rope: rope.RopeRegimes
    dtype: Dtype
    quantization: str
    traced_graph: Graph  # with the weights as the checkpoint stores them, or with placeholders
    tensors: TracedTensors  # those weights by name
    cache: CacheShape
    ranks: int
    vision: VisionSupport
    blocks: int = 0  # in the KV pool. `with_pool` sets this and the context limit
    context_limit: int = 0
    context_bound: ContextBound = "model"

    @classmethod
    def read(cls, folder: Path, settings: EngineSettings, files: ExitStack | None = None) -> "ModelSpec":
        """Read a model's config and trace its graph, over placeholders unless `files` is given.

        With `files` the graph has the checkpoint's own tensors, which can be read until `files` is closed.
        """
        config = _read_config(folder, settings)
        scheme = quantization.read_scheme(config)
        if scheme.stays_quantized and settings.quantization != "none":
            raise StartupError(
                f"This model's weights come quantized ({scheme.method}), and --quantization "
                f"{settings.quantization} would round them again. Leave the flag out."
            )
        wanted_dtype = config.get("dtype") if settings.dtype == "auto" else settings.dtype
        dtype: Dtype = "float32" if wanted_dtype == "float32" else "bfloat16"
        vision = VisionSupport.read(folder, config, settings, has_weights=files is not None)
        config = Config({**config.values, "takes_images": vision.tower is not None})
        if files is None:
            graph, traced = _trace(Placeholders(scheme), config, settings)
        else:
            tensors = tensor_files.open_all(folder, settings.cache_folder, files)
            graph, traced = _trace_checkpoint(Checkpoint(folder, tensors, config), config, settings)
        regimes = rope.regimes(config, settings.rope_policy)
        cache = graph.cache_shape(_kv_dtype(settings, scheme, dtype), settings.block_size)
        ranks = settings.tensor_parallel_size
        spec = cls(config, regimes, dtype, settings.quantization, graph, traced, cache, ranks, vision)
        return spec.with_pool(settings)

    @classmethod
    def read_unsized(
        cls, folder: Path, settings: EngineSettings, files: ExitStack | None = None
    ) -> "ModelSpec":
        """Like `read`, but do not check `--max-model-len` against a KV pool that is yet to be sized."""
        is_unsized = settings.kv_cache_memory is None
        return cls.read(folder, replace(settings, max_model_len=None) if is_unsized else settings, files)

    def with_pool(self, settings: EngineSettings) -> "ModelSpec":
        """Size the KV pool and the context limit from the settings, or refuse a context that cannot fit."""
        blocks = settings.pool_bytes // self.cache.block_bytes
        limit = _context_limit(settings, self.rope.positions, self.cache, blocks)
        bound: ContextBound = "model"
        if limit < self.rope.positions:
            bound = "max_model_len" if settings.max_model_len else "kv_cache_memory"
        return replace(self, blocks=blocks, context_limit=limit, context_bound=bound)

    @property
    def weight_type(self) -> str:
        """The format of the weight matrices, as a flag or the checkpoint names it."""
        if (scheme := quantization.read_scheme(self.config)).stays_quantized:
            return scheme.method
        return self.dtype if self.quantization == "none" else self.quantization

    @cached_property
    def is_mtp_head(self) -> bool:
        """Whether the graph is that of the checkpoint's multi-token prediction head, and not its model's."""
        return any(isinstance(node, ops.HiddenStates) for node in self.traced_graph.nodes)

    @cached_property
    def splicing(self) -> Splicing | None:
        """How the language model takes images, if it does."""
        nodes = self.traced_graph.nodes
        if not (self.vision.tower and any(isinstance(node, ops.Splice) for node in nodes)):
            return None
        has_per_layer_inputs = self.config.get("hidden_size_per_layer_input")
        return Splicing(
            self.vision.tower.format,
            stand_in_token=self.config.get("pad_token_id", 0) if has_per_layer_inputs else 0,
            separates_rows=self.vision.tower.family.separates_rows,
            has_mrope=any(table.axes for table in self.traced_graph.rope_tables),
            sees_whole_images=any(
                isinstance(node, ops.Attention) and node.sees_whole_images for node in nodes
            ),
        )

    def lazy_tower(self, settings: EngineSettings) -> LazyTower | None:
        """Return the tower for an engine with these settings, which must name a back end."""
        tower, files, _ = self.vision
        return LazyTower(tower, files, settings, self.dtype) if tower and self.splicing else None

    def digest(self) -> str:
        """Hash every op and weight, those of a vision tower too."""
        text, tower = self.traced_graph.digest(), self.vision.tower
        if not (tower and self.splicing):
            return text
        return metadata.digest([text, tower.digest(), self.splicing.stand_in_token])

    @cached_property
    def encoded_graph(self) -> Graph:
        """The graph with each weight's runtime format. A matrix that does not fit int4's groups gets int8."""
        graph = int4.quantize(self.traced_graph) if self.quantization == "int4" else self.traced_graph
        return graph.encoded(self.dtype if self.quantization == "none" else "int8", self.dtype)

    def graph_with(self, lora: LoraSettings) -> tuple[Graph, AdapterLayout | None]:
        """Return the encoded graph with any LoRA ops that the settings call for, and where adapters go."""
        if not lora.enable_lora:
            return self.encoded_graph, None
        return add_adapter_ops(self.encoded_graph, self.tensors, self.config, lora)


class Draft(NamedTuple):
    folder: Path
    speculation: Speculation

    def settings(self, target: EngineSettings) -> EngineSettings:
        """Derive the draft model's settings. Unless it or the user says otherwise, it runs in int8.

        Beside a target in int4 it is a larger part of the time, and there int4 saves more than it misses.
        """
        settings = self.speculation.applied_to(target)
        if self.speculation.quantization or _read_config(self.folder, settings).get("quantization_config"):
            return settings
        return replace(settings, quantization="int4" if target.quantization == "int4" else "int8")

    def read(self, target: EngineSettings, files: ExitStack | None = None) -> ModelSpec:
        """Read the draft model as `ModelSpec.read` does. A refusal says that it is about the draft."""
        name = "MTP head" if self.speculation.method == "mtp" else f"draft model {self.speculation.model}"
        try:
            return ModelSpec.read(self.folder, self.settings(target), files)
        except _PoolTooSmallError as error:
            own = self.settings(target).pool_bytes
            raise StartupError(
                f"The {name} needs {error.needed_bytes:,} bytes of KV, but its "
                f"share of --kv-cache-memory is {own:,}. Raise --kv-cache-memory to "
                f"{_mebibytes(error.needed_bytes * round(target.pool_bytes / max(1, own)))} or more, "
                "or leave the draft model out."
            ) from None
        except StartupError as error:
            raise type(error)(f"The {name} cannot be used. {error}") from None


def check_tensors(folder: Path, settings: EngineSettings, tensors: Mapping[str, Stored], model: str) -> None:
    """Refuse weights by their names, types and shapes, which are known before they are downloaded."""
    config = _read_config(folder, settings)
    _trace_checkpoint(Checkpoint(model, tensors, config, has_values=False), config, settings)


def _read_config(folder: Path, settings: EngineSettings) -> Config:
    return read_config(folder, settings.hf_overrides or {}, models.FAMILIES, settings.cache_folder)


def _kv_dtype(settings: EngineSettings, scheme: quantization.Scheme, dtype: Dtype) -> str:
    """Choose the KV type. int8 is faster, and its error is lost in that of weights with fewer than 8 bits."""
    if settings.kv_cache_dtype == "bfloat16" and dtype == "float32":
        raise StartupError("--kv-cache-dtype bfloat16 needs a model in bfloat16. Add --dtype bfloat16.")
    if settings.kv_cache_dtype != "auto":
        return "fp8_e4m3" if settings.kv_cache_dtype == "fp8" else settings.kv_cache_dtype
    keys = scheme.expected_format(["model.layers.0.self_attn.k_proj"])
    is_coarse = settings.quantization == "int4" or (isinstance(keys, Grouping) and keys.code_bits < 8)
    return "int8" if is_coarse and dtype == "bfloat16" else dtype


def _mebibytes(size: int) -> str:
    return f"{-(-size // 2**20)}MiB"


def _trace(tensors: Tensors, config: Config, settings: EngineSettings) -> tuple[Graph, TracedTensors]:
    trace = mtp.trace_head if isinstance(settings, MtpHeadSettings) else models.trace
    return trace(config, traced := TracedTensors(tensors)), traced


def _trace_checkpoint(
    checkpoint: Checkpoint, config: Config, settings: EngineSettings
) -> tuple[Graph, TracedTensors]:
    traced = _trace(checkpoint, config, settings)
    if isinstance(settings, MtpHeadSettings):
        return traced
    if "num_hidden_layers" in (settings.hf_overrides or {}):  # the user asked for only the first layers
        checkpoint.ignore_layers_from(config.layers)
    checkpoint.check_all_read()
    return traced


def _context_limit(settings: EngineSettings, positions: int, cache: CacheShape, blocks: int) -> int:
    wanted, rows = settings.max_model_len, settings.step_rows
    entries = bisect_right(
        range(1, blocks + 1), blocks, key=lambda count: cache.max_blocks(count * cache.block_size, rows)
    )
    pool_tokens = entries * cache.block_size
    if wanted is not None and wanted > positions:
        raise StartupError(f"--max-model-len is {wanted:,}, but this model allows {positions:,}. Lower it.")
    if pool_tokens < (wanted or 1):
        needed = cache.max_blocks(wanted or 1, rows) * cache.block_bytes
        raise _PoolTooSmallError(
            f"A KV pool of {settings.pool_bytes:,} bytes holds {pool_tokens:,} tokens, too few for "
            f"a context of {wanted or cache.block_size:,}. "
            f"Raise --kv-cache-memory to {_mebibytes(needed)} or more"
            + (", or lower --max-model-len." if wanted else "."),
            needed,
        )
    return wanted or min(positions, pool_tokens)
