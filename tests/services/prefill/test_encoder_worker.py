"""What an encoder's worker does when a step raises."""

import numpy as np
import pytest

from baton_prefill.encoder_worker import EncoderWorker
from baton_wire.encoding import TOKEN_DTYPE, Encode, PackedSequence
from tests.engine.pooling import seeded

SOUND, POISON = [5, 6, 7], [5, 13]


class Host(dict):
    def send(self, gateway, message):
        self[message.attempt] = message


@pytest.fixture(scope="module")
def engine(tmp_path_factory, cache_folder):
    seeded.write(folder := tmp_path_factory.mktemp("bert"), "bert")
    return seeded.load(folder, cache_folder, threads=1)


def answers(engine, **requests):
    worker = EncoderWorker(engine, host := Host())
    for attempt, tokens in requests.items():
        sequences = [PackedSequence(np.array(tokens, TOKEN_DTYPE).tobytes())]
        worker.receive(b"gateway", Encode(attempt, sequences, len(tokens)), memoryview(b""))
    worker.step()
    return host


def test_a_request_that_raises_fails_alone(engine, monkeypatch):
    expected, encode = answers(engine, sound=SOUND)["sound"], engine.encoder.encode
    monkeypatch.setattr(
        engine.encoder, "encode", lambda inputs: 1 / 0 if 13 in inputs.ids else encode(inputs)
    )
    together = answers(engine, sound=SOUND, poison=POISON)
    assert (together["sound"], together["poison"].code) == (expected, "step_failed")


def test_a_device_that_raises_at_every_step_ends_the_worker(engine, monkeypatch):
    monkeypatch.setattr(engine.encoder, "encode", lambda inputs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        answers(engine, sound=SOUND)
