"""A gateway and its workers as real processes on loopback ports, for tests.

with Fleet(model, decode=[["--kv-cache-dtype", "fp8"], []]) as fleet:   # one worker a list of flags
    fleet.client.completions.create(model=fleet.model, prompt="Hello")
    fleet.decodes[0].restart(["--block-size", "32"])
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from functools import cached_property
from pathlib import Path

import httpx

from baton.serve import lifeline
from baton.serve.ports import free_ports

PATIENCE_SECONDS = 90


def wait_until(condition, what, timeout=PATIENCE_SECONDS):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(0.05)
    return value


class Service:
    """One process. `address` is where it listens, and `routed` is where the gateway looks for it."""

    def __init__(self, fleet, role, address, wiring, flags, log_path, routed=None):
        self.role = role
        self.address = address
        self.routed = routed or address
        self._fleet = fleet
        self._wiring = wiring
        self._flags = flags
        self._log_path = log_path
        self._process = None
        self.expected = False  # to be up and answering

    @property
    def pid(self):
        return self._process.pid

    def start(self, flags=None, model=None, env=None):
        words = [model or self._fleet.source, *self._wiring, *(self._flags if flags is None else flags)]
        environment = os.environ | self._fleet.env | (env or {})
        if threading.current_thread() is threading.main_thread():  # the tie is to the starting thread
            environment[lifeline.PARENT] = str(os.getpid())
        with self._log_path.open("ab") as log:
            self._process = subprocess.Popen(
                [self._fleet.python, "-P", *self._fleet.launcher, self.role, *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
            )
        self.expected = True

    def log(self):
        """Everything that it has written, over all restarts."""
        return self._log_path.read_text(errors="replace")

    def exit_code(self):
        """None while it runs."""
        return self._process.poll()

    def kill(self):
        self.expected = False
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def terminate(self):
        """Send SIGTERM, and return without waiting for the drain."""
        self.expected = False
        self._process.terminate()

    def freeze(self):
        self.expected = False
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.expected = True
        self._process.send_signal(signal.SIGCONT)

    def restart(self, flags=None, model=None, env=None, *, wait=True):
        """Start anew on the same port. What is left out is as the fleet first had it, not as it last was."""
        self.kill()
        self.start(flags, model, env)
        if wait:
            self._fleet.wait_ready(None if self.role == "gateway" else [self])


class Fleet:
    def __init__(
        self,
        model,
        *,
        prefill=((),),
        decode=((),),
        gateway=(),
        route=None,
        env=None,
        launcher=("-m", "baton"),
        python=sys.executable,
    ):
        """`route(role, address)` gives the address that the gateway is told, such as a relay's."""
        self.source = str(model)
        self.env = env or {}
        self.launcher = launcher
        self.python = python
        self._logs = tempfile.TemporaryDirectory(prefix="baton-fleet-")
        ports = free_ports(len(prefill) + len(decode) + 1)

        def worker(role, flags):
            port = ports.pop()
            address = f"tcp://127.0.0.1:{port}"
            routed = str(route(role, address)) if route else address
            log = Path(self._logs.name, f"{port}.log")
            return Service(self, role, address, ["--listen", address], flags, log, routed)

        self.prefills = [worker("prefill", flags) for flags in prefill]
        self.decodes = [worker("decode", flags) for flags in decode]
        self.url = f"http://127.0.0.1:{ports[0]}"
        wiring = ["--port", ports[0], *(f"--{each.role}={each.routed}" for each in self.workers)]
        self.gateway = Service(
            self, "gateway", self.url, wiring, gateway, Path(self._logs.name, "gateway.log")
        )

        words = list(gateway)
        self._key = words[words.index("--api-key") + 1] if "--api-key" in words else None
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        unlimited = httpx.Limits(max_connections=None)
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=240, trust_env=False, limits=unlimited
        )

    @property
    def workers(self):
        return [*self.prefills, *self.decodes]

    @cached_property
    def client(self):
        import openai  # takes most of a second

        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self._key or "none", max_retries=0, timeout=240
        )

    @cached_property
    def model(self):
        return self.http.get("/v1/models").raise_for_status().json()["data"][0]["id"]

    def post(self, path, body):
        return self.http.post(path, json=body)

    def status(self):
        return self.http.get("/status").raise_for_status().json()

    def entry(self, worker, status=None):
        """What `/status` says of one worker."""
        return next(each for each in (status or self.status())["workers"] if each["address"] == worker.routed)

    def wait_for(self, predicate, timeout=PATIENCE_SECONDS):
        """Return the first status for which `predicate(status)` holds."""
        status = None

        def holds():
            nonlocal status
            for service in (self.gateway, *self.workers):
                if service.expected and service.exit_code() is not None:
                    raise RuntimeError(f"{service.role} exited with {service.exit_code()}:\n{service.log()}")
            try:
                status = self.status()
            except httpx.TransportError:
                return False
            return predicate(status)

        wait_until(holds, lambda: f"another status than {status}", timeout)
        return status

    def wait_ready(self, workers=None):
        pids = {each.pid for each in workers or self.workers if each.expected}
        return self.wait_for(
            lambda status: pids <= {each["pid"] for each in status["workers"] if each["state"] == "ready"}
        )

    def wait_idle(self):
        """Wait until no live worker runs a sequence or holds a block."""
        pids = {each.pid for each in self.workers if each.expected}
        return self.wait_for(
            lambda status: (
                not any(
                    each["running"] or each["blocks_in_use"]
                    for each in status["workers"]
                    if each["pid"] in pids
                )
            )
        )

    def __enter__(self):
        try:
            for service in (self.gateway, *self.workers):
                service.start()
            self.wait_ready()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    def __exit__(self, failure, *_):
        for service in (self.gateway, *self.workers):
            service.kill()
            if failure:
                print(f"--- {service.role} at {service.address}\n{service.log()[-8000:]}", file=sys.stderr)
        self.http.close()
        self._logs.cleanup()
