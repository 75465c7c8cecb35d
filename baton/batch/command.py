"""Runs a batch on a server of its own."""

import argparse
import asyncio
import dataclasses
import logging
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from baton.batch.lines import Line, Request, model_as_spelt, read_lines
from baton.batch.results import Results
from baton.flags import forward_flags, read
from baton.logs import LogSettings
from baton.remote import Remote, RemoteError
from baton.serve.children import Child
from baton.serve.command import SERVE_GROUPS
from baton.serve.ports import free_ports
from baton_config.settings import StartupError
from baton_engine.settings import EngineSettings

log = logging.getLogger(__name__)

_IN_FLIGHT = 128
_PROGRESS_SECONDS = 2.0
_PROBE_SECONDS = 600  # one token of a large model on a CPU
_SERVER_FAULTS = ("no_decode_worker", "shutting_down")  # no fault of the line's, so they are not its result


@dataclasses.dataclass(frozen=True)
class _Server:
    url: str
    key: str


def _private_key(settings: EngineSettings) -> str:
    """Each key is a tenant. So runs that share KV on disk share a key, which only their user can read."""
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


@contextmanager
def _serving(model: str, arguments: argparse.Namespace) -> Iterator[_Server]:
    (port,) = free_ports(1)
    server = _Server(f"http://127.0.0.1:{port}", _private_key(read(EngineSettings, arguments)))
    flags, variables = forward_flags(arguments, *SERVE_GROUPS)
    quiet = ["--log-level=warning"] if read(LogSettings, arguments).log_level == "info" else []
    words = ["serve", model, *flags, "--host=127.0.0.1", f"--port={port}", *quiet]
    log.info("Starting %s", model)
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


def _check_fingerprint(server: _Server, results: Results, target: Path, kept: list[str]) -> None:
    """Refuse to add this server's rows to those of another model, other numeric settings or other kernels."""
    if not results.earlier_fingerprints:
        return
    remote = Remote(server.url, server.key, timeout=_PROBE_SECONDS)
    own = remote.call("/v1/completions", {"prompt": [0], "max_tokens": 1})["system_fingerprint"]
    if others := sorted(results.earlier_fingerprints.keys() - {own, *kept}):
        raise StartupError(
            f"Cannot resume {target}: it has rows with the fingerprint {', '.join(others)}, and this run's "
            f"is {own}. The model, a setting that changes answers or Baton's version differs. To run every "
            "request again, name another output file. To keep those rows and run only the rest, add "
            f"{' '.join(f'--keep-fingerprint {each}' for each in others)}."
        )


def _answer_lines(arguments: argparse.Namespace, lines: list[Line], results: Results, target: Path) -> None:
    with ExitStack() as stack:
        server = None
        if any(isinstance(line.request, Request) for line in lines):  # even if all are done, to judge them
            server = stack.enter_context(_serving(model_as_spelt(arguments.model, lines), arguments))
            _check_fingerprint(server, results, target, arguments.keep_fingerprint)
        results.resume()
        if len(results):
            log.info("Resuming: %d of %d are done", len(results), len(lines))
        left = [line for line in lines if line.id not in results]
        for line in left:
            if isinstance(line.request, str):
                results.add(line.refused(line.request))
        if server:
            requests = ((line, line.request) for line in left if isinstance(line.request, Request))
            asyncio.run(_run(server, requests, results, len(lines)))


def run_batch(arguments: argparse.Namespace) -> None:
    for group in SERVE_GROUPS:
        read(group, arguments)  # a bad value should not wait for the server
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
    summary = f"{len(lines)} of {len(lines)} done, {results.failed} failed. The results are in {target}"
    if results.failed:
        raise StartupError(f"{summary}. A failed row's `error` says why, and the next run tries it again.")
    log.info("%s", summary)
