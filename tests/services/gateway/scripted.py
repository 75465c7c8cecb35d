"""A real gateway in a thread, talking over real sockets to workers that a test scripts."""

import asyncio
import dataclasses
import json
import os
import queue
import socket
import threading
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import httpx
import msgspec
import openai
import uvloop
import zmq

from baton_config.settings import TransportSettings
from baton_gateway.deployment import GeneratorSetup
from baton_gateway.fleet.roster import resolve
from baton_gateway.server import serving
from baton_gateway.settings import GatewaySettings, api_keys
from baton_gateway.versions.sources import VersionSetup
from baton_wire import codec, sockets
from baton_wire.messages import Choice, Generate, Heartbeat, Ping, PromptChoices, Sampling, Served
from baton_wire.metadata import PROTOCOL, Fingerprint, KVFormat, Numerics, RopeFormat
from baton_wire.scheduling import SchedulingClass
from baton_wire.tokens import Token, Tokens

PATIENCE = 20
CONTEXT_LIMIT = 8192
VOCAB_SIZE = 49216  # padded beyond the tokenizer's, as many models' are


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclasses.dataclass(frozen=True)
class Asked:
    """One attempt of a `Generate`."""

    request: str
    attempt: str
    tokens: list[int]  # the prompt, and after a failover the output so far
    prompt_length: int
    max_tokens: int
    choice: int
    sampling: Sampling
    salt: str
    score_from: int | None
    scheduling: SchedulingClass


def attempts_of(message):
    return [
        Asked(
            message.request, choice.attempt, [*prompt.tokens, *choice.output], len(prompt.tokens),
            prompt.max_tokens, choice.number, message.sampling, message.salt, choice.score_from,
            message.scheduling,
        )
        for prompt in message.prompts
        for choice in prompt.choices
    ]  # fmt: skip


def one_attempt(request, attempt, tokens, max_tokens, salt="", **sampling):
    return Generate(
        request, [PromptChoices(tokens, max_tokens, [Choice(attempt)])], Sampling(**sampling), salt
    )


def tokens_for(generate, ids, finish=None):
    """`ids` as the next tokens of an attempt that has sent none yet."""
    return [
        Token(
            generate.attempt,
            len(generate.tokens) + place,
            token,
            finish=finish if place == len(ids) - 1 else None,
        )
        for place, token in enumerate(ids)
    ]


class ScriptedWorker:
    """Sends heartbeats, and queues what it gets. With `says` set, a `Generate` is answered with those."""

    def __init__(self, role="decode", *, model="a", address=None, context_limit=CONTEXT_LIMIT, secret=None):
        self.role = role
        self.address = address or sockets.Address("127.0.0.1", free_port())
        self.context_limit = context_limit
        self.fingerprint = Fingerprint(
            model,
            RopeFormat("exact", None, "0"),
            KVFormat("float32", "none", 16, "plain", 1, 1, 64),
            Numerics("float32", "none", "scripted", "none", 1),
        )
        self.session = uuid.uuid4().hex
        self.state = "ready"
        self.load = 0, 0, 0  # its running and waiting sequences, and its blocks in use
        self.frozen = False
        self.says = None
        self.unreachable = ()
        self.served = Served()
        self.boot = uuid.uuid4().hex
        self.received = queue.Queue()
        self._outbox = queue.Queue()
        self._context = zmq.Context()
        self._socket = sockets.listen(self._context, self.address, TransportSettings(secret))
        self._alive = True
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send(self, message):
        self._outbox.put(message if isinstance(message, list) else codec.encode(message))

    def expect(self, kind):
        """The next message, which must be of this kind. A `Generate` comes as an `Asked` for each attempt."""
        message = self.received.get(timeout=PATIENCE)
        assert isinstance(message, Asked if kind is Generate else kind), message
        return message

    def forget(self):
        self.received = queue.Queue()

    def die(self):
        if self._alive:
            self._alive = False
            self._thread.join()
            self._socket.close()
            self._context.term()

    def _run(self):
        gateway = None
        while self._alive:
            if self._socket.poll(2):
                peer, *frames = self._socket.recv_multipart()
                gateway = peer
                self._take(codec.decode(frames))
            while gateway and not self.frozen and not self._outbox.empty():
                try:
                    self._socket.send_multipart([gateway, *self._outbox.get()], zmq.NOBLOCK)
                except zmq.ZMQError:
                    gateway = None

    def _take(self, message):
        if isinstance(message, Ping):
            self.served = max(self.served, message.served)
            self.send(
                Heartbeat(
                    PROTOCOL, self.role, self.session, 1, self.state, self.fingerprint, self.context_limit,
                    VOCAB_SIZE, 0, *self.load, 4096, {}, boot=self.boot, unreachable=self.unreachable,
                    served=self.served,
                )
            )  # fmt: skip
            return
        for part in attempts_of(message) if isinstance(message, Generate) else [message]:
            self.received.put(part)
            if isinstance(part, Asked) and self.says:
                self._answer(part)

    def _answer(self, asked):
        done = len(asked.tokens) - asked.prompt_length
        ids = self.says[: asked.max_tokens]
        finish = "stop" if ids and ids[-1] in asked.sampling.stop_tokens else "length"
        scored = range(asked.score_from or len(asked.tokens), len(asked.tokens))
        tokens = [Token(asked.attempt, index, asked.tokens[index], -1.0) for index in scored]
        tokens += tokens_for(asked, ids[done:])
        self.send(Tokens([*tokens[:-1], msgspec.structs.replace(tokens[-1], finish=finish)]))


