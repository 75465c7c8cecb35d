"""A fleet with a relay before each decode worker and encoder, a brake on every worker, and a faulty disk."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from benchmarks.testbed import braked
from benchmarks.testbed.answers import Answer, ask
from benchmarks.testbed.fleet import Fleet, Service, wait_until
from benchmarks.testbed.prompts import random_prompt
from benchmarks.testbed.relay import Relay

SMALL_POOL = ("--kv-cache-dtype=int8", "--kv-cache-memory=320KiB")  # about 2,000 tokens of a tiny model
_PLAIN = random_prompt(150)


class Rig(Fleet):
    def __init__(
        self, model: Path | str, *, env: dict[str, str] | None = None, kv_disk: bool = False, **services: Any
    ) -> None:
        """With `kv_disk`, all the workers keep their KV on `self.disk`."""
        self._parts = contextlib.ExitStack()
        self.relay = self._parts.enter_context(Relay(("decode", "encode")))
        self._brakes = self._parts.enter_context(tempfile.TemporaryDirectory(prefix="baton-brakes-"))
        self.disk = braked.FaultyDisk(self._brakes)
        for role in ("prefill", "decode") if kv_disk else ():
            services[role] = [
                [*flags, f"--kv-disk-cache={self.disk.root}"] for flags in services.get(role, [()])
            ]
        env = {braked.FOLDER: self._brakes} | (env or {})
        super().__init__(model, route=self.relay.route, env=env, launcher=braked.LAUNCHER, **services)
        self._plain_answer: Answer | None = None

    def brake(self, worker: Service) -> braked.Brake:
        return braked.Brake(self._brakes, worker.pid)

    def release(self) -> None:
        for worker in self.workers:
            self.brake(worker).release()
        wait_until(
            lambda: not any(self.brake(each).holds() for each in self.workers if each.expected),
            "the held steps to end",
        )

    def wait_state(self, worker: Service, state: str) -> None:
        self.wait_for(lambda status: self.entry(worker, status)["state"] == state)

    def counter(self, worker: Service, name: str) -> int:
        return worker.heartbeat().counters.get(name, 0)

    @contextlib.contextmanager
    def trial(self) -> Iterator[Self]:
        """Lend the fleet, then undo every fault and check that it answers as before and holds no block."""
        self._plain_answer = self._plain_answer or ask(self, _PLAIN)
        self.wait_idle()
        try:
            yield self
        finally:
            self.relay.tamper, self.relay.kinds, self.relay.cutting = None, {b"Blocks"}, False
            self.disk.set("healthy")
            for service in (self.gateway, *self.workers):
                if not service.expected:
                    service.restart(wait=False)
            self.release()
            self.wait_ready()
        assert ask(self, _PLAIN) == self._plain_answer
        self.wait_idle()

    def __exit__(self, *failure: object) -> None:
        super().__exit__(*failure)
        self._parts.close()
