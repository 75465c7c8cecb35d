"""What `/metrics` counts, and that the dashboard asks for nothing else."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from baton_wire.messages import Generate, Judged
from baton_wire.tokens import Token, Tokens
from benchmarks.testbed.scrape import Scrape
from tests.paths import ROOT
from tests.services.gateway.scripted import ScriptedWorker, gateway_for, tokens_for, wait_until

MONITORING = ROOT / "deploy" / "monitoring"


@pytest.fixture(scope="module")
def model(smollm):
    return load_model(Path(smollm), "m", GatewaySettings())


@pytest.fixture(scope="module")
def gateway(model):
    worker = ScriptedWorker()
    worker.says = [8, 2]
    with gateway_for(model, [worker]) as running:
        running.complete().raise_for_status()
        running.http.get("/nowhere")
        yield running


def test_a_failover_and_its_tokens_are_counted(model):
    workers = [ScriptedWorker(), ScriptedWorker()]
    with gateway_for(model, workers) as gateway, ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.complete)
        victim = wait_until(lambda: next((one for one in workers if not one.received.empty()), None))
        first = victim.expect(Generate)
        victim.send(Judged(first.attempt, "t", "recomputed", "checksum"))
        victim.send(Tokens([Token(first.attempt, 3, 8, cached_tokens=2)]))
        wait_until(lambda: Scrape(gateway).total("baton_generated_tokens_total"))
        assert Scrape(gateway).total("baton_requests_in_flight") == 1
        victim.die()
        (heir,) = set(workers) - {victim}
        heir.send(Tokens(tokens_for(heir.expect(Generate), [9, 10], "length")))
        reply.result().raise_for_status()
        scrape = Scrape(gateway)
    expected = {
        "requests_in_flight": 0,
        "requests_total": 1,
        "prompt_tokens_total": 3,
        "cached_prompt_tokens_total": 2,
        "generated_tokens_total": 3,
        "resumes_total": 1,
        "transfers_total": 1,
        "time_to_first_token_seconds_count": 1,
        "token_gap_seconds_count": 2,
        "request_duration_seconds_count": 1,
        "worker_pool_blocks": 4096,
    }
    assert {name: scrape.total(f"baton_{name}") for name in expected} == expected
    assert scrape.total("baton_requests_total", outcome="finished") == 1
    assert scrape.total("baton_transfers_total", verdict="recomputed", reason="checksum") == 1
    assert scrape.total("baton_lost_workers_total", role="decode") == 1
    assert [scrape.total("baton_worker_ready", worker=str(one.address)) for one in (victim, heir)] == [0, 1]


def test_nothing_that_a_client_sends_becomes_a_label(gateway):
    mark = "zebra"
    statuses = [
        gateway.complete(prompt=mark, user=mark, cache_salt=mark).status_code,
        gateway.complete(model=mark).status_code,
        gateway.complete(temperature=mark).status_code,
        gateway.http.get(f"/{mark}").status_code,
    ]
    assert statuses == [200, 404, 400, 404]
    scrape = Scrape(gateway)
    assert scrape.total("baton_http_errors_total", status="404", code="model_not_found") == 1
    assert mark not in scrape.text


def test_every_dashboard_query_names_metrics_and_labels_that_exist(gateway):
    labels_of = {sample.name: set(sample.labels) for sample in Scrape(gateway).samples}
    panels = json.loads((MONITORING / "grafana" / "dashboards" / "baton.json").read_text())["panels"]
    for panel in panels:
        assert panel["targets"]
        for target in panel["targets"]:
            groups = re.findall(r"by \(([^)]*)\)", target["expr"])
            rest = re.sub(r"by \([^)]*\)|\[[^]]*\]", "", target["expr"])
            names = re.findall(r"\b[a-z]\w*\b(?! *\()", rest)  # every word that is no function
            assert names and set(names) <= labels_of.keys(), target
            used = re.findall(r"\w+", " ".join(groups)) + re.findall(r"{{(\w+)}}", target["legendFormat"])
            used = set(used) - {"model_name"}  # which only a server of several models adds
            assert all(used <= labels_of[name] for name in names), target


def test_prometheus_scrapes_the_default_port():
    (job,) = yaml.safe_load((MONITORING / "prometheus.yml").read_text())["scrape_configs"]
    assert job["dns_sd_configs"][0]["port"] == GatewaySettings().port
