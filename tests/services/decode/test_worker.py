"""The decode worker over overlapped steps, with messages that arrive while a step computes."""

from contextlib import contextmanager
from itertools import count

import pytest

from baton_decode.settings import DecodeSettings
from baton_decode.worker import DecodeWorker
from baton_wire.messages import Cancel, Choice, Generate, PromptChoices, Sampling
from baton_wire.tokens import Tokens
from tests.engine import ledger

GATEWAY = b"gateway"
PROMPTS = {"cancelled": ([1, 2, 3], 3), "kept": ([4, 5, 6, 7, 8], 6)}  # with their max_tokens


class CancellingWorker(DecodeWorker):
    """Gets a `Cancel` the nth time that it releases its lock, as from the socket's thread."""

    def __init__(self, engine, nth):
        super().__init__(engine, self, DecodeSettings(), None)
        self.tokens, self.has_cancelled, self._nth, self._releases = [], False, nth, count()

    def send(self, gateway, message):
        self.tokens += message.tokens if isinstance(message, Tokens) else []

    @contextmanager
    def computing(self):
        if next(self._releases) == self._nth:
            self.receive(GATEWAY, Cancel("cancelled"), memoryview(b""))
            self.has_cancelled = True
        yield


@pytest.mark.parametrize("nth", range(14))
def test_a_cancel_at_any_moment_of_an_overlapped_step_harms_no_other_request(nth):
    engine = ledger.engine_of(16, late=True)
    worker = CancellingWorker(engine, nth)
    for name, (prompt, max_tokens) in PROMPTS.items():
        prompts = [PromptChoices(prompt, max_tokens, [Choice(name)])]
        worker.receive(GATEWAY, Generate(name, prompts, Sampling(seed=0)), memoryview(b""))
    while worker.has_requests():
        worker.step()

    prompt, max_tokens = PROMPTS["kept"]
    expected = ledger.expected_output(prompt, len(prompt) + max_tokens, engine.spec.rope)
    assert [each.id for each in worker.tokens if each.attempt == "kept"] == expected
    assert worker.has_cancelled and engine.stats().num_blocks_in_use == 0
