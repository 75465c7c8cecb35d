"""Real workers are replaced by those of another fingerprint, under load from two gateways."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from baton.serve.ports import free_ports
from benchmarks.testbed.answers import body
from benchmarks.testbed.fleet import Fleet, Service, wait_until

NEW = ["--kv-cache-dtype=int8"]


def test_two_gateways_move_once_in_a_rollout_and_fail_no_request(tiny_llama, tmp_path):
    with Fleet(tiny_llama, prefill=[], decode=[[], []]) as fleet, ThreadPoolExecutor() as pool:
        (port,) = free_ports(1)
        wiring = ["--port", port, *(f"--decode={worker.address}" for worker in fleet.decodes)]
        second = Service(fleet, "gateway", f"http://127.0.0.1:{port}", wiring, [], tmp_path / "log")
        seen, stop = {fleet.url: [], second.address: []}, threading.Event()

        def load(url):
            with httpx.Client(trust_env=False, timeout=60) as client:
                while not stop.wait(0.02):
                    response = client.post(f"{url}/v1/completions", json=body(fleet, [5, 6, 7]))
                    seen[url].append(response.raise_for_status().json()["system_fingerprint"])

        def serve_a_while():
            goals = {url: len(replies) + 8 for url, replies in seen.items()}
            wait_until(
                lambda: any(one.done() for one in loads) or all(len(seen[u]) >= goals[u] for u in seen),
                "load",
            )

        try:
            second.start()
            wait_until(lambda: "Serving" in second.log(), "the second gateway")
            loads = [pool.submit(load, url) for url in seen]
            serve_a_while()
            for worker in fleet.decodes:
                worker.terminate()
                wait_until(lambda worker=worker: worker.exit_code() is not None, "the drain")
                worker.restart(NEW)
                serve_a_while()
            stop.set()
            assert [one.exception() for one in loads] == [None, None]
        finally:
            stop.set()
            second.kill()
    one, other = ([fingerprint for fingerprint, _ in itertools.groupby(replies)] for replies in seen.values())
    assert one == other and len(one) == 2
