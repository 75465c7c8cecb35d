"""What the runner does around its kernels: graphs, tiles, work lists, loading, ranks and a hung card."""

import threading
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from baton_kernels import ops, sharding, weights
from baton_kernels.step import Chunk, SamplingRow, StepInputs
from baton_kernels.triton import device, matmul, matrices, tiles
from baton_kernels.triton.batch import StepSize, Tiling
from baton_kernels.triton.cache import DevicePool
from baton_kernels.triton.device import DTYPES, Device
from baton_kernels.triton.runner import TritonRunner
from tests.kernels import adapters, images, models, toys
from tests.kernels.triton.card import HALF, INTERPRETED, swept

interpreted = pytest.mark.skipif(not INTERPRETED, reason="not applicable: it stands in for the card")
MODEL = ops.Linear(models.Heads(8, 1, 16, pairs=8).model(), models.projection(64, 128))
STEPS = [
    [Chunk(list(range(20)), 0, [0, 1], 0, 1), Chunk([5], 0, [2], 1, 1)],
    [Chunk([7], 20, [0, 1], 0, 1), Chunk([9, 3], 1, [2], 1, 2)],
    [Chunk([8], 21, [0, 1], 0, 1), Chunk(list(range(30)), 3, [2, 3, 4], 1, 1)],
]


class Taped(Device):
    """Like a CUDA graph, a replay may launch only what the capture did, with the same grids and numbers."""

    captures = runs_self_test = True

    def __init__(self):
        super().__init__("interpreter", "taped")
        vars(self).update(tape=[], replays=[])

    def launch(self, kernel, grid, *arguments, **constants):
        self.tape.append(
            (
                kernel,
                grid,
                [each for each in arguments if not isinstance(each, torch.Tensor | TensorDescriptor)],
                constants,
            )
        )
        super().launch(kernel, grid, *arguments, **constants)

    def capture(self, launches):
        def taped():
            self.tape.clear()
            launches()
            return list(self.tape)

        captured = taped()
        return lambda: self.replays.append(taped() == captured)


def built(stand_in=None, **changes):
    blueprint = replace(toys.blueprint(MODEL, HALF), max_rows=64, max_outputs=16, **changes)
    return TritonRunner(blueprint, stand_in)


def picks(runner):
    return [
        runner.run(step, [SamplingRow(logprobs=2)] * sum(chunk.outputs for chunk in step)) for step in STEPS
    ]


@interpreted
def test_graphs_from_the_start_serve_mixed_steps_with_the_bits_of_eager_ones():
    graphed, eager = Taped(), Taped()
    runner = built(graphed)
    assert picks(runner) == picks(built(eager, eager=True))
    assert (graphed.replays, eager.replays, runner.one_tile) == ([True] * 3, [], False)


@interpreted
@pytest.mark.sweep
def test_a_graph_serves_steps_with_and_without_images():
    blueprint, taped = replace(toys.blueprint(images.model(), HALF), max_rows=16, max_outputs=16), Taped()
    runners = TritonRunner(blueprint, taped), TritonRunner(blueprint)
    for chunk in images.chunk(0, 12), Chunk([4], 12, [0], 1, 1, rope_shift=-3):
        graphed, eager = (
            runner.run([chunk], [SamplingRow(logprobs=2)] * chunk.outputs) for runner in runners
        )
        assert graphed == eager
    assert taped.replays == [True] * 2


@interpreted
@pytest.mark.sweep
def test_a_graph_serves_an_adapter_of_every_kind_that_is_loaded_after_its_capture():
    blueprint = replace(adapters.rarer_kinds(HALF), max_rows=32, max_outputs=32, adapter_slots=2)
    runners = TritonRunner(blueprint, taped := Taped()), TritonRunner(blueprint)
    for runner in runners:
        runner.load_adapter(2, adapters.rarer_adapters()[-1])
    toys.assert_same_bits(*(adapters.outputs(runner, [2]) for runner in runners))
    assert (taped.replays, runners[0].one_tile) == ([True], False)


@interpreted
def test_a_capture_that_fails_leaves_steps_eager(monkeypatch, caplog):
    def refuse(self, launches):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(Taped, "capture", refuse)
    assert picks(built(Taped())) == picks(built())
    assert "could not be captured" in caplog.text


@interpreted
def test_a_card_whose_tiles_differ_in_their_bits_keeps_to_one(caplog):
    class Uneven(Taped):
        def launch(self, kernel, grid, *arguments, **constants):
            super().launch(kernel, grid, *arguments, **constants)
            if kernel.fn.__name__ == "_attend" and constants["ROWS"] == 64:
                arguments[kernel.arg_names.index("out")].mul_(1.01)

    runner = built(Uneven())
    assert runner.one_tile and "changes the bits" in caplog.text
    assert picks(runner) == picks(built())


@pytest.mark.parametrize("inputs", swept([64, 600], [64]))
@pytest.mark.parametrize("encoding", swept(["plain", "int4", "int5", "Q6_K"], ["plain"]))
def test_every_tile_of_a_matmul_gives_the_same_bits(encoding, inputs):
    """With 64 inputs one tile spans the sum, and a compiler may then start it from the bias."""
    card, grouping = Device.find(), models.GROUPINGS.get(encoding)
    inputs -= inputs % (grouping.size if grouping else 1)
    weight = toys.grouped(150, inputs, grouping) if grouping else toys.random(150, inputs).encoded(HALF)
    own = matmul.Projections(
        matrices.load(card, [weight], DTYPES[HALF]), card.send(toys.random(1, 150).read())
    )
    x, residual = (card.send(toys.random(130, width, scale=1).read()) for width in (inputs, 150))
    wide = own.stack._replace(rows=2**20)
    every = [
        tile
        for stack in (own.stack, wide)
        for rows in (1, 512, 2048)
        for tile in tiles.candidates(card, stack, rows)
    ]
    every += [replace(tile, persistent=False) for tile in every if not grouping]
    first, *rest = (
        matmul.matmul(card, x, own, tile, torch.float32, residual=residual).cpu().numpy()
        for tile in dict.fromkeys(every)
    )
    assert len(rest) > 10
    for other in rest:
        toys.assert_same_bits(other, first)


