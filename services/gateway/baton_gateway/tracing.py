"""OpenTelemetry traces. The gateway writes every span, so the workers need no route to a collector.

A span holds ids, addresses and counts, and never a request's text. This module is imported only for tracing.
"""

from collections.abc import Mapping

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton_wire.sockets import Address

_EXPORT_SECONDS = 2  # so that a collector that is down does not hold up a shutdown


class RequestTrace:
    """The spans of one request: its own, one for each attempt, and below those one for each transfer."""

    def __init__(self, tracer: Tracer, span: Span) -> None:
        self._tracer = tracer
        self._span = span
        self._open: dict[str, Span] = {}  # by attempt or transfer

    def start_attempt(self, attempt: str, choice: int, decode: Address) -> None:
        self._start("decode", attempt, self._span, decode).set_attribute("baton.choice", choice)

    def start_transfer(self, transfer: str, attempt: str, num_tokens: int, prefill: Address) -> None:
        span = self._start("prefill", transfer, self._open[attempt], prefill)
        span.set_attribute("baton.tokens", num_tokens)

    def end_work(self, name: str, error: str | None = None) -> None:
        """End the span of an attempt or a transfer, unless it has ended."""
        if span := self._open.pop(name, None):
            _end(span, error)

    def end(self, attributes: Mapping[str, str | int | float], error: str | None) -> None:
        self._span.set_attributes(attributes)
        _end(self._span, error)

    def _start(self, role: str, name: str, parent: Span, worker: Address) -> Span:
        span = self._open[name] = self._tracer.start_span(role, set_span_in_context(parent), SpanKind.CLIENT)
        span.set_attributes({"server.address": worker.host, "server.port": worker.port})
        return span


def _end(span: Span, error: str | None) -> None:
    if error:
        span.set_status(StatusCode.ERROR, error)
    span.end()


class Tracing:
    def __init__(self, endpoint: str, model_name: str) -> None:
        resource = Resource.create({SERVICE_NAME: "baton"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("baton")
        self._model_name = model_name

    def start(self, request_id: str, headers: Mapping[str, str]) -> RequestTrace:
        """Start a request's trace, which continues the client's `traceparent` if that is valid."""
        parent = TraceContextTextMapPropagator().extract(headers)
        attributes = {"gen_ai.request.id": request_id, "gen_ai.request.model": self._model_name}
        span = self._tracer.start_span("llm_request", parent, SpanKind.SERVER, attributes)
        return RequestTrace(self._tracer, span)

    def close(self) -> None:
        self._provider.shutdown()
