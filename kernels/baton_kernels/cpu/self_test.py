"""A known-answer test at startup, since equal bits rely on each processor behaving as its manual says."""

import hashlib
import json
import logging
import math
import platform
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from baton_kernels import fusion, int4, ops
from baton_kernels.backend import BackendError, Blueprint, LowRank
from baton_kernels.cache import Bytes
from baton_kernels.cpu import _native, memory
from baton_kernels.cpu.decoder_lowering import DecoderLowering
from baton_kernels.cpu.encoder_lowering import EncoderLowering
from baton_kernels.cpu.packing import Packing
from baton_kernels.encoder import EncoderBlueprint, EncoderInputs
from baton_kernels.graph import Graph
from baton_kernels.step import BlocksAt, Chunk, ImageRows, SamplingRow
from baton_kernels.weights import Dtype, Weight, constant, quantized

logger = logging.getLogger(__name__)

KNOWN_ANSWERS = Path(__file__).with_name("known_answers.json")
ARITHMETIC = "any cpu"

_TOKENS, _WIDTH, _HEAD = 37, 70, 24


def _instruction_sets(wanted: str | None) -> list[str]:
    """List the instruction sets to try: the wanted one, or else the fastest, and then the slower ones."""
    available = _native.instruction_sets()
    if wanted is not None and wanted not in available:
        raise BackendError(f"This processor cannot run --cpu-isa {wanted}. It has: {', '.join(available)}.")
    return available[available.index(wanted) if wanted else 0 :]


def name_of(dtype: Dtype, kv_dtype: str | None) -> str:
    """Return the key of an answer in `KNOWN_ANSWERS`."""
    return f"{dtype} {kv_dtype or 'encoder'}"


def choose(wanted: str | None, dtype: Dtype, kv_dtype: str | None) -> tuple[str, str]:
    """Return the first instruction set that passes, and the name of its arithmetic for the fingerprint."""
    isas, known = _instruction_sets(wanted), json.loads(KNOWN_ANSWERS.read_bytes())[name_of(dtype, kv_dtype)]
    for isa, fallback in zip(isas, [*isas[1:], None], strict=True):
        if (found := answer(isa, dtype, kv_dtype)) == known:
            return isa, ARITHMETIC
        outcome = f"stepping down to {fallback}" if fallback else "its answers will differ from other hosts'"
        logger.warning(
            "The %s kernels fail their self-test on this processor; %s. Please report it.", isa, outcome
        )
    return isas[-1], f"{platform.machine()} {found}"


def answer(isa: str, dtype: Dtype, kv_dtype: str | None) -> str:
    """Hash what a tiny language model computes, or with no `kv_dtype`, a tiny encoder."""
    results = _decoder_results(isa, dtype, kv_dtype) if kv_dtype else _encoder_results(isa, dtype)
    return hashlib.sha256(results).hexdigest()[:16]


