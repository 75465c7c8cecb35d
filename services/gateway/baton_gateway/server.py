"""Wires the gateway's parts together, starts them, and shuts them down."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

import zmq
from aiohttp import web

from baton_config.settings import StartupError, TransportSettings
from baton_gateway.api.admission import AdmissionControl, shutting_down_error
from baton_gateway.api.app import Api
from baton_gateway.api.directory import Directory
from baton_gateway.connections import Connections, bind, raise_open_files_limit
from baton_gateway.deployment import ModelSetup, deploy
from baton_gateway.fleet.link import WorkerLink
from baton_gateway.fleet.roster import Resolver, resolve
from baton_gateway.settings import GatewaySettings
from baton_wire.sockets import Address

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 1.0  # time to write the error that ends an unfinished request


@asynccontextmanager
async def serving(
    models: Sequence[ModelSetup],
    settings: GatewaySettings,
    transport: TransportSettings,
    resolver: Resolver = resolve,
) -> AsyncIterator[AdmissionControl]:
    """Serve inside the block. Requests that are still running when it is left end with a 503."""
    connections = Connections(raise_open_files_limit())
    listeners = bind(settings.host, settings.port)
    context = zmq.Context()
    backlog = min(4 * settings.max_concurrent_choices + 1024, 2**31 - 1)  # a few messages for every choice
    open_link = partial(WorkerLink, context, transport, backlog)
    directory = Directory([deploy(setup, open_link, resolver) for setup in models])
    admission = AdmissionControl(settings.max_concurrent_choices, settings.max_body_size)
    on_loopback = all(Address(listener.getsockname()[0], 0).is_loopback for listener in listeners)
    application = Api(directory, settings, admission).application(on_loopback)
    application.middlewares.append(connections.middleware)
    runner = web.AppRunner(
        application,
        access_log=None,
        handler_cancellation=True,  # a client that hangs up cancels its work
        shutdown_timeout=_SHUTDOWN_SECONDS,
    )
    await runner.setup()
    try:
        assert runner.server
        log.info(
            "Serving %s on %s:%d",
            ", ".join(each.model.name for each in directory),
            settings.host,
            settings.port,
        )
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(each.run()) for each in directory]
            running.append(tasks.create_task(connections.serve(listeners, runner.server)))
            yield admission
            admission.draining = True
            for deployment in directory:
                deployment.dispatcher.fail_all(shutting_down_error())
            for task in running:
                task.cancel()
    except* StartupError as errors:
        raise errors.exceptions[0] from None
    finally:
        for listener in listeners:
            listener.close()
        await runner.cleanup()
        context.destroy(linger=0)
        for deployment in directory:
            if deployment.tracing:
                deployment.tracing.close()
