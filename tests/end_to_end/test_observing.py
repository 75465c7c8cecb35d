"""Traces and logs of a real fleet."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from baton.cli import main
from benchmarks.testbed.fleet import Fleet, wait_until

TRACE, CLIENT_SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PROMPT = "The lighthouse keeper wrote down every ship that passed the cape. " * 12


@contextmanager
def collector():
    """Yield the URL of an OTLP/HTTP receiver, and the bodies that it has received."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def spans_named(name, bodies):
    resources = [
        each for body in bodies for each in ExportTraceServiceRequest.FromString(body).resource_spans
    ]
    spans = [span for resource in resources for scope in resource.scope_spans for span in scope.spans]
    return sorted((span for span in spans if span.name == name), key=lambda span: span.start_time_unix_nano)


def test_a_request_that_fails_over_is_one_trace_without_its_text(smollm):
    body = {"prompt": PROMPT, "max_tokens": 200, "ignore_eos": True, "seed": 1, "stream": True}
    with collector() as (url, bodies):
        env = {"BATON_OTLP_TRACES_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "50", "BATON_LOG_FORMAT": "json"}
        with Fleet(smollm, decode=[[], []], env=env) as fleet:
            headers = {"traceparent": f"00-{TRACE}-{CLIENT_SPAN}-01"}
            with fleet.http.stream("POST", "/v1/completions", json=body, headers=headers) as response:
                lines = response.iter_lines()
                next(line for line in lines if line.startswith("data:"))
                wait_until(lambda: [each for each in fleet.decodes if fleet.entry(each)["running"]], "it")[
                    0
                ].kill()
                assert "data: [DONE]" in list(lines)
            (request,) = wait_until(lambda: spans_named("llm_request", bodies), "the request's span")
            logs = [service.log() for service in (fleet.gateway, *fleet.workers)]

    (lost, heir), transfers = spans_named("decode", bodies), spans_named("prefill", bodies)
    assert {span.trace_id.hex() for span in (request, lost, heir, *transfers)} == {TRACE}
    assert request.parent_span_id.hex() == CLIENT_SPAN
    assert lost.parent_span_id == heir.parent_span_id == request.span_id
    assert [span.parent_span_id for span in transfers] == [lost.span_id, heir.span_id]
    assert [span.status.message for span in (request, lost, heir)] == ["", "worker_lost", ""]
    counts = {each.key: each.value.int_value for each in request.attributes}
    assert counts["gen_ai.usage.output_tokens"] == 200
    assert not any(b"lighthouse" in sent for sent in bodies)

    records = [json.loads(line) for log in logs for line in log.splitlines()]
    about_it = [each for each in records if response.headers["X-Request-Id"] in each["message"]]
    assert {each["service"] for each in about_it} == {"gateway", "prefill", "decode"}
    assert all(datetime.fromisoformat(each["time"]).tzinfo for each in records)


def test_a_line_of_a_text_log_begins_with_its_date_and_zone(tiny_server):
    for service in (tiny_server.gateway, *tiny_server.workers):
        line = next(line for line in service.log().splitlines() if " INFO " in line)
        assert datetime.fromisoformat(line.split()[0]).tzinfo


def test_a_gateway_without_tracing_imports_none_of_it():
    code = "import sys, baton.cli, baton_gateway.main; sys.exit('opentelemetry' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("url", ["grpc://collector:4317", "collector:4318", "http://collector:4317"])
def test_an_endpoint_for_grpc_is_refused(url, capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--otlp-traces-endpoint", url])
    assert "http://collector:4318" in capsys.readouterr().err
