"""The entry point of the gateway's process, and its handling of signals."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

import uvloop

from baton_config.settings import TransportSettings
from baton_gateway.api.admission import AdmissionControl
from baton_gateway.deployment import ModelSetup
from baton_gateway.server import serving
from baton_gateway.settings import GatewaySettings

log = logging.getLogger(__name__)


async def _serve_until_signalled(
    server: AbstractAsyncContextManager[AdmissionControl], drain_timeout: float
) -> None:
    """Serve until SIGTERM, which drains running requests, or SIGINT, which stops even a drain at once."""
    terminated, interrupted = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, terminated.set)
    loop.add_signal_handler(signal.SIGINT, interrupted.set)

    async def drain(admission: AdmissionControl) -> None:
        await terminated.wait()
        log.info("Draining: running requests have %g s to finish", drain_timeout)
        try:
            await asyncio.wait_for(admission.drain(), drain_timeout)
        except TimeoutError:
            log.warning("Ending the requests that are still running")

    async with server as admission:
        waiters = [asyncio.create_task(drain(admission)), asyncio.create_task(interrupted.wait())]
        await asyncio.wait(waiters, return_when=asyncio.FIRST_COMPLETED)
        for waiter in waiters:
            waiter.cancel()


def run(models: Sequence[ModelSetup], settings: GatewaySettings, transport: TransportSettings) -> None:
    # A pool of tokenizer threads would only take cores from the workers.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    gc.freeze()  # or every full GC would walk all imported objects, and stall every stream
    sys.setswitchinterval(0.001)  # how long the event loop may wait for the GIL after a system call
    server = serving(models, settings, transport)
    uvloop.run(_serve_until_signalled(server, settings.drain_timeout))
