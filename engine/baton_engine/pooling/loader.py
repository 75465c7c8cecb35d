"""Loads a pooling model: traces its graph, chooses the back end, and computes the fingerprint."""

import logging
from contextlib import ExitStack
from dataclasses import astuple, replace
from pathlib import Path

from baton_engine.loading import devices, kernel_cache, restart
from baton_engine.loading.encoders import start_encoder
from baton_engine.pooling.engine import EncoderEngine, EncoderLimits
from baton_engine.pooling.spec import EncoderSpec
from baton_engine.pooling.task import TaskOptions
from baton_engine.settings import EngineSettings
from baton_kernels import backend
from baton_wire import metadata

logger = logging.getLogger(__name__)

_CPU_STEP_TOKENS = 1024
_GPU_STEP_TOKENS = 8192
_NO_KV = metadata.KVFormat("none", "none", block_size=0, layout="none", layers=0, heads=0, head_size=0)


def load(folder: Path, settings: EngineSettings, options: TaskOptions | None = None) -> EncoderEngine:
    with ExitStack() as files:
        spec = EncoderSpec.read(folder, settings, options or TaskOptions())
        engine = start(spec.with_files(folder, settings, files), settings)
    restart.check(folder, engine.fingerprint.digest)
    return engine


def start(spec: EncoderSpec, settings: EngineSettings) -> EncoderEngine:
    """Put a traced model on its device."""
    if is_on_gpu := _runs_on_gpu(spec, settings):
        kernel_cache.use(settings.cache_folder)
    name = settings.backend if settings.backend != "auto" else "triton" if is_on_gpu else "cpu"
    budget = settings.max_num_batched_tokens or (_GPU_STEP_TOKENS if is_on_gpu else _CPU_STEP_TOKENS)
    limits = EncoderLimits(budget, settings.max_num_seqs)
    graph = spec.traced_graph.encoded(spec.dtype if settings.quantization == "none" else "int8", spec.dtype)
    rows = max(limits.max_tokens, spec.max_length)
    advice = "Lower --max-model-len or --max-num-batched-tokens."
    encoder = start_encoder(
        graph, spec.dtype, replace(settings, backend=name), rows, limits.max_sequences, advice
    )
    numerics = metadata.Numerics(
        spec.dtype, settings.quantization, name, encoder.arithmetic, backend.REVISION
    )
    engine = EncoderEngine(spec, encoder, _fingerprint(spec, settings, numerics), limits)
    logger.info(
        f"A {spec.config.get('model_type')} {'reranker' if spec.pipeline.is_cross_encoder else 'embedder'} "
        f"in {spec.dtype}, for up to {spec.max_length:,} tokens; {name} back end on {encoder.device}; "
        f"fingerprint {engine.fingerprint.digest}"
    )
    return engine


def _runs_on_gpu(spec: EncoderSpec, settings: EngineSettings) -> bool:
    cards = devices.worker_cards(settings)
    if cards and spec.dtype == "bfloat16" and not cards[0].has_bfloat16:
        devices.fall_back(settings, f"The {cards[0].name} cannot multiply bfloat16. Use --dtype float32.")
        return False
    return bool(cards)


def _fingerprint(
    spec: EncoderSpec, settings: EngineSettings, numerics: metadata.Numerics
) -> metadata.Fingerprint:
    """The model's part includes what the host adds to the graph, and the length that texts are cut to."""
    graph, pipeline = spec.traced_graph, spec.pipeline
    inputs = astuple(pipeline.head), spec.padding_position, spec.config.get("pad_token_id"), spec.max_length
    outputs = pipeline.use_activation, pipeline.truncate_dim, pipeline.similarity
    frequencies = metadata.digest([astuple(table) for table in graph.rope_tables])
    return metadata.Fingerprint(
        model=metadata.digest([graph.digest(), *inputs, *outputs]),
        rope=metadata.RopeFormat(settings.rope_policy, None, frequencies),
        kv_format=_NO_KV,
        numerics=numerics,
    )
