"""Runs a batch: starts a private `baton serve`, and sends it the requests over HTTP."""

import argparse
import asyncio
import logging
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from io import FileIO
from itertools import product
from pathlib import Path
from typing import Any

from baton import model_flags
from baton.batch.lines import BatchLine, BatchRequest, model_as_spelt, read_lines
from baton.batch.results import Results
from baton.flags import forward_flags, read
from baton.logs import LogSettings
from baton.remote import Remote
from baton.serve.children import Child
from baton.serve.command import SERVE_GROUPS
from baton.serve.ports import free_ports
from baton_config.settings import StartupError
from baton_engine.settings import EngineSettings

log = logging.getLogger(__name__)

_MAX_IN_FLIGHT = 128
_PROGRESS_SECONDS = 2.0
# These errors end the run, and get no row.
_SERVER_FAULTS = ("no_decode_worker", "no_prefill_worker", "shutting_down")


def _private_key(settings: EngineSettings) -> str:
    """Choose the API key. A key is a tenant, so runs that share KV on disk keep theirs in a file."""
    if settings.kv_disk_cache is None:
        return secrets.token_hex(16)
    path = settings.cache_folder / "batch-key"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        if len(key := path.read_bytes()) != 16:
            path.write_bytes(key := secrets.token_bytes(16))
    except OSError as error:
        raise StartupError(f"Cannot write {path}: {error.strerror}. Choose another --cache-dir.") from None
    return key.hex()


def _fingerprints(server: Remote) -> list[str | None]:
    """Return the fingerprint of each model and adapter, or None for one that is still loading."""
    return [card["system_fingerprint"] for card in server.call("/v1/models")["data"]]


@contextmanager
def _serving(arguments: argparse.Namespace, lines: list[BatchLine]) -> Iterator[Remote]:
    (port,), key = free_ports(1), _private_key(read(EngineSettings, arguments))
    server = Remote(f"http://127.0.0.1:{port}", key, timeout=2)
    flags = [
        (model_as_spelt(each.model, lines), forward_flags(each, *SERVE_GROUPS)[0])
        for each in arguments.models
    ]
    _, variables = forward_flags(arguments, *SERVE_GROUPS)
    quiet = ["--log-level=warning"] if read(LogSettings, arguments).log_level == "info" else []
    words = ["serve", *model_flags.as_words(flags), "--host=127.0.0.1", f"--port={port}", *quiet]
    log.info("Starting %s", ", ".join(model for model, _ in flags))
    child = Child("server", words, variables | {"BATON_API_KEY": key}, no_stdout=True)
    try:
        while not (server.status() and all(_fingerprints(server))):
            if not child.is_running:
                raise StartupError(child.cause_of_death())
            time.sleep(0.1)
        yield server
    finally:
        child.kill()


async def _send_requests(server: Remote, lines: Iterator[BatchLine], results: Results, total: int) -> None:
    import aiohttp  # here, because workers start through the same command line and do not need it

    started = last_logged = time.monotonic()
    num_earlier = len(results)

    async def ask(session: aiohttp.ClientSession, line: BatchLine, request: BatchRequest) -> dict[str, Any]:
        while True:
            async with session.post(request.url, data=bytes(request.body)) as response:
                body = await response.read()
            row = line.response_row(response.status, response.headers.get("X-Request-Id"), body)
            if row["error"] and row["error"]["code"] in _SERVER_FAULTS:
                raise aiohttp.ClientError(row["error"]["message"])
            if response.status != 429:
                return row
            await asyncio.sleep(1)

    async def work(session: aiohttp.ClientSession) -> None:
        nonlocal last_logged
        for line in lines:
            if isinstance(line.request, BatchRequest):
                results.add(await ask(session, line, line.request))
            if (now := time.monotonic()) > last_logged + _PROGRESS_SECONDS and (done := len(results)) < total:
                last_logged, left = now, (total - done) * (now - started) / max(1, done - num_earlier)
                log.info("%d of %d done, %d failed; about %.0f s left", done, total, results.num_failed, left)

    async with aiohttp.ClientSession(
        server.url,
        headers={"Authorization": f"Bearer {server.api_key}"},
        timeout=aiohttp.ClientTimeout(),
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
    ) as session:
        workers = [asyncio.create_task(work(session)) for _ in range(_MAX_IN_FLIGHT)]
        try:
            await asyncio.gather(*workers)
        except aiohttp.ClientError as error:
            raise StartupError(
                f"The server failed ({error}). Run the same command again to resume."
            ) from None
        finally:
            for worker in workers:
                worker.cancel()


def _check_fingerprint(server: Remote, results: Results, target: Path, kept: list[str]) -> None:
    """Refuse to resume a file whose rows have another fingerprint than this server, unless it is `kept`."""
    own = list(dict.fromkeys(map(str, _fingerprints(server))))
    if others := sorted(results.earlier_fingerprints - {*own, *kept}):
        raise StartupError(
            f"Cannot resume {target}: it has rows with the fingerprint {', '.join(others)}, and this run's "
            f"is {' or '.join(own)}. The model, a setting that changes answers or Baton's version differs. "
            "To run every request again, name another output file. To keep those rows and run only the "
            f"rest, add {' '.join(f'--keep-fingerprint {each}' for each in others)}."
        )


def _answer_lines(
    arguments: argparse.Namespace, lines: list[BatchLine], results: Results, target: Path
) -> None:
    # The server starts even if every request is done, so that the rows' fingerprints are checked.
    has_requests = any(isinstance(line.request, BatchRequest) for line in lines)
    with _serving(arguments, lines) if has_requests else nullcontext() as server:
        if server:
            _check_fingerprint(server, results, target, arguments.keep_fingerprint)
        results.resume()
        if len(results):
            log.info("Resuming: %d of %d are done", len(results), len(lines))
        left = [line for line in lines if line.id not in results]
        for line in left:
            if isinstance(line.request, str):
                results.add(line.invalid_row(line.request))
        if server:
            asyncio.run(_send_requests(server, iter(left), results, len(lines)))


def run_batch(arguments: argparse.Namespace) -> None:
    if not (arguments.input_file and arguments.output_file):
        raise StartupError("Give the requests with -i IN, and a file for the results with -o OUT.")
    for group, model in product(SERVE_GROUPS, arguments.models):
        read(group, model)  # so that a bad value fails before the server starts
    source, target = arguments.input_file, arguments.output_file.resolve()
    lines = read_lines(source)
    if target.exists() and (not target.is_file() or target.samefile(source)):
        raise StartupError(
            f"{arguments.output_file} cannot take the results. Name an ordinary file of their own."
        )
    try:
        with FileIO(os.open(target, os.O_RDWR | os.O_CREAT, 0o666), "r+") as file:
            results = Results(file, target, lines, arguments.model)
            _answer_lines(arguments, lines, results, target)
            results.put_in_order()
    except OSError as error:
        raise StartupError(
            f"Cannot write {target}: {error.strerror}. Once that is mended, the same command resumes."
        ) from None
    summary = f"{len(lines)} of {len(lines)} done, {results.num_failed} failed. The results are in {target}"
    if results.num_failed:
        raise StartupError(f"{summary}. A failed row's `error` says why, and the next run tries it again.")
    log.info("%s", summary)
