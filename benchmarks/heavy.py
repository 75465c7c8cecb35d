"""Measures what a heavy request costs the others, and how time and memory grow with a request's size.

    python -m benchmarks.heavy [CASE...] [--baseline PYTHON]
    python -m benchmarks.heavy --growth
    python -m benchmarks.heavy --crowd

The model is a seeded one of two layers and one head, so that a prompt of 128k tokens takes seconds.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import secrets
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import httpx
import psutil

from baton.download import models
from baton.table import table
from baton_gateway.connections import raise_open_files_limit
from benchmarks.testbed import checkpoints
from benchmarks.testbed.fleet import Fleet, Json
from benchmarks.testbed.prompts import random_prompt
from benchmarks.testbed.scrape import Scrape

Rows = list[list[Any]]
MakeRequest = Callable[[int], Json]

_POOL = ["--kv-cache-memory=128MiB"]
_SPARE_MIB = 512  # for each process, beyond what it has at its start
_A = 81  # the token "a"


def _schema(properties: int) -> Json:
    """Build a JSON schema request with fresh property names, so that no grammar cache has it."""
    names = [f"{secrets.token_hex(3)}{number}" for number in range(properties)]
    groups = [names[start : start + 50] for start in range(0, properties, 50)]
    schema = _object({group[0]: _object({name: {"type": "integer"} for name in group}) for group in groups})
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def _object(properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def _stops(count: int) -> Json:
    stops = [f"ab{'c' * 1020}{number:02}" for number in range(count - 1)] + ["a" * 1023 + "b"]
    return {"stop": stops, "logit_bias": {_A: 100}, "max_tokens": 1500}


def _two(length: int) -> Json:
    return {"prompt": [random_prompt(length, seed) for seed in range(2)], "n": 128}


CASES: dict[str, Callable[[], Json]] = {
    "long": lambda: {"prompt": random_prompt(128_000)},
    "long-choices": lambda: _two(128_000),
    "choices": lambda: _two(100) | {"max_tokens": 100},
    "biases": lambda: _two(100) | {"max_tokens": 30, "logit_bias": dict.fromkeys(range(49_152), 1)},
    "penalty": lambda: _two(4000) | {"max_tokens": 50, "repetition_penalty": 1.2},
    "echo": lambda: {"prompt": random_prompt(5000), "echo": True, "logprobs": 1},
    "echo-choices": lambda: {"prompt": random_prompt(5000), "echo": True, "logprobs": 1, "n": 16},
    "stops": lambda: _stops(64),
    "schema": lambda: _schema(6000),
}
# How to make a request of a size, the usual size, and one past the limit.
GROWTH: dict[str, tuple[MakeRequest | None, int, int]] = {
    "prompt": (lambda size: {"prompt": random_prompt(size)}, 4000, 140_000),
    "choices": (lambda size: {"prompt": random_prompt(4000), "n": size, "max_tokens": 50}, 12, 129),
    "stop strings": (_stops, 6, 65),
    "schema": (_schema, 200, 40_000),
    "connections": (None, 400, 5000),
}


def _encoded(fields: Json) -> bytes:
    usual = {"prompt": random_prompt(100, "small"), "max_tokens": 4, "ignore_eos": True, "seed": 1}
    return json.dumps(usual | {"cache_salt": secrets.token_hex(8)} | fields).encode()


def _timed(fleet: Fleet, content: bytes) -> tuple[int, float]:
    """Send a request, and return its status and the seconds that it took."""
    started = time.perf_counter()
    status = fleet.http.post("/v1/completions", content=content).status_code
    return status, time.perf_counter() - started


def _probe(running: Future[Any], once: Callable[[], httpx.Response], pause: float) -> list[float]:
    """Repeat a call until `running` is done, and return the seconds that each took."""
    times: list[float] = []
    while not (times and running.done()):
        time.sleep(pause)
        started = time.perf_counter()
        once().raise_for_status()
        times.append(time.perf_counter() - started)
    return times


def _steps(fleet: Fleet) -> tuple[float, ...]:
    """Return each worker's step count, then the count and the sum of the inter-token latencies."""
    steps, scrape = [worker["steps"] for worker in fleet.wait_idle()["workers"]], Scrape(fleet)
    return *steps, *(scrape.total(f"baton_token_gap_seconds_{part}") for part in ("count", "sum"))


