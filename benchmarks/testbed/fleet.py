"""A gateway and its workers as real processes on loopback ports.

with Fleet(model, decode=[["--kv-cache-dtype", "fp8"], []]) as fleet:   # a list of flags per worker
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
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import httpx
import zmq

from baton.serve import lifeline
from baton.serve.ports import free_ports
from baton_config.settings import TransportSettings
from baton_wire import codec, sockets
from baton_wire.messages import Heartbeat, Ping

if TYPE_CHECKING:
    import openai

TIMEOUT_SECONDS = 90
Flags = Sequence[object]
Json = dict[str, Any]
T = TypeVar("T")


def wait_until(
    condition: Callable[[], T], what: str | Callable[[], str], timeout: float = TIMEOUT_SECONDS
) -> T:
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(0.05)
    return value


def _worker_entries(status: Json) -> list[Json]:
    """List the workers of all models. An older Baton, run as a baseline, has one model and no `models`."""
    return [worker for model in status.get("models", [status]) for worker in model["workers"]]


class Service:
    """One process. `address` is where it listens, and `routed` is where the gateway looks for it."""

    def __init__(
        self,
        fleet: "Fleet",
        role: str,
        address: str,
        wiring: Flags,
        flags: Flags,
        log_path: Path,
        routed: str | None = None,
        model: Path | None = None,
    ) -> None:
        self.role = role
        self.address = address
        self.routed = routed or address
        self._fleet = fleet
        self._model = model
        self._wiring = wiring
        self._flags = flags
        self._log_path = log_path
        self._process: subprocess.Popen[bytes] | None = None
        self.expected = False  # whether it should be up and answering

    @property
    def _started(self) -> subprocess.Popen[bytes]:
        assert self._process, f"{self.role} was never started"
        return self._process

    @property
    def pid(self) -> int:
        return self._started.pid

    def start(
        self,
        flags: Flags | None = None,
        model: Path | str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        source = model or self._model or self._fleet.source
        words = [source, *self._wiring, *(self._flags if flags is None else flags)]
        environment = {**os.environ, **self._fleet.env, **(env or {})}
        if threading.current_thread() is threading.main_thread():  # a child dies with its starting thread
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

    def log(self) -> str:
        """Return everything that the process has written, over all restarts."""
        return self._log_path.read_text(errors="replace")

    def heartbeat(self) -> Heartbeat:
        """Ask a worker for its state now. The one in `/status` may predate the latest request."""
        address = sockets.Address.parse(self.address)
        with zmq.Context() as context, sockets.connect(context, address, TransportSettings(), 1) as socket:
            socket.send_multipart(codec.encode(Ping()))
            assert socket.poll(1000 * TIMEOUT_SECONDS), f"{self.role} at {self.address} does not answer"
            heartbeat = codec.decode(socket.recv_multipart())
        assert isinstance(heartbeat, Heartbeat)
        return heartbeat

    def idle_heartbeat(self) -> Heartbeat:
        """Ask a worker for its state until it has no sequence and holds no block."""
        latest = self.heartbeat()

        def is_idle() -> bool:
            nonlocal latest
            if is_busy := latest.running or latest.waiting or latest.blocks_in_use:
                latest = self.heartbeat()
            return not is_busy

        wait_until(is_idle, lambda: f"another heartbeat than {latest}")
        return latest

    def exit_code(self) -> int | None:
        """Return the exit status, or None while the process runs."""
        return self._started.poll()

    def kill(self) -> None:
        self.expected = False
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def terminate(self) -> None:
        """Send SIGTERM, and return without waiting for the drain."""
        self.expected = False
        self._started.terminate()

    def freeze(self) -> None:
        self.expected = False
        self._started.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.expected = True
        self._started.send_signal(signal.SIGCONT)

    def restart(
        self,
        flags: Flags | None = None,
        model: Path | str | None = None,
        env: Mapping[str, str] | None = None,
        *,
        wait: bool = True,
    ) -> None:
        """Restart on the same port. Omitted arguments take the fleet's original values, not the latest."""
        self.kill()
        self.start(flags, model, env)
        if wait:
            self._fleet.wait_ready(None if self.role == "gateway" else [self])


