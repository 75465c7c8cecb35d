"""The servers under test: how each is started, and how it is kept off the cores while another runs."""

import contextlib
import os
import shlex
import subprocess
import sys
import time
import tomllib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from aiohttp.test_utils import unused_port

from baton.remote import Remote, RemoteError
from baton.serve import lifeline
from baton.serve.ports import free_ports
from benchmarks.client import BenchmarkError
from benchmarks.limit import usable_cores
from benchmarks.workloads import Workload

_START_SECONDS = 900
_SLOT_TOKENS = 256  # llama.cpp sizes a slot in multiples of this


@dataclass(frozen=True)
class Recipe:
    """A command with placeholders, as peers.example.toml describes."""

    name: str
    command: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    weights: str = "bfloat16"
    drafts: bool = False
    images: bool = False
    is_baton: bool = False

    @classmethod
    def baton(
        cls, name: str, *flags: str, model: str = "{model}", weights: str = "bfloat16", drafts: bool = False
    ) -> "Recipe":
        command = (sys.executable, "-P", "-m", "baton", "serve", model, "--port", "{port}", *flags)
        return cls(name, command, weights=weights, drafts=drafts, is_baton=True)

    @property
    def category(self) -> str:
        """Servers of one category do the same work for a token, so they are compared with each other."""
        return self.weights + " with drafts" * self.drafts + " with images" * self.images

    def fill(self, model: str, folder: Path, workload: Workload, **others: object) -> tuple[str, ...]:
        """Fill every placeholder but the port, so that workloads with equal commands can share a server."""
        slot = ((workload.prompt + workload.output) // _SLOT_TOKENS + 1) * _SLOT_TOKENS
        values = {
            "{model}": model,
            "{name}": Path(model).name,
            "{folder}": folder,
            "{threads}": usable_cores(),
            "{streams}": workload.streams,
            "{tokens}": workload.streams * slot,
            **{f"{{{name}}}": value for name, value in others.items()},
        }
        words = self.command
        for placeholder, value in values.items():
            words = tuple(word.replace(placeholder, str(value)) for word in words)
        return words


def read_peers(path: Path) -> list[Recipe]:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return [
            Recipe(
                name,
                tuple(shlex.split(table["command"])),
                {k: str(v) for k, v in table.get("env", {}).items()},
                str(table.get("weights", "bfloat16")),
                bool(table.get("drafts")),
                bool(table.get("images")),
            )
            for name, table in tables.items()
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BenchmarkError(f"Cannot read {path} ({error!r}). See benchmarks/peers.example.toml.") from None


class Server:
    def __init__(self, recipe: Recipe, command: tuple[str, ...], logs: Path) -> None:
        # Only a server that sets SO_REUSEADDR can take a reserved port, and ik_llama.cpp does not.
        port = free_ports(1)[0] if recipe.is_baton else unused_port()
        self.recipe = recipe
        self.remote = Remote(f"http://127.0.0.1:{port}")
        self.model = ""
        self._log = logs / f"{recipe.name.replace('/', '-')}-{port}.log"
        try:
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    [word.replace("{port}", str(port)) for word in command],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env={**os.environ, **recipe.env, lifeline.PARENT: str(os.getpid())},
                    start_new_session=True,
                )
        except OSError as error:
            raise BenchmarkError(f"Cannot start {recipe.name}: {error}") from None

    def wait_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                tail = self._log.read_text(errors="replace")[-2000:]
                raise BenchmarkError(f"{self.recipe.name} is not answering. {self._log} ends:\n{tail}")
            time.sleep(0.05)

    def _is_ready(self) -> bool:
        try:
            self.model = self.remote.call("/v1/models")["data"][0]["id"]
            if not self.recipe.is_baton:
                return True
            # Decode would answer alone, and prefill by itself, before the prefill worker is up.
            states = [worker["state"] for worker in self.remote.call("/status")["workers"]]
        except RemoteError:
            return False
        return states.count("ready") == len(self._with_role("prefill", "decode")) > 0

    def _family(self) -> list[psutil.Process]:
        """Return the server's process and all its descendants, parents first."""
        if self._process.poll() is not None:
            return []
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]

    def _with_role(self, *roles: str) -> list[psutil.Process]:
        try:
            services = psutil.Process(self._process.pid).children()  # and not their further ranks
            return [each for each in services if not set(roles).isdisjoint(each.cmdline())]
        except psutil.NoSuchProcess:
            return []

    def gateway_seconds(self) -> float:
        """Return the CPU time that the gateway has used so far."""
        return sum(sum(each.cpu_times()[:2]) for each in self._with_role("gateway"))

    def counters(self) -> Counter[str]:
        """Sum the counters of Baton's workers, once their heartbeats have caught up."""
        time.sleep(0.5)
        return sum((Counter(each["counters"]) for each in self.remote.call("/status")["workers"]), Counter())

    def memory(self) -> int:
        """Return the summed PSS of the server's processes, which counts a shared page once."""
        return sum(each.memory_full_info().pss for each in self._family())

    def pause(self) -> None:
        for each in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                each.suspend()

    def resume(self) -> None:
        for each in reversed(self._family()):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.resume()
        time.sleep(0.5)  # its processes may count each other as lost, so let a few heartbeats pass
        self.wait_ready()

    def close(self) -> None:
        for each in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        self._process.wait()
