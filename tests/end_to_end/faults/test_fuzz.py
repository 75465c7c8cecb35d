"""Malformed messages are dropped and counted, and wrong ones take no service down."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest
import zmq

from baton_config.settings import TransportSettings
from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from baton_wire import codec, sockets
from baton_wire.codec import Message
from baton_wire.messages import Abandon, Cancel, Failed, Generate, Heartbeat, Need, Ping, Prefill
from baton_wire.metadata import Fingerprint, KVFormat, Numerics, RopeFormat
from baton_wire.sockets import Address
from baton_wire.tokens import Tokens
from benchmarks.testbed.answers import ask
from benchmarks.testbed.fleet import TIMEOUT_SECONDS, wait_until
from benchmarks.testbed.prompts import random_prompt
from benchmarks.testbed.scrape import Scrape
from tests.end_to_end.faults.fuzz import altered, mangled, sound_messages, wrong
from tests.services.gateway.scripted import ScriptedWorker, gateway_for, one_attempt, tokens_for

FINGERPRINT = Fingerprint(
    "m",
    RopeFormat("exact", 100, "f"),
    KVFormat("int8", "s", 16, "l", 2, 2, 16),
    Numerics("d", "q", "b", "d", 1),
)
SOUND = sound_messages(FINGERPRINT, "")


def is_malformed(frames):
    try:
        return not isinstance(codec.decode(frames), get_args(Message))
    except codec.MalformedMessage:
        return True


def test_every_kind_of_message_survives_the_codec():
    assert {type(message) for message in SOUND} == set(get_args(Message))
    assert [codec.decode(codec.encode(message)) for message in SOUND] == SOUND


def test_the_decoder_gives_a_message_or_its_own_error():
    rng = random.Random(1)
    outcomes = [is_malformed(rng.choice([mangled, wrong])(rng, rng.choice(SOUND))) for _ in range(20_000)]
    assert 5000 < sum(outcomes) < 15_000


class Peer:
    """Talks to a worker as a gateway would."""

    def __init__(self, context, worker):
        self._worker = worker
        self._socket = sockets.connect(context, Address.parse(worker.address), TransportSettings(), 1000)
        self.send(codec.encode(Ping()))
        self.fingerprint = self.wait_for(lambda message: isinstance(message, Heartbeat)).fingerprint

    def send(self, frames):
        self._socket.send_multipart(frames, zmq.NOBLOCK)

    def wait_for(self, wanted):
        while True:
            while not self._socket.poll(100):
                assert self._worker.exit_code() is None, self._worker.log()[-3000:]
            if wanted(message := codec.decode(self._socket.recv_multipart())):
                return message
            if isinstance(message, Heartbeat):
                self.send(codec.encode(Ping()))

    def settle(self, name):
        """Return once the worker has read all that was sent. Each role refuses one of these two."""
        self.send(codec.encode(one_attempt("r", name, [], 1)))
        self.send(codec.encode(Prefill("r", name, name, [], 0, "short", "", "", "")))
        self.wait_for(lambda message: getattr(message, "attempt", None) == name)


@pytest.mark.timeout(2 * TIMEOUT_SECONDS)
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_live_worker_outlives_bad_messages_and_counts_the_malformed(pair, role):
    rng, (worker,) = random.Random(2), [each for each in pair.workers if each.role == role]
    malformed = pair.counter(worker, "malformed_messages")
    prompt, context = random_prompt(95), zmq.Context()
    reference = ask(pair, prompt)
    try:
        peer = Peer(context, worker)
        for round_ in range(150):
            transfer = f"t{round_}"
            if role == "decode":  # so that wrong blocks meet a transfer that is really open
                peer.send(codec.encode(one_attempt("open", "open", prompt, 8, salt=transfer)))
                need = peer.wait_for(lambda m: isinstance(m, Need) and m.attempt == "open")
                transfer = need.transfer
            for number in range(30):
                sound = sound_messages(peer.fingerprint, pair.decodes[0].address, f"a{number % 4}", transfer)
                message = rng.choice(sound)
                # Changed bytes in an order could spell a port that is not ours.
                frames = (wrong if isinstance(message, Prefill) or number % 3 else mangled)(rng, message)
                malformed += is_malformed(frames)
                peer.send(frames)
            peer.settle(f"settled{round_}")
            if round_ % 50 == 0:
                assert ask(pair, prompt) == reference
            for name in ("open", "a0", "a1", "a2", "a3"):
                peer.send(codec.encode(Cancel(name)))
            if round_ % 10 == 9:  # those whose names were changed end with their gateway
                context.destroy(linger=0)
                context = zmq.Context()
                peer = Peer(context, worker)
                pair.wait_idle()
    finally:
        context.destroy(linger=0)
    wait_until(lambda: pair.counter(worker, "malformed_messages") == malformed, f"a count of {malformed}")


def test_decode_answers_or_refuses_every_request_of_the_right_types(pair):
    rng, context, endings = random.Random(4), zmq.Context(), Counter()
    try:
        peer = Peer(context, pair.decodes[0])
        requests = [message for message in SOUND if isinstance(message, Generate)]
        for number in range(700):
            request = altered(rng, rng.choice(requests))
            name, prompts = str(number), request.prompts[:1]
            prompts = [
                replace(one, choices=[replace(c, attempt=name) for c in one.choices[:1]]) for one in prompts
            ]
            request = replace(request, prompts=prompts, sampling=altered(rng, request.sampling))
            if not (prompts and prompts[0].choices) or is_malformed(frames := codec.encode(request)):
                continue
            peer.send(frames)

            def about_it(message, attempt=name):
                parts = message.tokens if isinstance(message, Tokens) else [message]
                return isinstance(message, Tokens | Failed | Need) and attempt in {p.attempt for p in parts}

            while isinstance(answer := peer.wait_for(about_it), Need):
                peer.send(codec.encode(Abandon(answer.attempt, answer.transfer)))
            peer.send(codec.encode(Cancel(name)))
            endings[type(answer)] += 1
    finally:
        context.destroy(linger=0)
    assert min(endings[Tokens], endings[Failed]) > 100


def test_the_gateway_outlives_bad_messages_about_a_live_request(smollm, caplog):
    rng, decode, prefill = random.Random(3), ScriptedWorker(), ScriptedWorker("prefill")
    model = load_model(Path(smollm), "m", GatewaySettings())
    with gateway_for(model, [decode, prefill]) as gateway, ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.complete)
        generate = decode.expect(Generate)
        harmless = [
            message
            for message in sound_messages(decode.fingerprint, "", generate.attempt)
            if not isinstance(message, Heartbeat | Failed | Tokens)  # those may rightly end the attempt
        ]
        malformed = 0
        for _ in range(3000):
            frames = rng.choice([mangled, wrong])(rng, rng.choice(harmless))
            malformed += is_malformed(frames)
            rng.choice([decode, prefill]).send(frames)
        decode.send(Tokens(tokens_for(generate, [8], "length")))
        assert reply.result().json()["choices"][0]["token_ids"] == [8]
        wait_until(lambda: Scrape(gateway).total("baton_malformed_messages_total") >= malformed, "the count")
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []
