"""Measure how many tokens a gateway relays per CPU second, against a simulated decode worker.

The gateway is a real process with a real tokenizer. The stand-in sends one token for each request in a step,
as a worker does. It takes the next step only once every stream has had the last one, so a gateway that falls
behind cannot save work by writing several tokens at once. Unstreamed requests get a step every 8 ms.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import tomllib
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop
import zmq
import zmq.asyncio

from baton.download import models
from baton.serve.ports import free_ports
from baton_gateway.text.tokenizer import Tokenizer
from baton_wire import codec
from baton_wire.codec import Message
from baton_wire.messages import Generate, Heartbeat, Ping
from baton_wire.metadata import PROTOCOL, Fingerprint, KVFormat, Numerics, RopeFormat
from baton_wire.tokens import Token, Tokens
from benchmarks.client import BenchmarkError
from benchmarks.servers import Recipe, Server

_ROOT = Path(__file__).parents[1]
_PROMPT = "Please recite the Apache licence, word for word."
_MESSAGES = [{"role": "user", "content": _PROMPT}]
_AS_GUIDELLM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
_TIMEOUT_SECONDS = 60  # for one step
_UNSTREAMED_STEP_SECONDS = 0.008  # of a small model on an H100, with 256 requests
_FINGERPRINT = Fingerprint(
    "stand-in",
    RopeFormat("exact", None, ""),
    KVFormat("bfloat16", "none", 16, "none", 1, 1, 64),
    Numerics("bfloat16", "none", "stand-in", "none", 1),
)


@dataclass(frozen=True)
class RouteWorkload:
    path: str
    body: dict[str, Any]
    length_field: str = "max_tokens"


WORKLOADS = {
    "completions": RouteWorkload("/v1/completions", {"prompt": _PROMPT, **_AS_GUIDELLM}),
    "chat": RouteWorkload("/v1/chat/completions", {"messages": _MESSAGES, **_AS_GUIDELLM}),
    "responses": RouteWorkload("/v1/responses", {"input": _PROMPT, "stream": True}, "max_output_tokens"),
    "messages": RouteWorkload("/v1/messages", {"messages": _MESSAGES, "stream": True}),
    "chat-unstreamed": RouteWorkload("/v1/chat/completions", {"messages": _MESSAGES}),
}


class SimulatedDecodeWorker:
    """A decode worker without a model. Each answer is a stretch of the licence."""

    def __init__(self, socket: zmq.asyncio.Socket, tokenizer: Tokenizer) -> None:
        self._socket = socket
        self._gateway = b""
        self._requests: asyncio.Queue[Generate] = asyncio.Queue()
        self._heartbeat = Heartbeat(
            PROTOCOL, "decode", "only", os.getpid(), "ready", _FINGERPRINT, 2**20, tokenizer.size,
            steps=0, running=0, waiting=0, blocks_in_use=0, blocks_total=4096, counters={},
        )  # fmt: skip
        text = tokenizer.encode((_ROOT / "LICENSE").read_text(), add_special_tokens=False)
        # A parser may hold white space back, and each step has to reach each client.
        self._words = [token for token in text if tokenizer.token_text(token).strip()]

    async def listen(self) -> None:
        """Answer pings and queue requests, until cancelled."""
        while True:
            self._gateway, *frames = await self._socket.recv_multipart()
            match codec.decode(frames):
                case Ping():
                    await self.send(self._heartbeat)
                case Generate() as request:
                    self._requests.put_nowait(request)

    async def send(self, message: Message) -> None:
        await self._socket.send_multipart([self._gateway, *codec.encode(message)])

    async def steps(self, num_requests: int) -> Iterator[Tokens]:
        """Wait for this many requests, and return the steps that answer them."""
        answers = [self._answer(await self._requests.get(), start) for start in range(num_requests)]
        return (Tokens(list(tokens)) for tokens in zip(*answers, strict=True))

    def _answer(self, request: Generate, start: int) -> Iterator[Token]:
        (prompt,) = request.prompts
        end = len(prompt.tokens) + prompt.max_tokens
        words = islice(cycle(self._words), start, start + prompt.max_tokens)
        for index, word in enumerate(words, len(prompt.tokens)):
            yield Token(prompt.choices[0].attempt, index, word, finish="length" if index == end - 1 else None)


class Clients:
    """Requests that run together. They read as the bytes arrive, and parse nothing."""

    def __init__(self, session: aiohttp.ClientSession, path: str, body: dict[str, Any]) -> None:
        self._session = session
        self._path = path
        self._body = body
        self._behind: set[int] = set()
        self._caught_up = asyncio.Event()

    async def request(self, number: int) -> None:
        async with self._session.post(self._path, json=self._body) as response:
            if response.status != 200:
                raise BenchmarkError(f"{self._path} answered {response.status}: {await response.text()}")
            async for _ in response.content.iter_any():
                self._behind.discard(number)
                if not self._behind:
                    self._caught_up.set()

    def expect(self, num_requests: int) -> asyncio.Event:
        """Return an event that is set once every client has read more bytes."""
        self._behind, self._caught_up = set(range(num_requests)), asyncio.Event()
        return self._caught_up


@dataclass(frozen=True)
class Cost:
    """CPU seconds per token, summed over the gateway's threads."""

    user: float
    kernel: float

    @property
    def rate(self) -> float:
        return 1 / (self.user + self.kernel)


