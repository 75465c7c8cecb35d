"""Loads a model: traces its graph, chooses the back end, builds the runner and computes the fingerprint."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from baton_config.settings import StartupError
from baton_engine.engine import Engine
from baton_engine.loaded_model import LoadedModel
from baton_engine.loading import devices, kernel_cache, placement, preflight, restart
from baton_engine.loading.model_spec import Draft, ModelSpec
from baton_engine.models import mtp
from baton_engine.scheduler.budget import StepLimits
from baton_engine.settings import EngineSettings
from baton_engine.speculation.draft_model import DraftModelProposer
from baton_engine.speculation.mtp import MtpProposer
from baton_engine.speculation.ngram import NgramProposer
from baton_engine.speculation.proposer import Proposer
from baton_kernels import backend, sharding
from baton_kernels.build import build
from baton_kernels.cache import GroupSpec, RecurrentStateSpec, SlidingWindowSpec
from baton_wire import metadata

if TYPE_CHECKING:
    from baton_engine.kv.disk.cache import DiskCache
    from baton_engine.ranks.group import RankGroup

logger = logging.getLogger(__name__)

_MIN_LOGIT_ROWS = 64  # per step, so that a small --max-num-seqs does not slow prompt log-probabilities


def load(
    folder: Path,
    settings: EngineSettings,
    group: "RankGroup | None" = None,
    draft: Draft | None = None,
    own_cache: Path | None = None,
) -> Engine:
    """Build an engine. With tensor parallelism only rank 0 returns, and the rest enter the follower loop.

    `own_cache` takes the place of `--cache-dir` for what is derived from the weights in `folder`.
    """

    def cached_for(source: Path, settings: EngineSettings) -> EngineSettings:
        return replace(settings, cache_dir=own_cache) if own_cache and source == folder else settings

    open_disk = _disk_opener(settings)
    with contextlib.ExitStack() as files:
        target = _announced(ModelSpec.read_unsized(folder, cached_for(folder, settings), files))
        draft_spec = None
        if draft:
            preflight.check_draft(folder, draft.folder, settings)
            draft_spec = _announced(draft.read(cached_for(draft.folder, settings), files))
            draft_settings = draft.settings(settings)
            if draft_spec.is_mtp_head:
                target = _feeding(target, draft_spec)
        cards = devices.worker_cards(settings)
        settings = placement.resolve_settings(target, settings, cards, draft_spec, devices.free_gpu_bytes)
        if cards and settings.backend == "triton":
            kernel_cache.use(settings.cache_folder)
        draft_model = None
        if draft and draft_spec:
            if settings.backend != "triton":  # on a GPU, the target's pool took all that the draft left
                draft_settings = draft.settings(settings)
            rows = settings.max_num_batched_tokens
            draft_settings = replace(draft_settings, backend=settings.backend, max_num_batched_tokens=rows)
            draft_model = start_runner(draft_spec, cached_for(draft.folder, draft_settings))
        settings = cached_for(folder, settings)
        model = _load_rank(target, settings, group) if group else start_runner(target, settings)
    restart.check(folder, model.fingerprint.digest)
    spec = model.spec
    logger.info(
        f"Context limit {spec.context_limit:,} tokens (the model allows {spec.rope.positions:,}, the pool "
        f"holds {spec.blocks * spec.cache.block_size:,}); {spec.cache.dtype} KV; "
        f"{settings.backend} back end on {model.runner.device}; fingerprint {model.fingerprint.digest}"
    )
    proposer: Proposer | None = NgramProposer() if settings.speculation else None
    if draft_model and draft:
        is_mtp_head = draft_model.spec.is_mtp_head
        proposer = (MtpProposer if is_mtp_head else DraftModelProposer)(
            Engine(draft_model, prefix_caching=not is_mtp_head, overlap=False),
            model,
            draft.speculation.num_speculative_tokens,
        )
    return Engine(
        model, prefix_caching=settings.enable_prefix_caching, proposer=proposer, open_disk=open_disk
    )


def _disk_opener(settings: EngineSettings) -> "Callable[..., DiskCache] | None":
    if settings.kv_disk_cache is None:
        return None
    if not settings.enable_prefix_caching:
        raise StartupError("--kv-disk-cache keeps the prefix cache. Leave out --no-enable-prefix-caching.")
    from baton_engine.kv.disk import cache  # imported late, so that the engine runs without msgspec

    return partial(cache.DiskCache, cache.open_folder(settings.kv_disk_cache, settings.kv_disk_size))


def _announced(spec: ModelSpec) -> ModelSpec:
    kind = spec.config.get("model_type")
    what = "its MTP head" if spec.is_mtp_head else f"a {kind} model of {spec.config.layers} layers"
    logger.info("Loading %s in %s", what, spec.dtype)
    return spec


def _feeding(target: ModelSpec, head: ModelSpec) -> ModelSpec:
    """Make the target give the hidden states that an MTP head takes. The head may be another checkpoint's."""
    for key in ("model_type", "hidden_size"):
        if (found := head.config.get(key)) != (wanted := target.config.get(key)):
            raise StartupError(
                f"The MTP head is from a model whose {key} is {found}, and this model's is {wanted}. "
                "Leave out `model` in --speculative-config, to use this model's own head."
            )
    return replace(target, traced_graph=mtp.with_hidden_states(target.traced_graph))