def _alone(fleet: Fleet, case: str) -> float:
    status, seconds = _timed(fleet, _encoded(CASES[case]()))
    fleet.wait_ready()
    fleet.wait_idle()
    return seconds if status == 200 else float("nan")


def _beside_others(fleet: Fleet, case: str) -> list[str]:
    def small() -> httpx.Response:
        return fleet.http.post("/v1/completions", content=_encoded({"max_tokens": 1} | extra))

    extra = _schema(1) if case == "schema" else {}
    content, before = _encoded(CASES[case]()), _steps(fleet)
    with ThreadPoolExecutor() as pool:
        heavy = pool.submit(_timed, fleet, content)
        health = pool.submit(_probe, heavy, partial(fleet.http.get, "/health"), 0.02)
        waits = _probe(heavy, small, 0.1)
    status, seconds = heavy.result()
    assert status == 200
    *steps, gaps, gap_seconds = (now - then for now, then in zip(_steps(fleet), before, strict=True))
    step = gap_seconds / gaps if gaps > max(steps) else seconds / max(steps)  # streams' steps, or prompts'
    figures = (step, statistics.median(waits), max(waits), max(health.result()))
    return [f"{1000 * figure:.0f}" for figure in figures]


def harm(model: Path, cases: Iterable[str], baseline: str | None, rounds: int) -> Rows:
    start = partial(Fleet, model, prefill=[_POOL], decode=[_POOL], gateway=["--worker-wait=5"])
    rows: Rows = [["case", "alone s", "baseline s", "step ms", "small ms", "worst ms", "/health ms", "lost"]]
    with start() as fleet, start(python=baseline) if baseline else contextlib.nullcontext() as other:
        for case in cases:
            times = [[_alone(each, case) for each in (fleet, other) if each] for _ in range(rounds)]
            medians = [f"{statistics.median(own):.2f}" for own in zip(*times, strict=True)]
            figures = _beside_others(fleet, case)
            rows.append([case, *[*medians, None][:2], *figures, sum(fleet.status()["lost_workers"].values())])
            print(*rows[-1], file=sys.stderr)
    return rows


