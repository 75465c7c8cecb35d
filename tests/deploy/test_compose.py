"""Run the Compose file's own commands and health checks, each service on a host of its own."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from baton.serve import lifeline
from benchmarks.testbed.fleet import wait_until
from tests.deploy import network
from tests.paths import ROOT

COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())


class Container:
    def __init__(self, lan, name, shell):
        service = COMPOSE["services"][name]
        words = [
            re.sub(r"\$\{(\w+):-(.*?)\}", lambda m: shell.get(m[1], m[2]), word)
            for word in service["command"]
        ]
        self._health_check = service["healthcheck"]["test"][1:]
        self._environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(Path.home()),
            "RESOLV_MULTI": "on",  # as with Docker's resolver, a name gives all its addresses
            lifeline.PARENT: str(os.getpid()),
            "BATON_ALLOWED_HOSTS": service["environment"]["BATON_ALLOWED_HOSTS"].partition("$")[0],
            **{name: shell[name] for name in service["environment"] if name in shell},
        }
        self.host = lan.add(name)
        self.process = subprocess.Popen(self.host.command(["baton", *words]), env=self._environment)

    def is_healthy(self):
        assert self.process.poll() is None
        check = subprocess.run(
            self.host.command(self._health_check), env=self._environment, capture_output=True
        )
        return check.returncode == 0

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.mark.skipif(not network.is_available(), reason="needs the right to make network namespaces")
def test_a_stream_outlives_its_decode_worker_as_the_fleet_is_scaled(smollm, tmp_path):
    shell = {"MODEL": str(smollm), "BATON_SERVED_MODEL_NAME": "composed"}
    request = {
        "model": "composed",
        "prompt": "The lighthouse keeper wrote down every ship that passed the cape. " * 10,
        "max_tokens": 300,
        "seed": 7,
        "ignore_eos": True,
    }
    with contextlib.ExitStack() as stack:
        lan = stack.enter_context(contextlib.closing(network.Network(tmp_path)))
        stack.enter_context(lan.joined())

        def up(name):
            container = Container(lan, name, shell)
            stack.callback(container.kill)
            return container

        def decoders(condition):
            workers = http.get("/status").json()["workers"]
            return {each["pid"] for each in workers if each["role"] == "decode" and condition(each)}

        gateway, prefill, first = up("gateway"), up("prefill"), up("decode")
        http = stack.enter_context(
            httpx.Client(base_url=f"http://{gateway.host.address}:8000", timeout=120, trust_env=False)
        )
        for container in (prefill, first, gateway):
            wait_until(container.is_healthy, f"{container.host.name} to be healthy")
        wait_until(
            lambda: {each["state"] for each in http.get("/status").json()["workers"]} == {"ready"}, "workers"
        )
        reference = http.post("/v1/completions", json=request).json()["choices"][0]["text"]
        assert http.get("/status").json()["transfers"]["accepted"] == 1
        for host, status in (("gateway:8000", 200), ("localhost:8000", 200), ("rebound.test:8000", 403)):
            assert http.get("/status", headers={"Host": host}).status_code == status

        containers = {each.process.pid: each for each in (first, up("decode"))}
        replica = up("gateway")
        wait_until(replica.is_healthy, "a second gateway to be healthy")
        url = f"http://{replica.host.address}:8000/v1/completions"
        opening = http.post(url, json=request | {"max_tokens": 8}).json()["choices"][0]["text"]
        assert opening and reference.startswith(opening)

        wait_until(
            lambda: (
                decoders(lambda each: each["state"] == "ready" and not each["running"]) == containers.keys()
            ),
            "both",
        )
        with http.stream("POST", "/v1/completions", json=request | {"stream": True}) as response:
            (busy,) = wait_until(lambda: decoders(lambda each: each["running"]), "the stream's worker")
            containers[busy].kill()
            lan.unlist(containers.pop(busy).host)
            chunks = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == reference
        assert http.get("/status").json()["resumed"] == 1
        wait_until(
            lambda: decoders(lambda each: True) == containers.keys(), "the dead worker to be forgotten"
        )

        containers.popitem()[1].kill()
        wait_until(
            lambda: not gateway.is_healthy(), "the health check to notice that no decode worker is left"
        )