def _encoder_results(isa: str, dtype: Dtype) -> bytes:
    graph = fusion.fuse(Graph({"embeddings": _encoder()}).encoded(dtype, dtype))
    lowered = EncoderLowering(
        graph, EncoderBlueprint(graph, dtype, _TOKENS, 2, Path(), threads=1), isa, _pack
    )
    ids = np.arange(_TOKENS)
    return lowered.encode(EncoderInputs(np.array([_TOKENS - 3, 3]), np.stack([ids, ids // 6]))).tobytes()


def _decoder_results(isa: str, dtype: Dtype, kv_dtype: str) -> bytes:
    graph = fusion.fuse(fusion.fuse_lora(Graph({"logits": _decoder()}).encoded(dtype, dtype)))
    shape = graph.cache_shape(kv_dtype, 48)
    state = range(1, 1 + shape.state_blocks)
    blueprint = Blueprint(
        graph, dtype, shape, state.stop, _TOKENS, _TOKENS, Path(), threads=1, adapter_slots=1
    )
    lowered = DecoderLowering(graph, blueprint, memory.block_pool(state.stop, shape.block_bytes), isa, _pack)
    lowered.adapters.load(1, {0: LowRank(_noise("a", 5, _WIDTH).read(), _noise("b", 4 * _HEAD, 5).read())})
    results = b""
    for start, stop in ((0, _TOKENS - 1), (_TOKENS - 1, _TOKENS)):
        tokens = range(start, stop)
        sampling = [SamplingRow(logprobs=2, temperature=0.9, top_p=0.9, key=token) for token in tokens]
        chunk = Chunk(tokens, start, [0], 0, len(tokens), (), state, [BlocksAt(len(tokens), state)], 1)
        if not start:
            image = ImageRows(9, _noise("image", 11, _WIDTH).read())
            chunk = chunk._replace(
                images=[image], rope_positions=np.arange(stop) // np.array([[1], [2], [3]])
            )
        sampled, _ = lowered.program.run([chunk], sampling)
        results += repr(sampled).encode() + lowered.logits[: len(tokens)].tobytes()
    return results


def _pack(packings: Sequence[Packing]) -> dict[Packing, Bytes]:
    return {each: np.concatenate([piece() for piece in each.pieces()]) for each in packings}


def _noise(name: str, *shape: int, size: float = 0.25) -> Weight:
    """Make a pseudo-random weight that is equal on every host. Some of its values are denormal."""
    words = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * math.prod(shape)), "<i2").reshape(shape)
    return constant(np.where(words % 32, words * np.float32(size / 32_771), np.float32(1e-40)))


def _projection(name: str, outputs: int, inputs: int) -> ops.Projection:
    return ops.Projection(_noise(name, outputs, inputs), _noise(name, outputs))


def _queries_keys_values(qkv: ops.Node, axes: tuple[int, ...]) -> tuple[ops.Node, ops.Node, ops.Node]:
    q, k, v = (ops.Slice(qkv, start * _HEAD, stop * _HEAD) for start, stop in ((0, 2), (2, 3), (3, 4)))
    table = ops.RopeTable((ops.Rotation(tuple(1 / (1 << pair) for pair in range(_HEAD // 2))),), axes)
    return ops.Rope(q, table, _HEAD), ops.Rope(k, table, _HEAD), v


def _encoder() -> ops.Node:
    """Build a tiny encoder that exercises every kernel of encoders."""
    x: ops.Node = ops.Embed(_noise("table", _TOKENS, _WIDTH)) + ops.Embed(
        _noise("types", 7, _WIDTH), column=1
    )
    x = ops.LayerNorm(x, _noise("norm", _WIDTH, size=2), _noise("shift", _WIDTH), 1e-5)
    q, k, v = _queries_keys_values(
        ops.Linear(x, _projection("qkv", 4 * _HEAD, _WIDTH)), (0, 1) * (_HEAD // 4)
    )
    bias = _noise("distances", 2, 9, size=2).encoded("float32")
    attended = ops.SelfAttention(q, k, v, _HEAD, 0.5, window=30, distance_bias=bias)
    x = x + ops.Linear(attended, ops.Projection(_noise("out", _WIDTH, 2 * _HEAD).encoded("int8")))
    x = x + ops.Activate(ops.Linear(x, _projection("up", _WIDTH, _WIDTH)), ops.Activation("gelu"))
    return ops.Concat(ops.Pool(ops.Clamp(x, -2.0, 3.0), "mean"), ops.Pool(x, "max"), 1)


def _decoder() -> ops.Node:
    """Build a tiny language model that exercises every kernel of language models."""
    x: ops.Node = ops.Splice(ops.Embed(_noise("table", _TOKENS, _WIDTH)))
    normed = ops.Norm(x, ops.RMSNorm(_noise("norm", _WIDTH, size=2), 1e-5))
    qkv = ops.Lora(normed, ops.Linear(normed, _projection("qkv", 4 * _HEAD, _WIDTH)), 0, 5)
    q, k, v = _queries_keys_values(qkv, (0, 1, 2) * (_HEAD // 6))
    kv = ops.CacheWrite(k, v, _HEAD)
    attended = ops.Attention(ops.MulByPosition(q, 0.1, 5), kv, 0.5, sees_whole_images=True)
    x = x + ops.Linear(attended, ops.Projection(_noise("out", _WIDTH, 2 * _HEAD).encoded("int8")))
    searched = int4.Searched(_noise("int4", _WIDTH, 64).view, int4.FOUR_BITS, None)
    x = x + ops.Linear(ops.Slice(x, 0, 64), ops.Projection(quantized(searched)))
    mixed, per_head = ops.Conv(x, _noise("conv", _WIDTH, 3).encoded("float32"), silu=True), _noise("heads", 2)
    q, k, dt = (ops.Slice(mixed, start, stop) for start, stop in ((0, 9), (9, 18), (18, 20)))
    x = x + ops.Scan(mixed, q, k, 9, dt, per_head, per_head + -0.25, dt, per_head)
    expert = ops.Expert(*(_projection(name, _WIDTH, _WIDTH) for name in ("gate", "up", "down")))
    route = ops.Route(ops.Linear(x, _projection("router", 3, _WIDTH)), 2, "softmax")
    x = ops.Experts(x, route, (expert,) * 3, ops.Activation(), x)
    return ops.Softcap(ops.Linear(ops.Outputs(x), _projection("head", _TOKENS, _WIDTH)), 3.0)
