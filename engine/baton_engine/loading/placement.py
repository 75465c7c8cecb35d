"""Chooses a worker's back end, and sizes its KV pool from the memory that the model leaves free."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

from baton_config.settings import StartupError
from baton_engine.loading import devices
from baton_engine.loading.devices import Card
from baton_engine.loading.model_spec import ModelSpec
from baton_engine.settings import DRAFT_POOL_SHARE, EngineSettings
from baton_engine.vision.tower import CACHE_BYTES
from baton_kernels import sharding
from baton_kernels.triton import sizes

SMALLER_WEIGHTS = MappingProxyType(
    {"float32": "--dtype bfloat16", "bfloat16": "--quantization int8", "int8": "--quantization int4"}
)
_GPU_STEP_TOKENS = 2048
_GPU_RESERVE = 1024**3  # for the driver's context, kernels and graphs
_HOST_RESERVE = 1024**3  # for the processes themselves
_HOST_UTILIZATION = 0.9  # the rest is the system's


class GPUFootprint(NamedTuple):
    """The bytes that a model takes on the GPU of rank 0, which has the largest shard."""

    weights: int
    buffers: int
    block: int  # this rank's part of one KV block
    adapters: int

    @classmethod
    def of(cls, spec: ModelSpec, settings: EngineSettings) -> "GPUFootprint":
        whole, _ = spec.graph_with(settings.lora)
        graph = sharding.shard(whole, 0, spec.ranks) if spec.ranks > 1 else whole
        outputs = max(settings.max_num_seqs, 256)
        # Activations count twice, for the allocator's slack. The sampler needs room for the logits twice.
        activations = whole.activation_bytes(settings.step_rows, outputs)
        logits = 4 * outputs * spec.config.vocabulary
        slots = 1 + settings.lora.num_slots  # slot 0 holds zeros
        return cls(
            weights=sizes.weight_bytes(graph, spec.dtype),
            buffers=2 * activations + 2 * logits + sizes.scratch_bytes(graph, spec.dtype),
            block=sharding.cache_shape(spec.cache, 0, spec.ranks).block_bytes,
            adapters=sizes.adapter_bytes(graph, spec.dtype, slots),
        )

    def total(self, blocks: int) -> int:
        return self.weights + self.buffers + self.adapters + blocks * self.block


def resolve_settings(
    spec: ModelSpec,
    settings: EngineSettings,
    cards: Sequence[Card],
    draft: ModelSpec | None = None,
    free_bytes: Callable[[], int] | None = None,
) -> EngineSettings:
    """Fill in the back end, the KV pool's size and, where the default differs, the token budget of a step.

    `cards` are the GPUs that the worker would use. The back end does not depend on the draft model, the
    adapters or the free memory, so every worker of a model chooses the same one, whenever it starts.
    """
    if 0 < len(cards) < settings.local_ranks:
        raise StartupError(
            f"This machine has {settings.local_ranks} of the worker's ranks, but {len(cards)} GPUs are "
            "visible. Lower --tensor-parallel-size, raise --nnodes, or pass --backend cpu."
        )
    if cards:
        rows = settings.max_num_batched_tokens or max(_GPU_STEP_TOKENS, _whole_image_tokens(spec))
        on_gpu = replace(settings, backend="triton", max_num_batched_tokens=rows)
        footprint = GPUFootprint.of(spec, on_gpu.without_lora())
        reason = _lack_of_bfloat16(spec, cards)
        if not reason and settings.backend == "auto":
            reason = _lack_of_room(spec, footprint, on_gpu, cards)
        if not reason:
            if settings.lora.enable_lora:
                footprint = GPUFootprint.of(spec, on_gpu)
            pool = _pool_on_card(spec, footprint, on_gpu, cards, draft, free_bytes)
            return replace(on_gpu, kv_cache_memory=pool)
        devices.fall_back(settings, reason)
    backend = "cpu" if settings.backend == "auto" else settings.backend
    if settings.max_num_batched_tokens is None and (rows := _whole_image_tokens(spec)) > settings.step_rows:
        settings = replace(settings, max_num_batched_tokens=rows)
    return replace(settings, backend=backend, kv_cache_memory=_pool_on_host(spec, settings, draft))


def _whole_image_tokens(spec: ModelSpec) -> int:
    """Count the tokens that a step needs for an image, in a model that computes each image in one step."""
    if not (spec.vision.tower and spec.splicing and spec.splicing.sees_whole_images):
        return 0
    return spec.vision.tower.max_soft_tokens or spec.splicing.format.max_tokens


def _tower_bytes_on_card(spec: ModelSpec) -> int:
    """Count the memory that is set aside for a vision tower, which takes it at the first image."""
    if (tower := spec.vision.tower) is None:
        return 0
    graph = tower.encoded(spec.dtype, spec.quantization)
    activations = graph.activation_bytes(tower.max_patches, tower.format.max_tokens)
    return sizes.weight_bytes(graph, spec.dtype) + 2 * activations + sizes.scratch_bytes(graph, spec.dtype)


def _smallest(cards: Sequence[Card]) -> Card:
    return min(cards, key=lambda card: card.total_bytes)


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def _lack_of_bfloat16(spec: ModelSpec, cards: Sequence[Card]) -> str | None:
    old = next((card for card in cards if not card.has_bfloat16), None)
    if old is None or spec.dtype != "bfloat16":
        return None
    return (
        f"The {old.name} cannot multiply bfloat16, which needs compute capability 8.0. "
        "Use --dtype float32, or choose another card with CUDA_VISIBLE_DEVICES."
    )


def _lack_of_room(
    spec: ModelSpec, footprint: GPUFootprint, settings: EngineSettings, cards: Sequence[Card]
) -> str | None:
    """Give the reason to run on the CPU if the model fits in host memory but not on an unshared GPU."""
    card = _smallest(cards)
    room = card.total_bytes * max(settings.gpu_memory_utilization, EngineSettings().gpu_memory_utilization)
    needed = _GPU_RESERVE + footprint.total(spec.cache.max_blocks(1, settings.step_rows))
    needed_on_host = _HOST_RESERVE + spec.encoded_graph.weight_bytes() // settings.nnodes
    if needed <= room or needed_on_host > devices.host_bytes():
        return None
    return (
        f"This model needs {_gigabytes(needed)} of a GPU, but a worker may take {_gigabytes(room)} of the "
        f"{card.name}. {_ways_to_fit(spec, needed <= card.total_bytes)}"
    )


def _ways_to_fit(spec: ModelSpec, fits_whole_card: bool) -> str:
    if fits_whole_card:
        return "Raise --gpu-memory-utilization, or run fewer workers on the card."
    return f"Try {SMALLER_WEIGHTS.get(spec.weight_type, 'a smaller model')}, or raise --tensor-parallel-size."


def _pool_on_card(
    spec: ModelSpec,
    footprint: GPUFootprint,
    settings: EngineSettings,
    cards: Sequence[Card],
    draft: ModelSpec | None,
    free_bytes: Callable[[], int] | None,
) -> int:
    """Return the KV pool's size in bytes, summed over the ranks, or refuse a model that does not fit."""
    if draft and draft.is_mtp_head:
        raise StartupError("Baton runs an MTP head only on the CPU. Leave out --speculative-config.")
    if draft and (reason := _lack_of_bfloat16(draft, cards)):
        raise StartupError(f"The draft model cannot run here. {reason}")
    card = _smallest(cards)
    draft_bytes = GPUFootprint.of(draft, settings.without_lora()).total(draft.blocks) if draft else 0
    share = int(settings.gpu_memory_utilization * card.total_bytes)
    tower_bytes = _tower_bytes_on_card(spec)
    fixed = _GPU_RESERVE + draft_bytes + tower_bytes + footprint.total(0)
    needs = f"This model{' with its draft' if draft_bytes else ''} needs {_gigabytes(fixed)} before any KV"
    if footprint.adapters:
        needs += f", of which --max-loras and --max-lora-rank take {_gigabytes(footprint.adapters)}"
    if tower_bytes:
        needs += f" ({_gigabytes(tower_bytes)} less with --language-model-only)"

    def for_context(tokens: int) -> int:
        return spec.cache.max_blocks(tokens, settings.step_rows) * footprint.block

    if (least := fixed + for_context(1)) > share:
        raise StartupError(
            f"{needs}, but this worker has {_gigabytes(share)} of the {card.name}. "
            f"{_ways_to_fit(spec, least <= card.total_bytes)} To run without the GPU, pass --backend cpu."
        )
    if settings.kv_cache_memory is None:
        context = min(settings.max_model_len or 1, spec.rope.positions)
        if fixed + (pool := for_context(context)) > share:
            raise StartupError(
                f"{needs}, and {_gigabytes(pool)} for a context of {context:,} tokens, but this worker has "
                f"{_gigabytes(share)} of the {card.name}. "
                "Lower --max-model-len, raise --gpu-memory-utilization, or use --kv-cache-dtype fp8."
            )
    else:  # an explicit --kv-cache-memory may exceed the worker's share, but not the GPU
        pool = settings.kv_cache_memory // spec.cache.block_bytes * footprint.block
        if fixed + pool > card.total_bytes:
            raise StartupError(
                f"{needs}, and {_gigabytes(pool)} for its pool, but the {card.name} has "
                f"{_gigabytes(card.total_bytes)}. Lower --kv-cache-memory, or leave it out."
            )
    free = free_bytes() if free_bytes else card.total_bytes
    if fixed + pool > free:
        raise StartupError(
            f"The {card.name} is busy: this worker needs {_gigabytes(fixed + pool)}, and other processes "
            f"leave {_gigabytes(free)}. Start again when it is free, or pass --backend cpu."
        )
    blocks = (min(share, free) - fixed) // footprint.block
    return blocks * spec.cache.block_bytes if settings.kv_cache_memory is None else settings.kv_cache_memory


