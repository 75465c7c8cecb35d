"""A load generator that notes when each token arrives, and does as little else as it can."""

import asyncio
import itertools
import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
import uvloop

_CHANCE_PREFIX = 3  # random prompts may share a token or two


class BenchmarkError(Exception):
    """The run cannot give a valid figure. The message says why."""


@dataclass(frozen=True)
class StreamTiming:
    sent: float
    arrivals: list[float]
    tokens: int
    prompt_tokens: int


def _holds_token(choice: dict[str, Any]) -> bool:
    """A chat may open with a chunk that has only the role, before the prompt is computed."""
    return "delta" not in choice or bool(choice["delta"].get("content") or choice.get("finish_reason"))


async def _stream(session: aiohttp.ClientSession, body: dict[str, Any]) -> StreamTiming:
    sent = time.perf_counter()
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    async with session.post(route, json=body) as response:
        if response.status != 200:
            raise BenchmarkError(f"the server answered {response.status}: {(await response.text())[:300]}")
        pieces = [(time.perf_counter(), data) async for data in response.content.iter_any()]

    # Parsed only now, so that the client takes no time from the server between two tokens.
    usage: dict[str, Any] = {}
    arrivals, unfinished = [], b""
    for moment, data in pieces:
        *lines, unfinished = (unfinished + data).split(b"\n")
        for event in (json.loads(line[5:]) for line in lines if line.startswith((b"data: {", b"data:{"))):
            if "error" in event:
                raise BenchmarkError(f"the stream ended in an error: {event['error']}")
            if any(map(_holds_token, event.get("choices") or ())):
                arrivals.append(moment)
            usage = event.get("usage") or usage

    counts = (usage.get("prompt_tokens"), usage.get("completion_tokens"))
    if counts != (asked := (len(body["prompt"]) if "prompt" in body else counts[0], body["max_tokens"])):
        raise BenchmarkError(f"asked for {asked} tokens in and out, but the server counted {counts}")
    if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0) > _CHANCE_PREFIX:
        raise BenchmarkError(f"{cached} prompt tokens came from the server's cache")
    return StreamTiming(sent, arrivals, body["max_tokens"], usage["prompt_tokens"])


async def _drive(url: str, bodies: Sequence[dict[str, Any]], streams: int) -> list[StreamTiming]:
    waiting = iter(bodies)
    connector = aiohttp.TCPConnector(limit=0, force_close=True)  # some servers drop idle connections
    async with aiohttp.ClientSession(
        url, connector=connector, timeout=aiohttp.ClientTimeout(sock_read=900)
    ) as session:

        async def user() -> list[StreamTiming]:
            return [await _stream(session, body) for body in waiting]

        return list(itertools.chain(*await asyncio.gather(*(user() for _ in range(streams)))))


def drive(url: str, bodies: Sequence[dict[str, Any]], streams: int) -> list[StreamTiming]:
    """Send every request, `streams` at a time."""
    try:
        return uvloop.run(_drive(url, bodies, streams))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BenchmarkError(f"the connection failed: {error!r}") from None


def figures(streams: Sequence[StreamTiming]) -> dict[str, float]:
    seconds = max(each.arrivals[-1] for each in streams) - min(each.sent for each in streams)
    result = {
        "tokens_per_second": sum(each.tokens for each in streams) / seconds,
        "first_token_ms": 1000 * statistics.median(each.arrivals[0] - each.sent for each in streams),
        "prompt_tokens": statistics.mean(each.prompt_tokens for each in streams),
    }
    gaps = [after - before for each in streams for before, after in itertools.pairwise(each.arrivals)]
    steps = sum(each.tokens - 1 for each in streams)
    if steps and any(gaps):
        result["gap_ms"] = 1000 * statistics.median(gaps)
        result["longest_gap_ms"] = 1000 * max(gaps)
        result["stream_tokens_per_second"] = steps / sum(gaps)  # of one stream, after its first token
    return result
