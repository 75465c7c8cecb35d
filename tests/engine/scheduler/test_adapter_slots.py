"""More adapters than slots, on a stand-in for a model that checks which adapter each row gets."""

import random
from types import SimpleNamespace

import pytest

from baton_engine.adapters.adapter import Adapter
from baton_engine.engine import Engine
from baton_engine.loaded_model import LoadedModel
from tests.engine import driving, ledger

ADAPTERS = [None, *(Adapter(f"digest {number}", {0: number}) for number in range(1, 6))]


class AdaptedLedger(ledger.Ledger):
    """An adapter's number enters the hashes as a rope regime does."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.numbers, self.loads, self.broken = {0: 0}, [], None

    def load_adapter(self, slot, matrices):
        if matrices[0] == self.broken:
            raise MemoryError
        self.numbers[slot] = matrices[0]
        self.loads.append(matrices[0])

    def _compute(self, chunk):
        return super()._compute(chunk._replace(rotation=self.numbers[chunk.adapter]))


class WatchfulLate(ledger.Late):
    latest = None

    def launch(self, inputs, earlier=None):
        self.latest = super().launch(inputs, earlier)
        self.latest.slots = inputs.adapters
        return self.latest

    def load_adapter(self, slot, matrices):
        assert not self.latest or hasattr(self.latest, "done") or slot not in self.latest.slots
        self._runner.load_adapter(slot, matrices)


def engine_with(slots, blocks=400, late=False):
    plain = ledger.engine_of(blocks)
    runner = AdaptedLedger(plain.spec.cache, plain.limits)
    runner = WatchfulLate(runner) if late else runner
    return Engine(LoadedModel(plain.spec, runner, plain.fingerprint, plain.limits, "a layout", slots))


def add(engine, number, request, length=6, prompt=(1, 2, 3)):
    reported = range(len(prompt), len(prompt) + length)
    return driving.add(engine, prompt, reported, str(request), adapter=ADAPTERS[number])


def expected_output(prompt, length, number):
    rope = SimpleNamespace(rotations=range(len(ADAPTERS)), regime=lambda _: number)
    return ledger.expected_output(prompt, len(prompt) + length, rope)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_every_row_gets_its_own_adapter_whatever_arrives_or_leaves(seed, late, caplog):
    generator, engine = random.Random(seed), engine_with(1 + seed % 3, blocks=40, late=late)
    results, expected = {}, {}
    for _ in range(150):
        if generator.random() < 0.3:
            number, length = generator.randrange(len(ADAPTERS)), generator.randrange(1, 50)
            prompt = list(range(generator.randrange(1, 30)))
            sequence = add(engine, number, generator.randrange(4), length, prompt)
            results[sequence], expected[sequence] = [], expected_output(prompt, length, number)
        if expected and generator.random() < 0.1:
            engine.remove(cancelled := generator.choice(list(expected)))
            del expected[cancelled]
        driving.step(engine, results)
    driving.finish(engine, results)
    assert {sequence: sequence.output for sequence in expected} == expected
    assert "raised" not in caplog.text


def test_a_slot_that_a_cancelled_sequence_reads_in_flight_is_not_replaced(caplog):
    engine = engine_with(1, late=True)
    first = add(engine, 1, "first")
    engine.step()
    engine.remove(first)
    second = add(engine, 2, "second")
    driving.finish(engine, {second: []})
    assert second.output == expected_output([1, 2, 3], 6, 2)
    assert "raised" not in caplog.text


def test_the_least_recently_used_adapter_gives_way():
    engine = engine_with(2)
    for number in (1, 2, 1, 3, 1, 2):
        driving.finish(engine, {add(engine, number, ""): []})
    assert engine.runner.loads == [1, 2, 3, 2]


def test_a_stream_of_requests_for_one_adapter_starves_neither_another_nor_the_base():
    engine = engine_with(1)
    add(engine, 1, "first")
    engine.step()
    other, plain = add(engine, 2, "other"), add(engine, 0, "plain")
    for request in range(14):
        add(engine, 1, request)
        engine.step()
        assert plain.output
    assert len(other.output) == 6


def test_requests_that_wait_together_run_in_one_batch_for_each_adapter():
    engine = engine_with(1)
    driving.finish(engine, {add(engine, 1 + request % 3, request): [] for request in range(12)})
    assert engine.runner.loads == [1, 2, 3]
    assert [len(chunks) for chunks in engine.runner.steps] == [4] * 18


def test_an_adapter_that_fails_to_load_fails_only_its_own_request():
    engine = engine_with(2)
    engine.runner.broken = 2
    sound, broken = driving.finish(engine, {add(engine, number, number): [] for number in (1, 2)})
    assert ([pick.token for pick in sound], broken.code) == (expected_output([1, 2, 3], 6, 1), "step_failed")


def test_an_engine_without_slots_refuses_an_adapter():
    with pytest.raises(ValueError, match="--enable-lora"):
        add(ledger.engine_of(10), 1, "")