class Fleet:
    def __init__(
        self,
        model: Path | str,
        *,
        prefill: Sequence[Flags] = ((),),
        decode: Sequence[Flags] = ((),),
        gateway: Sequence[str] = (),
        embedder: Path | None = None,
        encode: Sequence[Flags] = (),
        route: Callable[[str, str], object] | None = None,
        env: Mapping[str, str] | None = None,
        launcher: Sequence[str] = ("-m", "baton"),
        python: str = sys.executable,
    ) -> None:
        """`embedder` is a second model, served under that name by the workers that `encode` lists.

        `route(kind, address)` gives the address that the gateway is told, such as a relay's. A worker's kind
        is "prefill", "decode" or "encode".
        """
        self.source = str(model)
        self.env = env or {}
        self.launcher = launcher
        self.python = python
        self._logs = tempfile.TemporaryDirectory(prefix="baton-fleet-")
        ports = free_ports(len(prefill) + len(decode) + len(encode) + 1)

        def worker(kind: str, flags: Flags) -> Service:
            port = ports.pop()
            address = f"tcp://127.0.0.1:{port}"
            routed = str(route(kind, address)) if route else address
            log = Path(self._logs.name, f"{port}.log")
            role, source = ("prefill", embedder) if kind == "encode" else (kind, None)
            return Service(self, role, address, ["--listen", address], flags, log, routed, source)

        self.prefills = [worker("prefill", flags) for flags in prefill]
        self.decodes = [worker("decode", flags) for flags in decode]
        self.encoders = [worker("encode", flags) for flags in encode]
        self.url = f"http://127.0.0.1:{ports[0]}"
        wiring: Flags = [f"--{each.role}={each.routed}" for each in (*self.prefills, *self.decodes)]
        wiring = ["--port", ports[0], *wiring]
        if embedder:
            own = ["--served-model-name=embedder", *(f"--prefill={each.routed}" for each in self.encoders)]
            wiring, gateway = [embedder, *wiring], [*gateway, f"--for={embedder}", *own]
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
    def workers(self) -> list[Service]:
        return [*self.prefills, *self.decodes, *self.encoders]

    @cached_property
    def client(self) -> "openai.OpenAI":
        import openai  # takes most of a second

        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self._key or "none", max_retries=0, timeout=240
        )

    @cached_property
    def model(self) -> str:
        return str(self.http.get("/v1/models").raise_for_status().json()["data"][0]["id"])

    def post(self, path: str, body: Json) -> httpx.Response:
        return self.http.post(path, json=body)

    def status(self) -> Json:
        return dict(self.http.get("/status").raise_for_status().json())

    def entry(self, worker: Service, status: Json | None = None) -> Json:
        """Return one worker's entry in `/status`."""
        workers = _worker_entries(status or self.status())
        return next(each for each in workers if each["address"] == worker.routed)

    def wait_for(self, predicate: Callable[[Json], object], timeout: float = TIMEOUT_SECONDS) -> Json:
        """Return the first status for which `predicate(status)` holds."""
        status: Json = {}

        def holds() -> object:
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

    def wait_ready(self, workers: Sequence[Service] | None = None) -> Json:
        pids = {each.pid for each in workers or self.workers if each.expected}
        return self.wait_for(
            lambda status: (
                pids <= {each["pid"] for each in _worker_entries(status) if each["state"] == "ready"}
            )
        )

    def wait_idle(self) -> Json:
        """Wait until no live worker runs a sequence or holds a block."""
        pids = {each.pid for each in self.workers if each.expected}
        return self.wait_for(
            lambda status: (
                not any(
                    each["running"] or each["blocks_in_use"]
                    for each in _worker_entries(status)
                    if each["pid"] in pids
                )
            )
        )

    def __enter__(self) -> Self:
        try:
            for service in (self.gateway, *self.workers):
                service.start()
            self.wait_ready()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for service in (self.gateway, *self.workers):
            service.kill()
            if failure:
                print(f"--- {service.role} at {service.address}\n{service.log()[-8000:]}", file=sys.stderr)
        self.http.close()
        self._logs.cleanup()