def test_routed_rows_get_no_tile_that_loads_through_descriptors():
    card = Device("cuda", "H100", 90, 132)
    one_expert = matrices.Stack(torch.empty(1, 0), 4096, 4096, torch.bfloat16)
    assert {tile.persistent for tile in tiles.candidates(card, one_expert, 2048)} == {True}
    assert {tile.persistent for tile in tiles.candidates(card, one_expert, 2048, is_routed=True)} == {False}


def test_a_long_sequence_is_split_and_the_short_ones_beside_it_are_not():
    positions, ones = np.array([*[600] * 255, 32_767], np.int32), np.ones(256, np.int32)
    narrow, wide, merges = Tiling(16, 32, 4096).work(StepSize(256, 256), ones.cumsum() - 1, ones, positions)
    assert (len(narrow), len(wide), merges.tolist()) == (255 + 128, 0, [[255, 0, 1, 128]])


def test_bfloat16_weights_are_copied_without_passing_through_float32(monkeypatch):
    values = torch.tensor(toys.random(9, 8).read()).bfloat16()
    data = values.view(torch.uint8).numpy().tobytes()
    source = weights.Source(lambda at, size: data[at : at + size], str)
    stored = weights.Weight(weights.Stored("BF16", (9, 8), source), "bfloat16")
    monkeypatch.delattr(weights.Stored, "read")
    monkeypatch.setattr(matrices, "_SLICE_VALUES", 32)
    loaded = matrices.load(Device.find(), [weights.join(stored[1::2], stored[:7])], torch.float32)
    assert torch.equal(loaded.data[0].cpu(), torch.cat([values[1::2], values[:7]]))


def test_the_threads_that_copy_weights_use_the_stream_of_their_caller(monkeypatch):
    """A tower's kernels run on a stream of its own, which does not wait for the default one."""
    current, streams, read = threading.local(), [], matrices._read

    @contextmanager
    def on_stream(stream):
        current.stream = stream
        yield
        del current.stream

    def noting_the_stream(*arguments):
        streams.append(getattr(current, "stream", "default"))
        return read(*arguments)

    class Card(Device):
        place = torch.device("cpu")

    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: current.stream)
    monkeypatch.setattr(matrices, "_read", noting_the_stream)
    with on_stream("the tower's"):
        matrices.load(Card("cuda", "H100", 90), [toys.random(9, 8).encoded("float32")] * 2, torch.float32)
    assert streams == ["the tower's"] * 2


@pytest.mark.parametrize(("block", "waits"), [(1, False), (2, True), (3, True), (4, False)])
def test_received_kv_waits_only_for_a_step_in_flight_that_writes_to_its_block(block, waits, monkeypatch):
    """Of three steps, the first has ended, the second may still run, and the third is queued."""
    pool, waited = DevicePool(Device("interpreter", "interpreter"), toys.blueprint(MODEL).cache, 5), []
    for written in 1, 2, 3:
        pool.begin_step(StepInputs.from_chunks([Chunk([0], 0, [written])]))
    monkeypatch.setattr(pool, "_stream", SimpleNamespace(wait_stream=waited.append))
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: "the steps'")
    pool.write(pool.staged(np.zeros((1, pool.shape.block_bytes), np.uint8)), [block])
    assert waited == ["the steps'"] * waits


def test_the_wait_for_a_card_uses_the_processor_only_until_the_step_is_overdue(monkeypatch):
    calls = []
    event = SimpleNamespace(query=lambda: calls.append("poll"), synchronize=lambda: calls.append("sleep"))
    monkeypatch.setattr(device, "time", SimpleNamespace(monotonic=lambda: len(calls), sleep=lambda _: None))
    device.await_event(event, timeout=3)
    assert calls == ["poll", "poll", "poll", "sleep"]


@interpreted
@pytest.mark.parametrize("model", [MODEL, models.MODELS["scaled experts"]], ids=["attention", "experts"])
def test_ranks_give_the_bits_of_one(model, monkeypatch):
    """The ranks are threads. The interpreter has one state, so they take turns between gathers."""
    monkeypatch.setattr(sharding, "_SMALLEST_DIVIDED", 0)
    whole, size = toys.blueprint(model), 3
    turn, barrier, parts, results = threading.Lock(), threading.Barrier(size, timeout=60), {}, {}

    def rank(number):
        def stack(own):
            turn.release()
            parts[number] = own
            barrier.wait()
            stacked = torch.stack([parts[each] for each in range(size)])
            barrier.wait()
            turn.acquire()
            return stacked

        graph, cache = (
            sharding.shard(whole.graph, number, size),
            sharding.cache_shape(whole.cache, number, size),
        )
        with turn:
            runner = TritonRunner(
                replace(whole, graph=graph, cache=cache, ranks=SimpleNamespace(stack=stack))
            )
            results[number] = toys.outputs(runner, 5)

    threads = [threading.Thread(target=rank, args=[number], daemon=True) for number in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = toys.outputs(TritonRunner(whole), 5)
    for number in range(size):
        toys.assert_same_bits(results[number], expected)
