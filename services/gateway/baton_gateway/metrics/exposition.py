"""Serves all of a gateway's metrics at `/metrics`."""

import time

import prometheus_client
from aiohttp import web

from baton_gateway.fleet.roster import Roster
from baton_gateway.metrics.traffic import Traffic
from baton_gateway.metrics.vllm import VllmCollector
from baton_gateway.metrics.workers import WorkerCollector

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Metrics:
    def __init__(self, model_name: str, roster: Roster) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(WorkerCollector(roster))
        prometheus_client.ProcessCollector(registry=self._registry)
        started = time.monotonic()
        uptime = prometheus_client.Gauge(
            "baton_uptime_seconds", "The gateway's uptime", registry=self._registry
        )
        uptime.set_function(lambda: time.monotonic() - started)
        self.traffic = Traffic(self._registry)
        self._registry.register(VllmCollector(model_name, roster, self.traffic))

    async def serve(self, request: web.Request) -> web.Response:
        text = prometheus_client.generate_latest(self._registry)
        return web.Response(body=text, headers={"Content-Type": _CONTENT_TYPE})