class RunningGateway:
    def __init__(self, port, api_key):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False, verify=False
        )
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key or "none", max_retries=0)

    def status(self):
        return self.http.get("/status").json()

    def states(self):
        return [worker["state"] for worker in self.status()["workers"]]

    def complete(self, **fields):
        return self.http.post(
            "/v1/completions", json={"prompt": [5, 6, 7], "return_token_ids": True} | fields
        )

    def chat(self, **fields):
        return self.http.post(
            "/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]} | fields
        )


def events_of(response):
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]


@contextmanager
def gateway_for(
    model,
    workers,
    *,
    names=None,
    resolver=resolve,
    transport=None,
    ready=True,
    api_key=None,
    others=(),
    **flags,
):
    """`names` are decode addresses to use in place of the workers' own. The workers die with the gateway."""
    settings = GatewaySettings(port=free_port(), api_key=api_keys(api_key) if api_key else (), **flags)
    prefill = [worker.address for worker in workers if worker.role == "prefill"]
    decode = names or [worker.address for worker in workers if worker.role == "decode"]
    stopper = queue.Queue()
    shared = {name: getattr(settings, name) for name in ("worker_wait", "otlp_traces_endpoint")}
    served = dataclasses.replace(model, settings=dataclasses.replace(model.settings, **shared))
    setup = VersionSetup(Path(os.environ["BATON_CACHE_DIR"]), Path())

    async def serve():
        async with serving(
            [GeneratorSetup(served, prefill, decode, setup), *others],
            settings,
            transport or TransportSettings(),
            resolver,
        ) as admission:
            stop = asyncio.Event()
            stopper.put((asyncio.get_running_loop(), stop, admission))
            await stop.wait()

    thread = threading.Thread(target=lambda: uvloop.run(serve()), daemon=True)
    thread.start()
    loop, stop, admission = stopper.get(timeout=PATIENCE)
    gateway = RunningGateway(settings.port, next(iter(settings.api_key), None))
    gateway.admission = admission
    try:
        if ready:
            wait_until(lambda: gateway.states() == ["ready"] * len(workers))
        yield gateway
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        gateway.http.close()
        gateway.openai.close()
        for worker in workers:
            worker.die()


def settle(gateway, worker):
    """Return once the gateway has read all that the worker has sent."""
    before = gateway.status()["malformed_messages"]
    worker.send([b"junk"])
    wait_until(lambda: gateway.status()["malformed_messages"] > before)


def send_in_steps(gateway, decode, tokens):
    for token in tokens:
        decode.send(Tokens([token]))
        settle(gateway, decode)