def _pool_on_host(spec: ModelSpec, settings: EngineSettings, draft: ModelSpec | None) -> int:
    """Size the KV pool from this worker's share of the memory that the weights leave.

    The prefix cache fills any pool in time, so the default leaves half of the share to other programs,
    unless one full context needs more. It never depends on free memory: a restart keeps the context limit.
    """
    if settings.kv_cache_memory is not None:
        return settings.kv_cache_memory

    def for_context(tokens: int) -> int:
        return spec.cache.max_blocks(tokens, settings.step_rows) * spec.cache.block_bytes

    weights = spec.encoded_graph.weight_bytes() // settings.nnodes
    spare = int(_HOST_UTILIZATION * devices.host_bytes()) - _HOST_RESERVE - weights
    adapters = sizes.adapter_bytes(spec.graph_with(settings.lora)[0], spec.dtype, settings.lora.num_slots)
    share = spare // settings.host_workers - adapters
    if tower := spec.vision.tower:
        weights = tower.encoded(spec.dtype, spec.quantization).weight_bytes() // settings.host_workers
        share -= weights + tower.graph.activation_bytes(tower.max_patches, 0) + CACHE_BYTES
    if draft:
        share = int((share - draft.encoded_graph.weight_bytes()) / (1 + DRAFT_POOL_SHARE))
    context = for_context(min(settings.max_model_len or spec.rope.positions, spec.rope.positions))
    # Where the weights leave next to nothing, a usable context and preflight's warning beat a refusal.
    least = min(context, settings.pool_bytes)
    return max(share // 2, min(context, share), least)
