"""From a folder and settings to a running engine."""

import contextlib
import dataclasses
import logging
from pathlib import Path

from baton_engine import devices, models, restart, tensor_files
from baton_engine.checkpoint import Checkpoint
from baton_engine.engine import Engine
from baton_engine.model_spec import ModelSpec
from baton_engine.scheduler import Limits
from baton_engine.settings import EngineSettings
from baton_kernels import backend
from baton_kernels.build import build
from baton_kernels.cache import Group, State, Window
from baton_kernels.graph import Graph
from baton_wire import metadata
from baton_wire.settings import StartupError

logger = logging.getLogger(__name__)

_FEWEST_OUTPUTS = 64  # rows of logits in a step, so that a small batch limit does not slow scoring


def load(folder: Path, settings: EngineSettings) -> Engine:
    settings = devices.settle(folder, settings, free_only=True)
    spec = ModelSpec.read(folder, settings)
    logger.info(
        "Loading a %s model of %d layers in %s", spec.config.get("model_type"), spec.config.layers, spec.dtype
    )
    limits = Limits(
        sequences=settings.max_num_seqs,
        rows=settings.step_rows,
        outputs=max(settings.max_num_seqs, _FEWEST_OUTPUTS),
    )
    with contextlib.ExitStack() as files:
        tensors = tensor_files.open_all(folder, settings.cache_folder, files)
        graph = _trace(spec, settings, Checkpoint(folder, tensors, spec.config))
        runner = _build(spec.encoded(graph), spec, settings, limits)
        fingerprint = _fingerprint(graph, spec, settings, runner)
    restart.check(folder, fingerprint.digest)
    logger.info(
        "Context limit %s tokens (the model allows %s, the pool holds %s); "
        "%s KV; %s back end on %s; fingerprint %s",
        *(
            f"{tokens:,}"
            for tokens in (spec.context_limit, spec.rope.positions, spec.blocks * spec.cache.block_size)
        ),
        *(spec.cache.dtype, settings.backend, runner.device, fingerprint.digest),
    )
    return Engine(spec, runner, fingerprint, limits, settings.enable_prefix_caching, settings.speculation)


def _trace(spec: ModelSpec, settings: EngineSettings, checkpoint: Checkpoint) -> Graph:
    graph = models.trace(spec.config, checkpoint)
    if "num_hidden_layers" in (settings.hf_overrides or {}):  # the user asks for the first layers alone
        checkpoint.ignore_layers_from(spec.config.layers)
    checkpoint.check_all_read()
    return graph


def _build(graph: Graph, spec: ModelSpec, settings: EngineSettings, limits: Limits) -> backend.Runner:
    blueprint = backend.Blueprint(
        graph=graph,
        dtype=spec.dtype,
        cache=spec.cache,
        blocks=spec.blocks,
        most_rows=limits.rows,
        most_outputs=limits.outputs,
        folder=settings.cache_folder,
        threads=settings.threads,
        isa=None if settings.cpu_isa == "auto" else settings.cpu_isa,
    )
    try:
        return build(settings.backend, blueprint)
    except backend.BackendError as error:
        raise StartupError(str(error)) from None
    except (OSError, MemoryError) as error:
        raise StartupError(
            f"Cannot allocate the KV pool and buffers: {error}. "
            "Lower --kv-cache-memory or --max-num-batched-tokens."
        ) from None


def _described(group: Group) -> metadata.CacheGroup:
    if isinstance(group, State):
        return metadata.CacheGroup("state", group.layers, group.pieces, group.floats)
    kind, window = ("window", group.window) if isinstance(group, Window) else ("full", None)
    return metadata.CacheGroup(kind, group.layers, group.heads, group.head_size, group.value_size, window)


def _fingerprint(
    graph: Graph, spec: ModelSpec, settings: EngineSettings, runner: backend.Runner
) -> metadata.Fingerprint:
    cache, groups = spec.cache, tuple(map(_described, spec.cache.groups))
    first = groups[0]
    return metadata.Fingerprint(
        model=graph.digest(),
        rope=metadata.Rope(
            policy="none" if "fixed" in spec.rope.rotations else settings.rope_policy,
            boundary=spec.rope.boundary,
            frequencies=metadata.digest([dataclasses.astuple(table) for table in graph.rope_tables]),
        ),
        kv_format=metadata.KVFormat(
            dtype=cache.dtype,
            scales="token-head" if cache.scaled else "none",
            block_size=cache.block_size,
            layout=runner.layout,
            layers=first.layers,
            heads=first.heads,
            head_size=first.head_size,
            groups=groups,
        ),
        numerics=metadata.Numerics(
            spec.dtype, settings.quantization, settings.backend, runner.arithmetic, backend.REVISION
        ),
    )
