"""`baton serve` as a user runs it."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil

from baton.serve.ports import free_ports
from benchmarks.testbed.fleet import wait_until


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Serving:
    def __init__(self, *words, program=(sys.executable, "-P", "-m", "baton"), port=None):
        port = port or free_ports(1)[0]
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.children = []
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            command = [*program, "serve", *map(str, words), "--port", str(port)]
            self.process = subprocess.Popen(command, cwd=self._folder.name, stdout=log, stderr=log)

    def output(self):
        return self._log.read_text()

    def wait_ready(self):
        wait_until(lambda: "Try:" in self.output() or self.process.poll() is not None, self.output)
        assert self.process.poll() is None
        self.children = psutil.Process(self.process.pid).children(recursive=True)
        return self

    def ready_workers(self):
        workers = self.http.get("/status").json()["workers"]
        return {each["role"]: each["pid"] for each in workers if each["state"] == "ready"}

    def complete(self):
        model = self.http.get("/v1/models").json()["data"][0]["id"]
        body = {
            "model": model,
            "prompt": list(range(100, 300)),
            "max_tokens": 8,
            "seed": 1,
            "ignore_eos": True,
        }
        return self.http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]["text"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for child in self.children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        print(self.output())
        self.http.close()
        self._folder.cleanup()
