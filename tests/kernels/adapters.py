"""A small model with LoRA ops, and the checks that every back end is put through on it."""

from dataclasses import replace

import numpy as np

from baton_kernels import ops
from baton_kernels.backend import LowRank, Replacement
from baton_kernels.build import build
from baton_kernels.graph import Graph
from baton_kernels.step import Chunk
from tests.kernels import models, toys

INPUTS, OUTPUTS = 75, 150


def model(rank=None):
    """A gated layer. With a `rank`, its gate and up each have a LoRA op."""
    x = ops.Embed(toys.inputs(models.ROWS, INPUTS))
    halves = [ops.Linear(x, models.projection(OUTPUTS, INPUTS, seed, bias=True)) for seed in (0, 1)]
    if rank:
        halves = [ops.Lora(x, half, target, rank) for target, half in enumerate(halves)]
    return ops.Glu(*halves, models.SILU)


def adapter(rank, targets=(0, 1)):
    def low_rank(seed):
        return LowRank(
            toys.random(rank, INPUTS, seed=seed).read(), toys.random(OUTPUTS, rank, seed=seed).read()
        )

    return {target: low_rank(f"adapter {target}") for target in targets}


def block_diagonal(outputs, ranks):
    """The matrices of several projections that are joined into one, as Q, K and V are."""
    inside = np.repeat(range(len(outputs)), outputs)[:, None] == np.repeat(range(len(ranks)), ranks)
    return LowRank(toys.random(sum(ranks), INPUTS).read(), toys.random(*inside.shape).read() * inside)


ADAPTERS = adapter(8), adapter(3, targets=[1]), adapter(20)


def runner(isa, dtype, adapters, rank=20):
    """`isa` may also be another back end. The adapters go into slots 1 and up."""
    backend = isa if isa in ("reference", "triton") else "cpu"
    return loaded(backend, toys.blueprint(model(rank), dtype, isa=isa), adapters)


def loaded(backend, blueprint, adapters):
    blueprint = replace(blueprint, max_rows=256, max_outputs=256, adapter_slots=len(adapters))
    built = build(backend, blueprint)
    for slot, each in enumerate(adapters, 1):
        built.load_adapter(slot, each)
    return built


def outputs(runner, slots, length=20):
    """Run the same tokens once for each slot, in one step. Only a chunk's last 17 get logits."""
    runner.run([Chunk(list(range(length)), 0, [0, 1], 0, 17, adapter=slot) for slot in slots], [])
    return runner.logits(17 * len(slots)).reshape(len(slots), 17, -1)


def check(isa, dtype):
    own, slots = runner(isa, dtype, ADAPTERS), [2, 0, 1, 3, 1]
    together = outputs(own, slots)
    toys.assert_close_in(dtype, together, outputs(runner("reference", dtype, ADAPTERS), slots))
    assert len({each.tobytes() for each in together}) == 4
    for slot, expected in zip(slots[:4], together, strict=False):
        toys.assert_same_bits(outputs(own, [slot])[0], expected)
    toys.assert_same_bits(outputs(toys.runner(model(), isa, dtype), [0])[0], together[1])
    # Neither the slot, nor what it held before, nor the room for higher ranks changes a bit.
    own.load_adapter(3, ADAPTERS[1])
    toys.assert_same_bits(outputs(own, [3])[0], together[0])
    toys.assert_same_bits(outputs(runner(isa, dtype, ADAPTERS[:1], rank=8), [1])[0], together[2])


HIDDEN, EXPERTS, TOKENS = 40, 3, 70
_FIRST_OF_EXPERTS = 10


def rarer_kinds(dtype, *, room=True, gated=True):
    """A graph with room for an adapter's own embeddings, norm and logits, and for its matrices on experts."""

    def projection(outputs, inputs, target):
        lora = ops.LoraTarget(target, 5) if room else None
        return replace(models.projection(outputs, inputs, target, bias=True), lora=lora)

    x, norm = ops.Embed(toys.inputs(TOKENS, INPUTS)), toys.norm(INPUTS // 3)
    if room:
        x = ops.ReplacedEmbeddings(x, 0, 40, TOKENS)
        x = ops.ReplacedScale(ops.Norm(x, replace(norm, weight=toys.given(np.ones(25)))), 1, norm.weight)
    else:
        x = ops.Norm(x, norm)
    experts = (
        ops.Expert(
            projection(HIDDEN, INPUTS, first),
            projection(HIDDEN, INPUTS, first + 1) if gated else None,
            projection(INPUTS, HIDDEN, first + 2),
        )
        for first in range(_FIRST_OF_EXPERTS, _FIRST_OF_EXPERTS + 3 * EXPERTS, 3)
    )
    router = ops.Linear(x, ops.Projection(toys.random(EXPERTS, INPUTS).encoded("float32")))
    x = ops.Outputs(ops.Experts(x, ops.Route(router, 2, "softmax"), tuple(experts), models.SILU, x))
    logits = ops.Linear(x, models.projection(TOKENS, INPUTS))
    graph = Graph({"logits": ops.ReplacedLogits(x, 2, logits, 40) if room else logits}).encoded(dtype, dtype)
    return replace(toys.blueprint(ops.Embed(toys.inputs(TOKENS, INPUTS)), dtype), graph=graph)


def rarer_adapters():
    """One adapter for each kind, and one that has them all."""

    def rows(ids, width):
        return Replacement(np.array(ids), toys.inputs(len(ids), width).read()[::-1].copy())

    def low_rank(target):
        rank, (inputs, outputs) = 3 + target % 3, (HIDDEN, INPUTS) if target % 3 == 0 else (INPUTS, HIDDEN)
        return LowRank(
            *(toys.random(*shape, seed=target).read() for shape in ((rank, inputs), (outputs, rank)))
        )

    on_experts = {target: low_rank(target) for target in range(_FIRST_OF_EXPERTS + 1, _FIRST_OF_EXPERTS + 9)}
    kinds = [
        {0: rows([4, 5, 19, 60], INPUTS)},
        {1: rows([0], 25)},
        {2: rows(range(1, 70, 2), INPUTS)},
        on_experts,
    ]
    return [*kinds, {target: part for kind in kinds for target, part in kind.items()}]


def check_rarer_kinds(isa, dtype, *, gated=True):
    def built(backend, adapters, room=True):
        return loaded(backend, replace(rarer_kinds(dtype, room=room, gated=gated), isa=isa), adapters)

    backend, adapters, slots = (
        "triton" if isa == "triton" else "cpu",
        rarer_adapters(),
        [5, 0, 1, 2, 3, 4, 5],
    )
    own = built(backend, adapters)
    together = outputs(own, slots)
    toys.assert_close_in(dtype, together, outputs(built("reference", adapters), slots))
    assert len({each.tobytes() for each in together}) == 6
    toys.assert_same_bits(outputs(built(backend, [], room=False), [0])[0], together[1])
    toys.assert_same_bits(outputs(own, [5])[0], together[0])
    own.load_adapter(5, adapters[2])  # which must leave nothing of the slot's last adapter
    toys.assert_same_bits(outputs(own, [5])[0], together[4])
