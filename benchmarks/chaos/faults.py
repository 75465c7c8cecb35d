"""The run's faults: how each strikes, and how the fleet is healed after a round."""

import http.client
import random
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.testbed.answers import Answer, ask, respond
from benchmarks.testbed.clients import read_into, sent
from benchmarks.testbed.fleet import Json, Service
from benchmarks.testbed.prompts import random_prompt
from benchmarks.testbed.relay import Frames
from benchmarks.testbed.rig import Rig

FAULTS = (
    *((action, target) for action in ("kill", "freeze") for target in ("decode", "prefill", "encoder")),
    ("damage", "blocks"),
    ("damage", "blocks"),
    ("damage", "vectors"),
    ("silence", "links"),
    ("send", "a heavy request"),
    ("stall", "a reader"),
    ("slow", "the disk"),
    ("hang", "the disk"),
)

_Damage = Callable[..., Sequence[Frames]]
_LOSSES: tuple[_Damage, ...] = (lambda *frames: [], lambda *frames: [frames, frames])
_DAMAGE_TO_BLOCKS: tuple[_Damage, ...] = (
    lambda kind, fields, data: [[kind, fields, bytes([data[0] ^ 1]) + data[1:]]],
    lambda kind, fields, data: [[kind, fields, data[:-1]]],
    lambda kind, fields, data: [[kind, fields[:-1], data]],
    lambda kind, fields, data: [[kind, fields]],
    *_LOSSES,
)
_DAMAGE_TO_VECTORS: tuple[_Damage, ...] = (
    lambda kind, fields, seal: [[kind, fields[:-1] + bytes([fields[-1] ^ 1]), seal]],
    *_LOSSES,
)

_HEAVY: Json = {
    "n": 128,
    "max_tokens": 3,
    "temperature": 1,
    "seed": 1,
    "logit_bias": {token: token % 3 for token in range(49_152)},
}
_HEAVY_PROMPTS = [random_prompt(length, "heavy") for length in (99, 900)]
_UNREAD: Json = {"n": 16, "max_tokens": 400, "logprobs": 20, "stream": True}  # more than all buffers hold
_UNREAD_PROMPT = random_prompt(110, "unread")

# A call that returns an answer, and the answer that it must return.
Expectation = tuple[Callable[[], object], object]


def _read_at_last(client: socket.socket) -> list[Answer]:
    with client:
        response, answers = http.client.HTTPResponse(client), [Answer([], []) for _ in range(_UNREAD["n"])]
        response.begin()
        list(read_into(answers, response.read().decode().split("\n")))
        return answers


class Faults:
    def __init__(self, rig: Rig, rng: random.Random, start_embedding: Callable[[], None]) -> None:
        """`start_embedding` sends a request that needs both encoders, for a fault of theirs to hit."""
        self._rig = rig
        self._rng = rng
        self._start_embedding = start_embedding
        self._deck: list[tuple[str, str]] = []
        self._damage: dict[bytes, list[_Damage]] = {b"Blocks": [], b"Encoded": []}
        self._frozen: list[Service] = []
        self._heavy_answer = self._ask_heavily()
        self._unread_answer = ask(rig, _UNREAD_PROMPT, max_tokens=_UNREAD["max_tokens"])
        self._threads = ThreadPoolExecutor()
        self._requests: list[Expectation] = []
        rig.relay.kinds, rig.relay.tamper = set(self._damage), self._tamper

    def strike(self) -> str:
        """Inject the next fault of a shuffled deck, and return its name."""
        self._deck = self._deck or self._rng.sample(FAULTS, len(FAULTS))
        match fault := self._deck.pop():
            case "damage", "blocks":
                self._damage[b"Blocks"] += self._rng.sample(_DAMAGE_TO_BLOCKS, 4)
            case "damage", "vectors":
                self._damage[b"Encoded"] += self._rng.sample(_DAMAGE_TO_VECTORS, 3)
                self._start_embedding()
            case "silence", _:
                self._rig.relay.cutting = True
            case "send", _:
                self._requests.append((self._threads.submit(self._ask_heavily).result, self._heavy_answer))
            case "stall", _:
                read = partial(_read_at_last, sent(self._rig, _UNREAD_PROMPT, **_UNREAD))
                self._requests.append((read, [self._unread_answer] * _UNREAD["n"]))
            case "slow", _:
                self._rig.disk.set("slow")
            case "hang", _:
                self._rig.disk.set("hung")
            case _:
                self._strike_worker(*fault)
        return " ".join(fault)

    def thaw_lost_workers(self) -> None:
        """Wake each frozen worker that the gateway has given up on, so that its late messages arrive."""
        for worker in [each for each in self._frozen if self._rig.entry(each)["state"] == "lost"]:
            self._frozen.remove(worker)
            worker.thaw()

    def stop(self) -> list[Expectation]:
        """Thaw the workers and mend the links. Return the heavy and the unread requests, to be checked."""
        while self._frozen:
            self._frozen.pop().thaw()
        self._rig.relay.cutting = False
        requests, self._requests = self._requests, []
        return requests

    def wait_for_recovery(self) -> None:
        """Wait until every worker is back and holds no block, and only then heal the disk."""
        self._rig.wait_ready()
        self._rig.wait_for(lambda status: not any(each["unreachable"] for each in status["workers"]))
        for worker in self._rig.workers:
            worker.idle_heartbeat()
        self._rig.disk.set("healthy")

    def _ask_heavily(self) -> object:
        return respond(self._rig, _HEAVY_PROMPTS, **_HEAVY)["choices"]

    def _strike_worker(self, action: str, target: str) -> None:
        rig = self._rig
        # One worker of each kind lives throughout, or a leak would go with it.
        survivor, mortal = {"decode": rig.decodes, "prefill": rig.prefills, "encoder": rig.encoders}[target]
        if action == "freeze" and survivor not in self._frozen:
            survivor.freeze()
            self._frozen.append(survivor)
        if target == "encoder":
            if action == "kill":
                mortal.freeze()  # or it would have answered by the time that it dies
            self._start_embedding()
        if action == "kill":
            mortal.restart(wait=False)

    def _tamper(self, frames: Frames) -> Sequence[Frames]:
        try:
            return self._damage[frames[0]].pop()(*frames)
        except IndexError:
            return [frames]
