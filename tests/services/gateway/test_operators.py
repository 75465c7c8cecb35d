"""What operators' tools read and send: vLLM's metrics, request ids, the status and priorities."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.cli import main
from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from baton_wire.messages import Generate
from benchmarks.testbed.scrape import Scrape
from tests.paths import ROOT
from tests.services.gateway.scripted import ScriptedWorker, gateway_for, wait_until


@pytest.fixture
def worker():
    worker = ScriptedWorker()
    worker.says = [8, 9, 2]
    return worker


def test_vllms_metrics_have_the_models_name(model, worker):
    worker.load = 3, 5, 1024
    with gateway_for(model, [worker, ScriptedWorker("prefill")]) as gateway:
        gateway.complete().raise_for_status()
        scrape = Scrape(gateway)
    expected = {
        "num_requests_running": 3,
        "num_requests_waiting": 5,
        "kv_cache_usage_perc": 0.25,
        "prompt_tokens_total": 3,
        "generation_tokens_total": 3,
        "prefix_cache_queries_total": 3,
        "prefix_cache_hits_total": 0,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 2,
        "e2e_request_latency_seconds_count": 1,
    }
    assert {name: scrape.total(f"vllm:{name}", model_name=model.name) for name in expected} == expected
    assert scrape.total("vllm:cache_config_info", block_size="16", num_gpu_blocks="4096") == 1
    queries = (ROOT / "deploy/kubernetes/components/keda/scalers.yaml").read_text()
    assert scrape.total("baton_worker_blocks_in_use", role="decode") == 1024
    assert {*re.findall(r"baton_\w+", queries)} <= {sample.name for sample in scrape.samples}


def test_the_metrics_key_opens_nothing_else(model, worker):
    with gateway_for(model, [worker], api_key="sesame", metrics_key=("reader",)) as gateway:
        assert gateway.http.get("/metrics").status_code == 200
        gateway.http.headers["Authorization"] = "Bearer reader"
        assert gateway.http.get("/metrics").status_code == 200
        others = gateway.complete(), gateway.http.get("/status"), gateway.http.post("/reset_prefix_cache")
        assert [response.status_code for response in others] == [401] * 3
        del gateway.http.headers["Authorization"]
        assert gateway.http.get("/metrics").status_code == 401


def test_the_clients_request_id_is_echoed_if_a_header_can_hold_it(model, worker, caplog):
    caplog.set_level("INFO", "baton_gateway")
    with gateway_for(model, [worker]) as gateway:
        for odd in ("x" * 257, "é".encode()):
            response = gateway.http.post(
                "/v1/completions", json={"prompt": "a"}, headers={"X-Request-Id": odd}
            )
            assert response.headers["X-Request-Id"] == response.json()["id"]
        gateway.http.headers["X-Request-Id"] = "order 7"
        responses = [gateway.complete(), gateway.complete(stream=True), gateway.http.get("/no%0Awhere")]
    assert [response.headers.get_list("X-Request-Id") for response in responses] == [["order 7"]] * 3
    assert r"Refused a request to '/no\nwhere' (the client's 'order 7'): 404" in caplog.text


def test_the_status_the_metrics_and_the_log_name_the_fingerprint_that_answers_carry(
    model, worker, capsys, caplog
):
    caplog.set_level("INFO", "baton_gateway")
    with gateway_for(model, [worker]) as gateway:
        carried, status = gateway.complete().json()["system_fingerprint"], gateway.status()
        main(["status", gateway.url])
        wait_until(
            lambda: (
                f'baton_model_info{{system_fingerprint="{carried}"}} 1' in gateway.http.get("/metrics").text
            )
        )
    assert caplog.text.count(carried) == 1
    assert (status["state"], status["reason"], status["system_fingerprint"]) == ("serving", None, carried)
    assert carried in capsys.readouterr().out


def test_a_required_fingerprint_that_no_worker_has_is_not_shown_as_serving(smollm, worker):
    model = load_model(smollm, "m", GatewaySettings(require_fingerprint="fp_0"))
    with gateway_for(model, [worker]) as gateway:
        assert gateway.status()["state"] == "unavailable"
        with pytest.raises(SystemExit, match="'fp_0' is not served here: the ready workers give fp_"):
            main(["status", gateway.url])


def test_workers_learn_the_priority_and_a_digest_of_the_tenant(model, worker):
    with gateway_for(model, [worker]) as gateway:
        gateway.complete(priority=-3).raise_for_status()
        gateway.chat(cache_salt="another cache").raise_for_status()
        assert gateway.complete(priority=2**63).json()["error"]["param"] == "priority"
        gateway.http.headers["X-Tenant-Id"] = "ann"
        gateway.complete().raise_for_status()
        first, second, third = (worker.expect(Generate).scheduling for _ in range(3))
    assert (first.priority, second.priority) == (-3, 0)
    assert first.tenant == second.tenant != third.tenant and "ann" not in third.tenant


def test_a_request_that_waits_for_the_first_worker_is_in_flight_and_then_failed(model):
    with gateway_for(model, [], worker_wait=2) as gateway, ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.complete)
        wait_until(lambda: Scrape(gateway).total("baton_requests_in_flight") == 1)
        assert reply.result().status_code == 503
        assert Scrape(gateway).total("baton_requests_in_flight") == 0
        assert gateway.status()["requests"]["failed"] == 1
