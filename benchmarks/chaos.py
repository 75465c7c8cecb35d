"""A seeded run of mixed requests on two workers of each role, under faults.

The faults are kills, freezes, damaged blocks, silent links, heavy requests, clients that stop reading, and a
shared KV disk that turns slow or hangs.

    python -m benchmarks.chaos --requests 2000 --faults 150

The seed fixes the requests and the faults. What each fault hits depends on timing too.
"""

import argparse
import http.client
import json
import os
import random
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from baton.download import models
from benchmarks.testbed import checkpoints
from benchmarks.testbed.answers import Answer, ask, body
from benchmarks.testbed.clients import Stream, read_into, sent
from benchmarks.testbed.fleet import Json, Service, wait_until
from benchmarks.testbed.prompts import random_prompt
from benchmarks.testbed.relay import Frames
from benchmarks.testbed.rig import SMALL_POOL, Rig

_FAULTS = (
    ("kill", "decode"),
    ("kill", "prefill"),
    ("freeze", "decode"),
    ("freeze", "prefill"),
    ("damage", "blocks"),
    ("damage", "blocks"),
    ("silence", "links"),
    ("send", "a heavy request"),
    ("stall", "a reader"),
    ("slow", "the disk"),
    ("hang", "the disk"),
)
_DAMAGE: tuple[Callable[..., Sequence[Frames]], ...] = (
    lambda kind, fields, data: [[kind, fields, bytes([data[0] ^ 1]) + data[1:]]],
    lambda kind, fields, data: [[kind, fields, data[:-1]]],
    lambda kind, fields, data: [[kind, fields[:-1], data]],
    lambda kind, fields, data: [[kind, fields]],
    lambda *frames: [],
    lambda *frames: [frames, frames],
)
_PAIR = {"a": {"type": "integer"}, "b": {"type": "array", "items": {"type": "boolean"}}}
_SCHEMA = {"type": "object", "properties": _PAIR, "required": ["a", "b"]}
_STYLES: tuple[Json, ...] = (
    {},
    {"temperature": 1, "top_p": 0.9},
    {"temperature": 0.8, "repetition_penalty": 1.3, "presence_penalty": 0.5, "min_tokens": 5},
    {
        "temperature": 1,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}},
    },
)

_HEAVY = {
    "n": 128,
    "max_tokens": 3,
    "temperature": 1,
    "seed": 1,
    "logit_bias": {token: token % 3 for token in range(49_152)},
}
_HEAVY_PROMPTS = [random_prompt(length, "heavy") for length in (99, 900)]
_UNREAD: Json = {"n": 16, "max_tokens": 400, "logprobs": 20, "stream": True}  # more than all buffers hold
_UNREAD_PROMPT = random_prompt(110, "unread")


@dataclass
class Report:
    requests: int = 0
    cancelled: int = 0
    lost: list[str] = field(default_factory=list)  # failed, hung, or differed from its reference
    faults: Counter[str] = field(default_factory=Counter)
    resumed: int = 0
    transfers: dict[str, int] = field(default_factory=dict)
    disk: Counter[str] = field(default_factory=Counter)  # the counters of the workers that are never killed
    # Memory of the services that are never killed, keyed by the number of requests done.
    resident_mib: dict[int, dict[str, float]] = field(default_factory=dict)


def _request(rng: random.Random) -> tuple[list[int], Json]:
    """Draw a request that decode prefills itself, that crosses the LongRoPE boundary, or starts past it."""
    length = rng.choice([rng.randrange(1, 64), rng.randrange(70, 101), rng.randrange(101, 300)])
    prompt = random_prompt(300, rng.randrange(4))[:length]
    return prompt, {"max_tokens": rng.randrange(10, 50), "seed": rng.randrange(2**32), **rng.choice(_STYLES)}


def _read_at_last(client: socket.socket) -> list[Answer]:
    with client:
        response, answers = http.client.HTTPResponse(client), [Answer([], []) for _ in range(_UNREAD["n"])]
        response.begin()
        list(read_into(answers, response.read().decode().split("\n")))
        return answers


