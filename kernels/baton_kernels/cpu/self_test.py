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
from baton_kernels.backend import Blueprint
from baton_kernels.cache import Bytes
from baton_kernels.cpu import memory
from baton_kernels.cpu.lowering import Lowering
from baton_kernels.cpu.packing import Packing
from baton_kernels.graph import Graph
from baton_kernels.step import BlocksAt, Chunk, SamplingRow
from baton_kernels.weights import Dtype, Weight, constant, quantized

logger = logging.getLogger(__name__)

KNOWN_ANSWERS = Path(__file__).with_name("known_answers.json")
ARITHMETIC = "any cpu"

_TOKENS, _WIDTH, _HEAD = 37, 70, 24


def choose(isas: Sequence[str], dtype: Dtype, kv_dtype: str) -> tuple[str, str]:
    """Return the first instruction set that passes, and the name of its arithmetic for the fingerprint."""
    known = json.loads(KNOWN_ANSWERS.read_bytes())[f"{dtype} {kv_dtype}"]
    for isa, fallback in zip(isas, [*isas[1:], None], strict=True):
        if (found := answer(isa, dtype, kv_dtype)) == known:
            return isa, ARITHMETIC
        outcome = f"stepping down to {fallback}" if fallback else "its answers will differ from other hosts'"
        logger.warning(
            "The %s kernels fail their self-test on this processor; %s. Please report it.", isa, outcome
        )
    return isas[-1], f"{platform.machine()} {found}"


def answer(isa: str, dtype: Dtype, kv_dtype: str) -> str:
    graph = fusion.fuse(Graph({"logits": _model()}).encoded(dtype, dtype))
    shape = graph.cache_shape(kv_dtype, 48)
    state = range(1, 1 + shape.state_blocks)
    blueprint = Blueprint(graph, dtype, shape, state.stop, _TOKENS, _TOKENS, Path(), threads=1)
    lowered = Lowering(graph, blueprint, memory.block_pool(state.stop, shape.block_bytes), isa, _pack)
    content = hashlib.sha256()
    for start, stop in ((0, _TOKENS - 1), (_TOKENS - 1, _TOKENS)):
        tokens = range(start, stop)
        sampling = [SamplingRow(logprobs=2, temperature=0.9, top_p=0.9, key=token) for token in tokens]
        chunk = Chunk(tokens, start, [0], 0, len(tokens), (), state, [BlocksAt(len(tokens), state)])
        sampled, _ = lowered.program.run([chunk], sampling)
        content.update(repr(sampled).encode() + lowered.logits[: len(tokens)].tobytes())
    return content.hexdigest()[:16]


def _pack(packings: Sequence[Packing]) -> dict[Packing, Bytes]:
    return {each: np.concatenate([piece() for piece in each.pieces()]) for each in packings}


def _noise(name: str, *shape: int, size: float = 0.25) -> Weight:
    """Make a pseudo-random weight that is equal on every host. Some of its values are denormal."""
    words = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * math.prod(shape)), "<i2").reshape(shape)
    return constant(np.where(words % 32, words * np.float32(size / 32_771), np.float32(1e-40)))


def _model() -> ops.Node:
    """Build a tiny model that exercises every kernel."""

    def projection(name: str, outputs: int, inputs: int) -> ops.Projection:
        return ops.Projection(_noise(name, outputs, inputs), _noise(name, outputs))

    x: ops.Node = ops.Embed(_noise("table", _TOKENS, _WIDTH))
    normed = ops.Norm(x, ops.RMSNorm(_noise("norm", _WIDTH, size=2), 1e-5))
    qkv = ops.Linear(normed, projection("qkv", 4 * _HEAD, _WIDTH))
    q, k, v = (ops.Slice(qkv, start * _HEAD, stop * _HEAD) for start, stop in ((0, 2), (2, 3), (3, 4)))
    table = ops.RopeTable((ops.Rotation(tuple(1 / (1 << pair) for pair in range(_HEAD // 2))),))
    kv = ops.CacheWrite(ops.Rope(k, table, _HEAD), v, _HEAD)
    attended = ops.Attention(ops.MulByPosition(ops.Rope(q, table, _HEAD), 0.1, 5), kv, 0.5)
    x = x + ops.Linear(attended, ops.Projection(_noise("out", _WIDTH, 2 * _HEAD).encoded("int8")))
    searched = int4.Searched(_noise("int4", _WIDTH, 64).view, int4.FOUR_BITS, None)
    x = x + ops.Linear(ops.Slice(x, 0, 64), ops.Projection(quantized(searched)))
    mixed, per_head = ops.Conv(x, _noise("conv", _WIDTH, 3).encoded("float32"), silu=True), _noise("heads", 2)
    q, k, dt = (ops.Slice(mixed, start, stop) for start, stop in ((0, 9), (9, 18), (18, 20)))
    x = x + ops.Scan(mixed, q, k, 9, dt, per_head, per_head + -0.25, dt, per_head)
    expert = ops.Expert(*(projection(name, _WIDTH, _WIDTH) for name in ("gate", "up", "down")))
    route = ops.Route(ops.Linear(x, projection("router", 3, _WIDTH)), 2, "softmax")
    x = ops.Experts(x, route, (expert,) * 3, ops.Activation(), x)
    return ops.Softcap(ops.Linear(ops.Outputs(x), projection("head", _TOKENS, _WIDTH)), 3.0)
