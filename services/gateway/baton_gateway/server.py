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
from baton_gateway.api.fingerprints import without_date
from baton_gateway.connections import Connections, bind, raise_open_files_limit
from baton_gateway.events import Events
from baton_gateway.fleet.dispatcher import Dispatcher
from baton_gateway.fleet.link import WorkerLink
from baton_gateway.fleet.rollout import Rollout
from baton_gateway.fleet.roster import Resolver, Roster, resolve
from baton_gateway.metrics.exposition import Metrics
from baton_gateway.model import ServedModel
from baton_gateway.settings import GatewaySettings
from baton_gateway.versions.assembly import ModelVersions
from baton_gateway.versions.sources import VersionSetup
from baton_wire.sockets import Address

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 1.0  # time to write the error that ends an unfinished request


@asynccontextmanager
async def serving(
    model: ServedModel,
    prefill: Sequence[Address],
    decode: Sequence[Address],
    settings: GatewaySettings,
    transport: TransportSettings,
    setup: VersionSetup,
    resolver: Resolver = resolve,
) -> AsyncIterator[AdmissionControl]:
    """Serve inside the block. Requests that are still running when it is left end with a 503."""
    connections = Connections(raise_open_files_limit())
    listeners = bind(settings.host, settings.port)
    context = zmq.Context()
    backlog = min(4 * settings.max_concurrent_choices + 1024, 2**31 - 1)  # a few messages for every choice
    open_link = partial(WorkerLink, context, transport, backlog)

    def is_required(fingerprint: str) -> bool:
        return model.system_fingerprint(fingerprint) == required

    required = without_date(model.settings.require_fingerprint)
    rollout = Rollout(settings.worker_wait / 2, is_required if required else None)
    roster = Roster({"prefill": prefill, "decode": decode}, model.identity, open_link, rollout, resolver)
    metrics = Metrics(model.name, roster)
    tracing = None
    if settings.otlp_traces_endpoint:
        from baton_gateway.tracing import Tracing

        tracing = Tracing(settings.otlp_traces_endpoint, model.name)
    events = Events(metrics.traffic, tracing)
    versions = ModelVersions(model, roster, setup, settings.worker_wait)
    dispatcher = Dispatcher(roster, events, versions.keeper, settings.worker_wait)
    admission = AdmissionControl(settings.max_concurrent_choices, settings.max_body_size)
    on_loopback = all(Address(listener.getsockname()[0], 0).is_loopback for listener in listeners)
    application = Api(model, settings, dispatcher, admission, events, metrics, versions).application(
        on_loopback
    )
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
        log.info("Serving %s on %s:%d", model.name, settings.host, settings.port)
        async with asyncio.TaskGroup() as tasks:
            heartbeats = tasks.create_task(roster.run(dispatcher))
            keeping = tasks.create_task(versions.run())
            accepting = tasks.create_task(connections.serve(listeners, runner.server))
            yield admission
            admission.draining = True
            dispatcher.fail_all(shutting_down_error())
            heartbeats.cancel()
            keeping.cancel()
            accepting.cancel()
    except* StartupError as errors:
        raise errors.exceptions[0] from None
    finally:
        for listener in listeners:
            listener.close()
        await runner.cleanup()
        context.destroy(linger=0)
        if tracing:
            tracing.close()
