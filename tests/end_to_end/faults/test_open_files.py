"""More connections than the limit on open files allows."""

import asyncio
import contextlib
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import aiohttp
import httpx
import psutil

from baton_gateway.connections import raise_open_files_limit
from benchmarks.testbed import braked
from benchmarks.testbed.answers import body
from benchmarks.testbed.fleet import wait_until
from benchmarks.testbed.rig import Rig

SOFT, HARD = 128, 256


def test_the_limit_is_raised_and_beyond_it_nobody_is_reset(tiny_llama):
    def health():
        with httpx.Client(base_url=rig.url, trust_env=False, verify=False, timeout=60) as newcomer:
            return newcomer.get("/health").status_code

    async def streams(count):
        async def one():
            async with session.post("/v1/completions", json=request) as response:
                await response.read()
                statuses[response.status] += 1

        async with aiohttp.ClientSession(rig.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(one() for _ in range(count)))

    raise_open_files_limit()
    with Rig(tiny_llama, prefill=[], env={braked.OPEN_FILES: f"{SOFT} {HARD}"}) as rig:
        assert psutil.Process(rig.gateway.pid).rlimit(psutil.RLIMIT_NOFILE) == (HARD, HARD)
        address, request, statuses = (
            urlsplit(rig.url),
            body(rig, [5, 6], stream=True, max_tokens=2),
            Counter(),
        )
        with contextlib.ExitStack() as idlers:
            for _ in range(2 * HARD):
                idlers.enter_context(socket.create_connection((address.hostname, address.port)))
            assert health() == 200
        assert f"The limit of {HARD} open files is reached" in rig.gateway.log()

        rig.brake(rig.decodes[0]).slow()
        with ThreadPoolExecutor() as pool:
            crowd = pool.submit(asyncio.run, streams(2 * HARD))
            wait_until(lambda: statuses[429] > HARD or crowd.done(), "the refusals")
            assert health() == 200
            rig.brake(rig.decodes[0]).release()
            crowd.result()
        assert statuses.keys() == {200, 429} and statuses[200] > SOFT