async def _crowd(fleet: Fleet, size: int) -> tuple[int, float]:
    """Open `size` streams at once. Return the worst status, and the slowest response with that status."""

    async def one() -> tuple[int, float]:
        started = time.perf_counter()
        async with session.post("/v1/completions", data=content) as response:
            await response.read()
            return response.status, time.perf_counter() - started

    content = _encoded({"prompt": [5, 6], "max_tokens": 16, "stream": True})
    async with aiohttp.ClientSession(fleet.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        return max(await asyncio.gather(*(one() for _ in range(size))))


def _mebibytes(pid: int, field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def growth(model: Path) -> Rows:
    def measure(make: MakeRequest | None, size: int) -> list[object]:
        content = _encoded(make(size)) if make else b""
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak
        before = sum(_mebibytes(pid, "VmRSS") for pid in pids)
        status, seconds = _timed(fleet, content) if make else asyncio.run(_crowd(fleet, size))
        fleet.wait_idle()
        return [
            size,
            status,
            f"{seconds:.3f}",
            f"{sum(_mebibytes(pid, 'VmHWM') for pid in pids) - before:.0f}",
        ]

    rows: Rows = [["what", "size", "status", "seconds", "more MiB"]]
    raise_open_files_limit()
    with Fleet(model, prefill=[_POOL], decode=[_POOL]) as fleet:
        _timed(fleet, _encoded(_schema(1)))
        pids = [service.pid for service in (fleet.gateway, *fleet.workers)]
        for pid in pids:
            cap = int(_mebibytes(pid, "VmData") + _SPARE_MIB) << 20
            psutil.Process(pid).rlimit(psutil.RLIMIT_DATA, (cap, cap))
        for name, (make, usual, beyond) in GROWTH.items():
            rows += [[name, *measure(make, size)] for size in (usual, 10 * usual, beyond)]
        assert not any(fleet.status()["lost_workers"].values())
    return rows


# The heaviest scoring requests that the limits admit: by the response's size, and by the scores held.
HEAVIEST: dict[str, MakeRequest] = {
    "choices": lambda seed: {"prompt": random_prompt(3000, seed), "n": 128, "prompt_logprobs": 20},
    "streamed": lambda seed: {
        "prompt": random_prompt(3000, seed), "n": 128, "echo": True, "logprobs": 20, "stream": True,
    },
    "prompts": lambda seed: {"prompt": [random_prompt(3000, seed)] * 78, "prompt_logprobs": 20},
}  # fmt: skip


def scoring_crowd(fleet: Fleet, make: MakeRequest) -> tuple[list[tuple[int, int]], float]:
    """Sends 32 requests at once to a gateway that is capped at 2 GiB, and small ones beside them.

    Returns each one's status and its response's size, and the gateway's peak in MiB.
    """

    def heavy(seed: int) -> tuple[int, int]:
        with fleet.http.stream("POST", "/v1/completions", content=_encoded(make(seed))) as response:
            return response.status_code, sum(map(len, response.iter_raw()))

    def small() -> object:
        response = fleet.http.post("/v1/completions", content=_encoded({"logprobs": 5}))
        return response.raise_for_status().json()["choices"]

    psutil.Process(fleet.gateway.pid).rlimit(psutil.RLIMIT_DATA, (2 << 30, 2 << 30))
    alone = small()
    with ThreadPoolExecutor(32) as pool:
        crowd = [pool.submit(heavy, seed) for seed in range(32)]
        while wait(crowd, timeout=0.2).not_done:
            assert small() == alone
    assert small() == alone and not any(fleet.status()["lost_workers"].values())
    return [one.result() for one in crowd], _mebibytes(fleet.gateway.pid, "VmHWM")


def crowds(model: Path) -> Rows:
    rows: Rows = [["case", "answered", "429", "MB each", "seconds", "gateway's peak MiB"]]
    for name, make in HEAVIEST.items():
        with Fleet(model, prefill=[_POOL], decode=[_POOL]) as fleet:
            started = time.perf_counter()
            outcomes, peak = scoring_crowd(fleet, make)
        statuses, seconds = [status for status, _ in outcomes], time.perf_counter() - started
        assert 200 in statuses and set(statuses) <= {200, 429}, statuses
        figures = (max(size for _, size in outcomes) / 1e6, seconds, peak)
        rows.append([name, statuses.count(200), statuses.count(429), *(f"{one:.0f}" for one in figures)])
        print(*rows[-1], file=sys.stderr)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.heavy", description=__doc__.splitlines()[0])
    parser.add_argument("cases", metavar="CASE", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--baseline", metavar="PYTHON", help="one that has another version of Baton")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--growth", action="store_true")
    parser.add_argument("--crowd", action="store_true", help="32 of the heaviest scoring requests at once")
    arguments = parser.parse_args()
    tokenizer = models.fetch_config("HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BATON_CACHE_DIR"] = str(Path(folder, "cache"))
        shape: Json = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
        model = checkpoints.write(
            Path(folder, "model"), "llama", tokenizer=tokenizer, max_position_embeddings=2**17, **shape
        )
        if arguments.growth or arguments.crowd:
            print(table(growth(model) if arguments.growth else crowds(model)))
        else:
            print(table(harm(model, arguments.cases or CASES, arguments.baseline, arguments.rounds)))


if __name__ == "__main__":
    main()
