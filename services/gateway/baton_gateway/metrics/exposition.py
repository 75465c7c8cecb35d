"""Serves all of a gateway's metrics at `/metrics`."""

import time
from collections.abc import Iterator, Sequence

import prometheus_client
from aiohttp import web
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from baton_gateway.fleet.roster import Roster
from baton_gateway.metrics.traffic import Traffic
from baton_gateway.metrics.vllm import VllmCollector
from baton_gateway.metrics.workers import WorkerCollector

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class ModelMetrics:
    def __init__(self, model_name: str, roster: Roster) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.model_name = model_name
        self.registry = prometheus_client.CollectorRegistry()
        self.registry.register(WorkerCollector(roster))
        self.traffic = Traffic(self.registry)
        self.registry.register(VllmCollector(model_name, roster, self.traffic))
        self._info = prometheus_client.Gauge(
            "baton_model_info", "Always 1", ["system_fingerprint"], registry=self.registry
        )

    def show_fingerprint(self, system_fingerprint: str) -> None:
        self._info.clear()
        self._info.labels(system_fingerprint).set(1)


class _ModelsCollector(Collector):
    """Joins the models' series. Where there are several models, each series has the label `model_name`."""

    def __init__(self, models: Sequence[ModelMetrics]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for model in self._models:
            label = {"model_name": model.model_name} if len(self._models) > 1 else {}
            for own in model.registry.collect():
                family = families.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                family.samples += [sample._replace(labels=sample.labels | label) for sample in own.samples]
        return iter(families.values())


class Metrics:
    def __init__(self, models: Sequence[ModelMetrics]) -> None:
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(_ModelsCollector(models))
        self.errors = prometheus_client.Counter(
            "baton_http_errors_total",
            "Responses with an error status",
            ("status", "code"),
            registry=self._registry,
        )
        prometheus_client.ProcessCollector(registry=self._registry)
        started = time.monotonic()
        uptime = prometheus_client.Gauge(
            "baton_uptime_seconds", "The gateway's uptime", registry=self._registry
        )
        uptime.set_function(lambda: time.monotonic() - started)

    async def serve(self, request: web.Request) -> web.Response:
        text = prometheus_client.generate_latest(self._registry)
        return web.Response(body=text, headers={"Content-Type": _CONTENT_TYPE})
