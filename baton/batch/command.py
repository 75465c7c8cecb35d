"""Runs a batch on a server of its own."""

import argparse
import asyncio
import dataclasses
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from baton.batch.lines import Line, Request, read_lines
from baton.batch.results import Results
from baton.children import Child
from baton.flags import hand_on, read
from baton.logs import LogSettings
from baton.ports import free_ports
from baton.remote import Remote, RemoteError
from baton.serve import SERVE_GROUPS
from baton_wire.settings import StartupError

log = logging.getLogger(__name__)

_IN_FLIGHT = 128
_PROGRESS_SECONDS = 2.0
_SERVER_FAULTS = ("no_decode_worker", "shutting_down")  # no fault of the line's, so they are not its result


@dataclasses.dataclass(frozen=True)
class _Server:
    url: str
    key: str


@contextmanager
def _serving(arguments: argparse.Namespace) -> Iterator[_Server]:
    (port,) = free_ports(1)
    server = _Server(f"http://127.0.0.1:{port}", secrets.token_hex(16))
    flags, variables = hand_on(arguments, *SERVE_GROUPS)
    quiet = ["--log-level=warning"] if read(LogSettings, arguments).log_level == "info" else []
    words = ["serve", arguments.model, *flags, "--host=127.0.0.1", f"--port={port}", *quiet]
    log.info("Starting %s", arguments.model)
    child = Child("server", words, variables | {"BATON_API_KEY": server.key}, silent=True)
    try:
        while not _is_ready(server):
            if not child.is_running:
                raise StartupError(child.cause_of_death())
            time.sleep(0.1)
        yield server
    finally:
        child.kill()


def _is_ready(server: _Server) -> bool:
    try:
        return bool(Remote(server.url, server.key, timeout=2).call("/status")["fingerprints"])
    except RemoteError:
        return False


async def _run(
    server: _Server, requests: Iterator[tuple[Line, Request]], results: Results, total: int
) -> None:
    import aiohttp  # only this command needs it, and workers start through the same one

    started, earlier = time.monotonic(), len(results)
    shown = started

    async def ask(session: aiohttp.ClientSession, line: Line, request: Request) -> dict[str, Any]:
        while True:
            async with session.post(request.url, data=bytes(request.body)) as response:
                row = line.answered(
                    response.status, response.headers.get("X-Request-Id"), await response.read()
                )
            if row["error"] and row["error"]["code"] in _SERVER_FAULTS:
                raise aiohttp.ClientError(row["error"]["message"])
            if response.status != 429:
                return row
            await asyncio.sleep(1)

    async def work(session: aiohttp.ClientSession) -> None:
        nonlocal shown
        for line, request in requests:
            results.add(await ask(session, line, request))
            if (now := time.monotonic()) > shown + _PROGRESS_SECONDS and len(results) < total:
                shown, left = now, (total - len(results)) * (now - started) / (len(results) - earlier)
                log.info(
                    "%d of %d done, %d failed; about %.0f s left", len(results), total, results.failed, left
                )

    async with aiohttp.ClientSession(
        server.url,
        headers={"Authorization": f"Bearer {server.key}"},
        timeout=aiohttp.ClientTimeout(),
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
    ) as session:
        workers = [asyncio.create_task(work(session)) for _ in range(_IN_FLIGHT)]
        try:
            await asyncio.gather(*workers)
        except aiohttp.ClientError as error:
            raise StartupError(
                f"The server failed ({error}). Run the same command again to resume."
            ) from None
        finally:
            for worker in workers:
                worker.cancel()


def run_batch(arguments: argparse.Namespace) -> None:
    for group in SERVE_GROUPS:
        read(group, arguments)  # a bad value should not wait for the server
    source, target = arguments.input_file, arguments.output_file.resolve()
    lines = read_lines(source, arguments.model)
    if target.exists() and (not target.is_file() or target.samefile(source)):
        raise StartupError(
            f"{arguments.output_file} cannot take the results. Name an ordinary file of their own."
        )
    try:
        with target.open("a+b") as file:
            results = Results(file, target, [line.id for line in lines])
            if len(results):
                log.info("Resuming: %d of %d are done", len(results), len(lines))
            left = [line for line in lines if line.id not in results]
            for line in left:
                if isinstance(line.request, str):
                    results.add(line.refused(line.request))
            if requests := [(line, line.request) for line in left if isinstance(line.request, Request)]:
                with _serving(arguments) as server:
                    asyncio.run(_run(server, iter(requests), results, len(lines)))
            results.put_in_order()
    except OSError as error:
        raise StartupError(f"Cannot write {target}: {error.strerror}.") from None
    log.info(
        "%d of %d done, %d failed. The results are in %s", len(lines), len(lines), results.failed, target
    )
