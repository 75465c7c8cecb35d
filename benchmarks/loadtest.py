"""Run guidellm against `baton serve`, and fail if any request does. Other flags go to `baton serve`."""

import argparse
import contextlib
import json
import secrets
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.download import models
from baton.flags import argument_type
from baton.remote import Remote, RemoteError
from baton_config.settings import StartupError, whole_number
from baton_engine.settings import EngineSettings
from benchmarks.client import BenchmarkError
from benchmarks.limit import ModelCost
from benchmarks.servers import Recipe, Server
from benchmarks.workloads import Workload

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")

Body = dict[str, Any]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.loadtest", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(default: %(default)s)")
    for flag, default in (("--streams", 16), ("--prompt", 3900), ("--output", 500), ("--requests", 100)):
        add(
            flag,
            type=argument_type(whole_number(1)),
            default=default,
            metavar="N",
            help="(default: %(default)s)",
        )
    add("--routes", nargs="+", choices=_ROUTES, default=_ROUTES[:1], help="one run for each (default: chat)")
    add(
        "--replay", type=argument_type(whole_number(0)), default=0, metavar="N",
        help="also send N seeded requests during the load, and then alone, and compare their bits",
    )  # fmt: skip
    add(
        "--out", type=Path, default=Path("build/loadtest"), help="for results and logs (default: %(default)s)"
    )
    return parser


def _guidellm(url: str, route: str, folder: Path, load: Workload, results: Path) -> list[str]:
    # guidellm signals its own shutdown before it queues the last result, which it therefore sometimes drops.
    count = load.requests + 1
    options = {
        "--backend": {"kind": "openai_http", "target": url, "request_format": route},
        "--profile": {"kind": "concurrent", "streams": load.streams},
        "--data": {"kind": "synthetic_text", "prompt_tokens": load.prompt, "output_tokens": load.output},
        "--constraint": {"kind": "max_requests", "count": count},
        "--tokenizer": {"kind": "huggingface_auto", "model": str(folder)},
        "--output": {"kind": "json", "path": str(results)},
    }
    words = [f"{flag}={json.dumps(value)}" for flag, value in options.items()]
    return [sys.executable, "-m", "guidellm", "run", "--disable-console-interactive", *words]


def summarize(results: Body, requests: int) -> str:
    """Summarize guidellm's results, and raise if a request failed. Its own exit status is always 0."""
    metrics = results["benchmarks"][0]["metrics"]
    totals = metrics["request_totals"]
    if totals["errored"] or totals["successful"] < requests:
        raise BenchmarkError(f"Not all {requests} requests succeeded: {totals}")
    rate = metrics["output_tokens_per_second"]["successful"]["mean"]
    first = metrics["time_to_first_token_ms"]["successful"]["median"]
    return f"{totals['successful']} requests, no error, {rate:,.0f} tokens/s, first token p50 {first:,.0f} ms"


def _sample(server: Server, folder: Path, load: Workload, count: int) -> list[Body]:
    """Build requests of the workload's size, alternately greedy and seeded."""
    bodies = replace(load, requests=count).bodies(server.model, ModelCost.read(folder).vocabulary, "replay")
    whole = {"stream": False, "stream_options": None, "logprobs": 1}
    return [body | whole | {"temperature": number % 2, "seed": number} for number, body in enumerate(bodies)]


def _bits(remote: Remote, body: Body) -> tuple[list[int], list[float]]:
    (choice,) = remote.call("/v1/completions", body | {"cache_salt": secrets.token_hex(8)})["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def _send_during(is_loading: Callable[[], bool], remote: Remote, sample: list[Body]) -> list[object]:
    while sample and is_loading() and not any(each["running"] for each in remote.call("/status")["workers"]):
        time.sleep(0.1)

    def send(body: Body) -> object:
        if not is_loading():
            raise BenchmarkError(
                "The load ended before the sample was sent. Raise --requests, or lower --replay."
            )
        return _bits(remote, body)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(send, sample))


def _load(server: Server, route: str, folder: Path, load: Workload, sample: list[Body], out: Path) -> None:
    remote = replace(server.remote, timeout=3600)
    results = out / f"{route.removeprefix('/v1/').replace('/', '-')}.json"
    results.unlink(missing_ok=True)
    with results.with_suffix(".log").open("wb") as log:
        guidellm = subprocess.Popen(
            _guidellm(remote.url, route, folder, load, results), stdout=log, stderr=log
        )
    try:
        loaded = _send_during(lambda: guidellm.poll() is None, remote, sample)
        if guidellm.wait() or not results.exists():
            raise BenchmarkError(f"guidellm failed:\n{Path(log.name).read_text(errors='replace')[-2000:]}")
    finally:
        guidellm.terminate()
    print(f"{route}: {summarize(json.loads(results.read_bytes()), load.requests)}", flush=True)
    if differing := [number for number, body in enumerate(sample) if _bits(remote, body) != loaded[number]]:
        raise BenchmarkError(f"Of {len(sample)} requests, {differing} answered differently alone.")
    if sample:
        print(f"{len(sample)} requests gave the same ids and log-probabilities under load and alone")


def main() -> None:
    arguments, flags = _parser().parse_known_args()
    load = Workload("load", arguments.streams, arguments.prompt, arguments.output, arguments.requests)
    arguments.out.mkdir(parents=True, exist_ok=True)
    recipe = Recipe.baton("Baton", *flags)
    try:
        folder = models.fetch_weights(arguments.model, EngineSettings())
        with contextlib.closing(
            Server(recipe, recipe.fill(arguments.model, folder, load), arguments.out)
        ) as server:
            server.wait_ready()
            sample = _sample(server, folder, load, arguments.replay) if arguments.replay else []
            for route in arguments.routes:
                print(
                    f"{route}: {load.requests} requests of {load.prompt} in and {load.output} out", flush=True
                )
                _load(server, route, folder, load, sample, arguments.out)
            print(f"transfers: {server.remote.call('/status')['transfers']}")
    except (BenchmarkError, StartupError, RemoteError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
