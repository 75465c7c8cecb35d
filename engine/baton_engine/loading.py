"""From a folder and settings to a running engine."""

import dataclasses
import logging
from pathlib import Path

from baton_engine import devices
from baton_engine.checkpoint import Checkpoint
from baton_engine.engine import Engine
from baton_engine.model_spec import ModelSpec
from baton_engine.models.decoder import Decoder
from baton_engine.scheduler import Limits
from baton_engine.settings import EngineSettings
from baton_kernels import backend
from baton_wire import metadata
from baton_wire.settings import StartupError

logger = logging.getLogger(__name__)

_STEP_TOKENS = 256
_FEWEST_OUTPUTS = 64  # rows of logits in a step, so that a small batch limit does not slow scoring


def load(folder: Path, settings: EngineSettings) -> Engine:
    settings = devices.settle(folder, settings, free_only=True)
    spec = ModelSpec.read(folder, settings)
    logger.info("Loading a %s model of %d layers in %s", spec.family, spec.size.layers, spec.dtype)
    checkpoint = Checkpoint(folder, spec.scale_block)
    model = spec.build(checkpoint.weight)
    limits = Limits(
        sequences=settings.max_num_seqs,
        rows=settings.max_num_batched_tokens or _STEP_TOKENS,
        outputs=max(settings.max_num_seqs, _FEWEST_OUTPUTS),
    )
    blueprint = backend.Blueprint(
        model=model,
        weights_digest=metadata.digest([checkpoint.digest(settings.cache_folder), spec.scale_block]),
        dtype=spec.dtype,
        cache=spec.cache,
        blocks=spec.blocks,
        rotations=tuple(spec.rope.rotations.values()),
        most_rows=limits.rows,
        most_outputs=limits.outputs,
        folder=settings.cache_folder,
        threads=settings.threads,
        device=None if settings.cpu_isa == "auto" else settings.cpu_isa,
        group=spec.size.heads // spec.size.kv_heads,
        quantized=settings.quantization == "int8",
    )
    name = settings.backend
    try:
        runner = backend.build(name, blueprint)
    except backend.BackendError as error:
        raise StartupError(str(error)) from None
    except (OSError, MemoryError) as error:
        raise StartupError(
            f"Cannot allocate the KV pool and buffers: {error}. "
            "Lower --kv-cache-memory or --max-num-batched-tokens."
        ) from None

    cache = spec.cache
    fingerprint = metadata.Fingerprint(
        model=metadata.digest([blueprint.weights_digest, _architecture(spec, model)]),
        rope=metadata.Rope(
            policy="none" if "fixed" in spec.rope.rotations else settings.rope_policy,
            boundary=spec.rope.boundary,
            frequencies=metadata.digest([dataclasses.astuple(rotation) for rotation in blueprint.rotations]),
        ),
        kv_format=metadata.KVFormat(
            dtype=cache.dtype,
            scales="token-head" if cache.scaled else "none",
            block_size=cache.block_size,
            layout=runner.layout,
            layers=cache.layers,
            heads=cache.heads,
            head_size=cache.head_size,
        ),
        numerics=metadata.Numerics(spec.dtype, settings.quantization, name, runner.device, backend.REVISION),
    )
    logger.info(
        "Context limit %s tokens (the model allows %s, the pool holds %s); "
        "%s KV; %s back end on %s; fingerprint %s",
        *(
            f"{tokens:,}"
            for tokens in (spec.context_limit, spec.rope.positions, spec.blocks * cache.block_size)
        ),
        *(cache.dtype, name, runner.device, fingerprint.digest),
    )
    return Engine(spec, runner, fingerprint, limits, settings.enable_prefix_caching, settings.speculation)


def _architecture(spec: ModelSpec, model: Decoder) -> list[object]:
    """What the config adds to the weights: whatever of it changes the arithmetic, and nothing else."""
    layers = [
        (
            layer.attention.window,
            getattr(layer.mlp, "chosen", None),
            layer.qkv_bias is None,
            layer.out_bias is None,
        )
        for layer in model.layers
    ]
    return [spec.family, dataclasses.astuple(spec.size), model.head.name, layers]