class _Run:
    def __init__(self, rig: Rig, seed: int, distinct: int) -> None:
        self.report = Report()
        self._rig = rig
        self._rng = random.Random(seed)
        requests = [_request(self._rng) for _ in range(distinct)]
        self._catalogue = [(prompt, fields, ask(rig, prompt, **fields)) for prompt, fields in requests]
        self._deck: list[tuple[str, str]] = []
        self._damage: list[Callable[..., Sequence[Frames]]] = []
        self._frozen: list[Service] = []
        self._heavy_answer = self._ask_heavily()
        self._unread_answer = ask(rig, _UNREAD_PROMPT, max_tokens=_UNREAD["max_tokens"])
        self._threads = ThreadPoolExecutor()
        self._heavy: list[Future[object]] = []
        self._stalled: list[socket.socket] = []
        rig.relay.tamper = self._tamper

    def round(self, requests: int, faults: int) -> None:
        """Run requests at once. Faults strike at seeded counts of received tokens, so they may overlap."""
        rng, started = self._rng, []
        for prompt, fields, reference in rng.choices(self._catalogue, k=requests):
            leave_after = rng.randrange(1, 10) if rng.random() < 0.1 else None
            salt = f"tenant {rng.randrange(8)}"
            stream = Stream(self._rig, prompt, leave_after=leave_after, cache_salt=salt, **fields)
            started.append((stream, leave_after, reference))
        streams = [stream for stream, _, _ in started]
        for moment in sorted(rng.randrange(1, 5 * requests) for _ in range(faults)):
            self._wait(streams, moment)
            self._strike()
        self._wait(streams, sys.maxsize)
        while self._frozen:
            self._frozen.pop().thaw()
        self._rig.relay.cutting = False
        while self._heavy:
            self._compare(self._heavy.pop().result, self._heavy_answer)
        while self._stalled:
            self._compare(partial(_read_at_last, self._stalled.pop()), [self._unread_answer] * _UNREAD["n"])
        self._rig.wait_ready()
        self._rig.wait_for(lambda status: not any(each["unreachable"] for each in status["workers"]))
        self._rig.wait_idle()
        self._rig.disk.set("healthy")
        for outcome in started:
            self._check(*outcome)

    def _wait(self, streams: Sequence[Stream], tokens: int) -> None:
        def reached() -> bool:
            for worker in [each for each in self._frozen if self._rig.entry(each)["state"] == "lost"]:
                self._frozen.remove(worker)
                worker.thaw()
            return sum(len(each.so_far.tokens) for each in streams) >= tokens or all(s.ended for s in streams)

        wait_until(reached, "streams that seem to hang")

    def _strike(self) -> None:
        self._deck = self._deck or self._rng.sample(_FAULTS, len(_FAULTS))
        action, target = self._deck.pop()
        self.report.faults[f"{action} {target}"] += 1
        match action:
            case "damage":
                self._damage += self._rng.sample(_DAMAGE, 4)
            case "silence":
                self._rig.relay.cutting = True
            case "send":
                self._heavy.append(self._threads.submit(self._ask_heavily))
            case "stall":
                self._stalled.append(sent(self._rig, _UNREAD_PROMPT, **_UNREAD))
            case "slow":
                self._rig.disk.set("slow")
            case "hang":
                self._rig.disk.set("hung")
            case _:
                self._strike_worker(action, target)

    def _ask_heavily(self) -> object:
        response = self._rig.post("/v1/completions", body(self._rig, _HEAVY_PROMPTS, **_HEAVY))
        return response.raise_for_status().json()["choices"]

    def _strike_worker(self, action: str, target: str) -> None:
        # One worker of each role lives throughout, or a leak would go with it.
        survivor, mortal = self._rig.decodes if target == "decode" else self._rig.prefills
        if action == "kill":
            mortal.restart(wait=False)
        elif survivor not in self._frozen:
            survivor.freeze()
            self._frozen.append(survivor)

    def _tamper(self, frames: Frames) -> Sequence[Frames]:
        try:
            return self._damage.pop()(*frames)
        except IndexError:
            return [frames]

    def _check(self, stream: Stream, leave_after: int | None, reference: Answer) -> None:
        self.report.requests += 1
        self.report.cancelled += bool(leave_after)
        expected = Answer(reference.tokens[:leave_after], reference.logprobs[:leave_after])
        self._compare(stream.answer, expected)

    def _compare(self, read: Callable[[], object], expected: object) -> None:
        try:
            if (answer := read()) != expected:
                self.report.lost.append(f"{answer!s:.500} is not {expected!s:.500}")
        except Exception as failure:
            self.report.lost.append(repr(failure))

    def record_memory(self) -> None:
        self.report.resident_mib[self.report.requests] = {
            service.role: round(psutil.Process(service.pid).memory_info().rss / 2**20, 1)
            for service in (self._rig.gateway, self._rig.prefills[0], self._rig.decodes[0])
        }


def run(model: Path, requests: int, faults: int, seed: int = 0) -> Report:
    """Run all rounds. Raises if a stream hangs, a service exits, or a KV pool is not empty after one."""
    rounds = max(1, faults // 3)
    workers = [[*SMALL_POOL, "--kv-disk-size=64MiB"]] * 2
    with Rig(model, prefill=workers, decode=workers, gateway=["--worker-wait=90"], kv_disk=True) as rig:
        chaos = _Run(rig, seed, distinct=max(1, requests // 4))
        for number in range(rounds):
            chaos.round(len(range(number, requests, rounds)), len(range(number, faults, rounds)))
            if (number + 1) % max(1, rounds // 10) == 0:
                chaos.record_memory()
        status = rig.status()
        for survivor in (rig.prefills[0], rig.decodes[0]):
            counters = rig.entry(survivor, status)["counters"]
            chaos.report.disk.update({name: counters[name] for name in counters if name.startswith("disk_")})
        assert rig.disk.main_thread_calls() == []
    chaos.report.resumed, chaos.report.transfers = status["resumed"], status["transfers"]
    return chaos.report


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__.splitlines()[0])
    for flag, default in (("--requests", 2000), ("--faults", 150), ("--seed", 0)):
        parser.add_argument(flag, type=int, default=default)
    arguments = parser.parse_args()
    tokenizer = models.fetch_config("HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BATON_CACHE_DIR"] = str(Path(folder, "cache"))
        rope = checkpoints.longrope(8, checkpoints.BOUNDARY)
        model = checkpoints.write(Path(folder, "model"), "phi3", tokenizer=tokenizer, **rope)
        report = run(model, arguments.requests, arguments.faults, arguments.seed)
    print(json.dumps(vars(report), indent=1))
    sys.exit(bool(report.lost))


if __name__ == "__main__":
    main()