def _load_rank(spec: ModelSpec, settings: EngineSettings, group: "RankGroup") -> LoadedModel:
    from baton_engine.ranks import agreement
    from baton_engine.ranks.runner import GroupRunner

    loaded = start_runner(spec, agreement.agree_on_settings(group, settings), group)
    agreement.check_fingerprints(group, loaded.fingerprint)
    runner = GroupRunner(loaded.runner, group, loaded.spec.cache)
    if group.rank:
        logger.info("Rank %d of %d is ready", group.rank, group.size)
        runner.follow()
    return loaded._replace(runner=runner)


def start_runner(
    unsized: ModelSpec, settings: EngineSettings, group: "RankGroup | None" = None
) -> LoadedModel:
    """Put a traced model on its device. `settings` must come from `placement.resolve_settings`."""
    spec = unsized.with_pool(settings)
    limits = StepLimits(
        max_sequences=settings.max_num_seqs,
        max_tokens=settings.step_rows,
        max_outputs=max(settings.max_num_seqs, _MIN_LOGIT_ROWS),
    )
    graph, layout = unsized.graph_with(settings.lora)  # placement has cached the encoded graph on `unsized`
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
        adapter_slots=settings.lora.num_slots,
    )
    try:
        runner = build(settings.backend, blueprint)
    except backend.BackendError as error:
        raise StartupError(str(error)) from None
    except (OSError, MemoryError) as error:
        raise StartupError(
            f"Cannot allocate the KV pool and buffers: {error}. "
            "Lower --kv-cache-memory or --max-num-batched-tokens."
        ) from None
    fingerprint, tower = _fingerprint(spec, settings, runner), spec.lazy_tower(settings)
    return LoadedModel(spec, runner, fingerprint, limits, layout, blueprint.adapter_slots, tower=tower)


def _group_metadata(group: GroupSpec) -> metadata.GroupFormat:
    if isinstance(group, RecurrentStateSpec):
        return metadata.GroupFormat("state", group.layers, group.pieces, group.floats)
    kind, window = ("window", group.window) if isinstance(group, SlidingWindowSpec) else ("full", None)
    return metadata.GroupFormat(kind, group.layers, group.heads, group.head_size, group.value_size, window)


def _fingerprint(spec: ModelSpec, settings: EngineSettings, runner: backend.Runner) -> metadata.Fingerprint:
    graph, cache, groups = spec.traced_graph, spec.cache, tuple(map(_group_metadata, spec.cache.groups))
    first = groups[0]
    return metadata.Fingerprint(
        model=spec.digest(),
        rope=metadata.RopeFormat(
            policy="none" if "fixed" in spec.rope.rotations else settings.rope_policy,
            boundary=spec.rope.boundary,
            frequencies=metadata.digest([astuple(table) for table in graph.rope_tables]),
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
