"""From a folder and settings to a running engine."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from baton_config.settings import StartupError
from baton_engine.engine import Engine, LoadedModel
from baton_engine.loading import devices, kernel_cache, placement, preflight, restart
from baton_engine.loading.model_spec import Draft, ModelSpec
from baton_engine.scheduler.budget import StepLimits
from baton_engine.settings import EngineSettings
from baton_engine.speculation.draft_model import DraftModelProposer
from baton_engine.speculation.ngram import NgramProposer
from baton_engine.speculation.proposer import Proposer
from baton_kernels import backend, sharding
from baton_kernels.build import build
from baton_kernels.cache import GroupSpec, RecurrentStateSpec, SlidingWindowSpec
from baton_kernels.graph import Graph
from baton_wire import metadata

if TYPE_CHECKING:
    from baton_engine.kv.disk.cache import DiskCache
    from baton_engine.ranks.group import RankGroup

logger = logging.getLogger(__name__)

_FEWEST_OUTPUTS = 64  # rows of logits in a step, so that a small batch limit does not slow scoring


def load(
    folder: Path, settings: EngineSettings, group: "RankGroup | None" = None, draft: Draft | None = None
) -> Engine:
    """Of a group's ranks, it returns at the first alone."""
    open_disk = _disk_opener(settings)
    with contextlib.ExitStack() as files:
        target, draft_spec = _open(folder, settings, files), None
        if draft:
            preflight.check_draft(folder, draft.folder, settings)
            draft_settings = draft.settings(settings)
            draft_spec = _open(draft.folder, draft_settings, files)
        cards = devices.worker_cards(settings)
        settings = placement.resolve_settings(target, settings, cards, draft_spec, devices.free_gpu_bytes)
        if cards and settings.backend == "triton":
            kernel_cache.use(settings.cache_folder)
        small = None
        if draft_spec:
            rows = settings.max_num_batched_tokens
            own = dataclasses.replace(draft_settings, backend=settings.backend, max_num_batched_tokens=rows)
            small = start_runner(draft_spec, own)
        model = _load_rank(target, settings, group) if group else start_runner(target, settings)
    spec, runner, fingerprint, _ = model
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
    proposer: Proposer | None = NgramProposer() if settings.speculation else None
    if small and draft:
        proposer = DraftModelProposer(
            Engine(small, overlap=False), model, draft.speculation.num_speculative_tokens
        )
    return Engine(
        model, prefix_caching=settings.enable_prefix_caching, proposer=proposer, open_disk=open_disk
    )


def _disk_opener(settings: EngineSettings) -> "Callable[..., DiskCache] | None":
    if settings.kv_disk_cache is None:
        return None
    if not settings.enable_prefix_caching:
        raise StartupError("--kv-disk-cache keeps the prefix cache. Leave out --no-enable-prefix-caching.")
    from baton_engine.kv.disk import cache  # here, so that the engine runs without msgspec

    return partial(cache.DiskCache, cache.open_folder(settings.kv_disk_cache, settings.kv_disk_size))


def _open(folder: Path, settings: EngineSettings, files: contextlib.ExitStack) -> ModelSpec:
    spec = ModelSpec.read_unsized(folder, settings, files)
    logger.info(
        "Loading a %s model of %d layers in %s", spec.config.get("model_type"), spec.config.layers, spec.dtype
    )
    return spec


def _load_rank(spec: ModelSpec, settings: EngineSettings, group: "RankGroup") -> LoadedModel:
    from baton_engine.ranks import agreement
    from baton_engine.ranks.runner import GroupRunner

    loaded = start_runner(spec, agreement.settings_of_all(group, settings), group)
    agreement.check_fingerprints(group, loaded.fingerprint)
    runner = GroupRunner(loaded.runner, group, loaded.spec.cache)
    if group.rank:
        logger.info("Rank %d of %d is ready", group.rank, group.size)
        runner.follow()
    return loaded._replace(runner=runner)


def start_runner(
    unsized: ModelSpec, settings: EngineSettings, group: "RankGroup | None" = None
) -> LoadedModel:
    """Put a traced model on its device. `settings` have been through `placement.resolve_settings`."""
    spec = unsized.with_pool(settings)
    limits = StepLimits(
        max_sequences=settings.max_num_seqs,
        max_tokens=settings.step_rows,
        max_outputs=max(settings.max_num_seqs, _FEWEST_OUTPUTS),
    )
    runner = _build(unsized.encoded_graph, spec, settings, limits, group)
    return LoadedModel(spec, runner, _fingerprint(spec.traced_graph, spec, settings, runner), limits)


def _build(
    graph: Graph, spec: ModelSpec, settings: EngineSettings, limits: StepLimits, group: "RankGroup | None"
) -> backend.Runner:
    blueprint = backend.Blueprint(
        graph=sharding.shard(graph, group.rank, group.size) if group else graph,
        dtype=spec.dtype,
        cache=sharding.cache_shape(spec.cache, group.rank, group.size) if group else spec.cache,
        blocks=spec.blocks,
        max_rows=limits.max_tokens,
        max_outputs=limits.max_outputs,
        folder=settings.cache_folder,
        threads=settings.threads,
        isa=None if settings.cpu_isa == "auto" else settings.cpu_isa,
        ranks=group,
        eager=settings.enforce_eager,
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


def _described(group: GroupSpec) -> metadata.GroupFormat:
    if isinstance(group, RecurrentStateSpec):
        return metadata.GroupFormat("state", group.layers, group.pieces, group.floats)
    kind, window = ("window", group.window) if isinstance(group, SlidingWindowSpec) else ("full", None)
    return metadata.GroupFormat(kind, group.layers, group.heads, group.head_size, group.value_size, window)


def _fingerprint(
    graph: Graph, spec: ModelSpec, settings: EngineSettings, runner: backend.Runner
) -> metadata.Fingerprint:
    cache, groups = spec.cache, tuple(map(_described, spec.cache.groups))
    first = groups[0]
    return metadata.Fingerprint(
        model=graph.digest(),
        rope=metadata.RopeFormat(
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