@dataclass(frozen=True)
class Gateway:
    server: Server
    process: psutil.Process
    worker: SimulatedDecodeWorker

    async def measure(self, workload: RouteWorkload, num_requests: int, length: int) -> Cost:
        """Measure the gateway's CPU time from before the first request to after the last reply."""
        body = workload.body | {"model": self.server.model, workload.length_field: length}
        finished, before = await self._finished_requests(), self.process.cpu_times()
        async with (
            aiohttp.ClientSession(
                self.server.remote.url,
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(),
            ) as session,
            asyncio.TaskGroup() as tasks,
        ):
            clients = Clients(session, workload.path, body)
            for number in range(num_requests):
                tasks.create_task(clients.request(number))
            for step in await asyncio.wait_for(self.worker.steps(num_requests), _TIMEOUT_SECONDS):
                caught_up = clients.expect(num_requests)
                await self.worker.send(step)
                if body.get("stream"):
                    await asyncio.wait_for(caught_up.wait(), _TIMEOUT_SECONDS)
                else:
                    await asyncio.sleep(_UNSTREAMED_STEP_SECONDS)
        after, num_tokens = self.process.cpu_times(), num_requests * length
        if (finished := await self._finished_requests() - finished) != num_requests:
            raise BenchmarkError(f"Only {finished} of {num_requests} requests to {workload.path} finished.")
        if after[:2] == before[:2]:
            raise BenchmarkError(f"{num_tokens:,} tokens took too little time to measure. Raise --output.")
        return Cost((after.user - before.user) / num_tokens, (after.system - before.system) / num_tokens)

    async def _finished_requests(self) -> int:
        status = await asyncio.to_thread(self.server.remote.call, "/status")
        return int(status["requests"]["finished"])


def _import_path(checkout: Path) -> str:
    try:
        project = tomllib.loads((checkout / "pyproject.toml").read_text())
        packages = project["tool"]["scikit-build"]["wheel"]["packages"]
    except (OSError, ValueError, KeyError) as error:
        raise BenchmarkError(f"{checkout} is not a checkout of Baton ({error!r}).") from None
    return os.pathsep.join([*(str((checkout / package).parent.resolve()) for package in packages), *sys.path])


@asynccontextmanager
async def _gateway(checkout: Path, folder: Path) -> AsyncIterator[Gateway]:
    address = f"tcp://127.0.0.1:{free_ports(1)[0]}"
    flags = ("--port={port}", f"--decode={address}", "--served-model-name=stand-in")
    # Without -S, the import hook of an editable install would put its own checkout before PYTHONPATH.
    command = (sys.executable, "-S", "-P", "-m", "baton", "gateway", str(folder), *flags)
    recipe = Recipe("gateway", command, {"PYTHONPATH": _import_path(checkout)})
    with (
        tempfile.TemporaryDirectory() as logs,
        zmq.asyncio.Context() as context,
        context.socket(zmq.ROUTER) as socket,
        closing(Server(recipe, command, Path(logs))) as server,
    ):
        socket.linger = 0
        socket.bind(address)
        worker = SimulatedDecodeWorker(socket, Tokenizer(folder))
        listening = asyncio.create_task(worker.listen())
        try:
            await asyncio.to_thread(server.wait_ready)
            (process,) = [each for each in psutil.Process().children() if flags[1] in each.cmdline()]
            yield Gateway(server, process, worker)
        finally:
            listening.cancel()


def _spread(values: list[float], spec: str) -> str:
    return f"{statistics.median(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})"


def _describe(costs: list[Cost]) -> str:
    in_kernel = statistics.median(cost.kernel * cost.rate for cost in costs)
    return f"{_spread([cost.rate for cost in costs], ',.0f')} tokens/s, {in_kernel:.0%} in the kernel"


async def _compare(given: argparse.Namespace) -> None:
    folder = models.fetch_config(given.model)
    async with AsyncExitStack() as stack:
        checkouts = [_ROOT, *([given.against] if given.against else [])]
        gateways = [await stack.enter_async_context(_gateway(checkout, folder)) for checkout in checkouts]
        for name in given.workloads or WORKLOADS:
            costs: list[list[Cost]] = [[] for _ in gateways]
            for number in range(given.rounds):
                for gateway, own in list(zip(gateways, costs, strict=True))[:: -1 if number % 2 else 1]:
                    own.append(await gateway.measure(WORKLOADS[name], given.streams, given.output))
            print(f"{name}: {_describe(costs[0])}", flush=True)
            if given.against:
                ratios = [ours.rate / theirs.rate for ours, theirs in zip(*costs, strict=True)]
                print(f"  {_spread(ratios, '.2f')} times {given.against}: {_describe(costs[1])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.relay", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="(default: all)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--against", type=Path, help="another checkout, whose gateway takes turns with ours")
    parser.add_argument("--streams", type=int, default=256, help="(default: %(default)s)")
    parser.add_argument("--output", type=int, default=512, help="tokens a request (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="(default: %(default)s)")
    try:
        uvloop.run(_compare(parser.parse_args()))
    except* BenchmarkError as errors:
        sys.exit(str(errors.exceptions[0]))
    except* TimeoutError:
        sys.exit(
            f"A gateway fell silent. The stand-in speaks protocol {PROTOCOL}, and so must each checkout."
        )


if __name__ == "__main__":
    main()
