"""LoRA adapters on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

from baton_kernels import fusion, ops
from baton_kernels.backend import LowRank, Replacement
from baton_kernels.cpu import _native
from baton_kernels.graph import Graph
from baton_kernels.step import Chunk
from tests.kernels import adapters, models, toys
from tests.kernels.adapters import ADAPTERS, INPUTS, OUTPUTS
from tests.kernels.isas import every_isa

BEST = _native.instruction_sets()[0]
X = ops.Embed(toys.inputs(models.ROWS, INPUTS))
PROJECTION = models.projection(OUTPUTS, INPUTS)


def with_adapters(blueprint, loaded=ADAPTERS):
    """Return a CPU runner and a reference runner."""
    return [adapters.loaded(backend, blueprint, loaded) for backend in ("cpu", "reference")]


@every_isa
@toys.every_dtype
def test_each_row_gets_its_own_adapter(isa, dtype):
    adapters.check(isa, dtype)


@every_isa
@toys.every_dtype
@pytest.mark.parametrize("gated", [True, False])
def test_each_row_gets_its_own_embeddings_norm_experts_and_logits(isa, dtype, gated):
    adapters.check_rarer_kinds(isa, dtype, gated=gated)


@pytest.mark.parametrize(("ids", "width"), [(range(41), INPUTS), ([3, 2], INPUTS), ([2], 74), ([-1], INPUTS)])
def test_replaced_rows_that_do_not_fit_are_refused(ids, width):
    own = Replacement(np.array(ids), np.ones((len(ids), width), np.float32))
    with pytest.raises(ValueError, match="up to 40 rows of 75 values"):
        adapters.loaded("cpu", adapters.rarer_kinds("float32"), [{0: own}])


@toys.every_dtype
def test_fusing_an_adapter_into_its_projection_changes_no_bit(dtype, monkeypatch):
    fused = adapters.outputs(adapters.runner(BEST, dtype, ADAPTERS), [1, 2, 0, 3] * 3)
    monkeypatch.setattr(fusion, "fuse_lora", lambda graph: graph)
    toys.assert_same_bits(adapters.outputs(adapters.runner(BEST, dtype, ADAPTERS), [1, 2, 0, 3] * 3), fused)


@toys.every_dtype
def test_bits_depend_on_neither_the_threads_nor_the_rows_that_share_an_adapter(dtype):
    def outputs(threads, slots):
        blueprint = toys.blueprint(adapters.model(20), dtype, threads=threads)
        return adapters.outputs(adapters.loaded("cpu", blueprint, ADAPTERS), slots)

    (alone,) = outputs(1, [3])
    toys.assert_same_bits(outputs(5, [3])[0], alone)
    toys.assert_same_bits(outputs(2, [3, 0] * 6)[::2], np.stack([alone] * 6))


@toys.every_dtype
@pytest.mark.parametrize("ranks", [(5, 0, 3), (37, 16, 33), (600, 1, 500)])
def test_a_block_diagonal_b_matches_the_reference_and_can_be_divided_among_ranks(dtype, ranks):
    def blueprint(first):
        lora = ops.Lora(X, ops.Linear(X, models.projection(300, INPUTS)[first:]), 0, sum(ranks), first)
        return toys.blueprint(lora, dtype)

    adapter = [{0: adapters.block_diagonal((70, 130, 100), ranks)}]
    own, expected = (adapters.outputs(each, [1]) for each in with_adapters(blueprint(0), adapter))
    toys.assert_close_in(dtype, own, expected)
    toys.assert_same_bits(
        adapters.outputs(adapters.loaded("cpu", blueprint(32), adapter), [1]), own[..., 32:]
    )


def test_an_adapter_can_follow_the_selection_of_outputs():
    x = ops.Outputs(X)
    graph = Graph({"logits": ops.Lora(x, ops.Linear(x, PROJECTION), 1, 20)}).encoded("float32", "float32")
    runners = with_adapters(replace(toys.blueprint(X), graph=graph))
    chunks = [
        Chunk(range(9), 0, [0], 0, outputs, adapter=slot)
        for slot, outputs in ((1, 0), (3, 2), (0, 1), (1, 4))
    ]
    for runner in runners:
        runner.run(chunks, [])
    toys.assert_close(*(runner.logits(7) for runner in runners))


@pytest.mark.parametrize("reader", [lambda base: base, lambda base: ops.Slice(base, 0, OUTPUTS)])
def test_another_reader_of_the_projection_does_not_see_the_adapter(reader):
    base = ops.Linear(X, PROJECTION)
    runners = with_adapters(toys.blueprint(ops.Concat(ops.Lora(X, reader(base), 1, 20), base, 1)))
    toys.assert_close(*(adapters.outputs(runner, [2, 0, 3]) for runner in runners))


def test_an_adapter_on_int8_weights_keeps_the_models_dtype():
    runners = with_adapters(toys.blueprint(adapters.model(20), matrices="int8"))
    toys.assert_close(*(adapters.outputs(runner, [2, 0, 3]) for runner in runners))


def test_a_slot_that_does_not_exist_is_refused():
    runner = adapters.runner(BEST, "float32", ADAPTERS)
    for slot in (-1, 4):
        with pytest.raises(ValueError, match="no such adapter slot"):
            adapters.outputs(runner, [slot])
    for slot in (0, 4):
        with pytest.raises(ValueError, match=f"no adapter slot {slot}"):
            runner.load_adapter(slot, ADAPTERS[0])


@pytest.mark.parametrize(
    ("a", "b"), [((21, INPUTS), (OUTPUTS, 21)), ((4, 76), (OUTPUTS, 4)), ((4, INPUTS), (149, 4))]
)
def test_an_adapter_that_does_not_fit_is_refused_and_the_slot_keeps_its_old_one(a, b):
    runner = adapters.runner(BEST, "float32", ADAPTERS)
    before = adapters.outputs(runner, [1])
    with pytest.raises(ValueError, match="target 1 have the shapes"):
        runner.load_adapter(1, ADAPTERS[2] | {1: LowRank(np.ones(a, np.float32), np.ones(b, np.float32))})
    toys.assert_same_bits(adapters.outputs(runner, [1]), before)
