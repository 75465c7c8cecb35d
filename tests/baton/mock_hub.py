"""A Hugging Face hub on loopback, with one repository: owner/name."""

import contextlib
import hashlib
import os
import subprocess
import sys
import threading
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from baton import cli, flags
from baton.serve import services
from baton_config.settings import StartupError
from baton_engine.settings import EngineSettings
from baton_gateway.settings import GatewaySettings
from tests.baton.json_server import json_server

RESOLVE = """
import sys
from baton import cli, flags
from baton.download import models
from baton_engine.settings import EngineSettings
from baton_config.settings import StartupError
try:
    arguments, _ = cli.parse(["serve", *sys.argv[1:]])
    folder = models.fetch_weights(arguments.model, flags.read(EngineSettings, arguments))
    print(*sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()))
except StartupError as error:
    print(error)
"""


def sha(text):
    return hashlib.sha1(text.encode()).hexdigest()


class Hub:
    def __init__(self, files=None, refusal=None, **other_branches):
        self.branches = {"main": files} | other_branches
        self.refusal = refusal
        self.own_commit = None  # what a mirror says in place of the hub's
        self.ranges = True  # a mirror may ignore them
        self.asked, self.downloaded = [], []
        self.flowing = threading.Event()  # without it, a download of weights stalls
        self.flowing.set()

    def __call__(self, path, body):
        path = unquote(path.partition("?")[0])
        self.asked.append(path)
        if self.refusal:
            return 401, {}, self.refusal
        route, revision, *name = (
            path.partition("owner/name/")[2].split("/") if "name/" in path else ("", "main")
        )
        branch = next((each for each in self.branches if revision in (each, sha(each))), None)
        if branch is None:
            return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        files, name = self.branches[branch], "/".join(name)
        if route == "tree":
            return 200, [
                {"type": "file", "path": name, "size": len(data), "oid": sha(branch + name)}
                for name, data in files.items()
            ]
        if route != "resolve":
            return 200, {"id": "owner/name", "sha": self.own_commit or sha(branch)}
        if name not in files:
            return 404, {}, {"X-Repo-Commit": sha(branch), "X-Error-Code": "EntryNotFound"}
        return 200, files[name], {"X-Repo-Commit": sha(branch), "ETag": sha(branch + name)}

    def serving(self):
        def note(path, headers):
            if "/resolve/" in path and "Range" not in headers:
                self.downloaded.append(unquote(path).split("/", 5)[5])
                if path.endswith(".safetensors"):
                    self.flowing.wait()

        return json_server(self, before_content=note, ranges=self.ranges)

    @contextlib.contextmanager
    def in_this_process(self, cache, token=None):
        with self.serving() as url, pytest.MonkeyPatch.context() as patch:
            for name, value in {
                "ENDPOINT": url,
                "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
                "HF_HUB_CACHE": str(cache),
                "HF_TOKEN_PATH": str(cache / "token"),
                "HF_HUB_OFFLINE": False,
                "HF_HUB_DISABLE_TELEMETRY": True,
            }.items():
                patch.setattr(constants, name, value)
            patch.setenv("HF_TOKEN", token or "")
            yield

    def download(self, cache, *words, token=None):
        """Do what `baton serve` does before it starts anything. Return the model's folder, or the refusal."""
        with self.in_this_process(cache, token):
            arguments, _ = cli.parse(["serve", *(words or ["owner/name"])])
            engine, gateway = (flags.read(group, arguments) for group in (EngineSettings, GatewaySettings))
            try:
                return services.download(arguments.model, engine, [], None, gateway)[0]
            except StartupError as error:
                return str(error)

    @contextlib.contextmanager
    def client(self, cache, *words):
        """In a process of its own, because the hub's client reads its variables once."""
        with self.serving() as url:
            environment = {name: os.environ[name] for name in ("PATH", "BATON_CACHE_DIR")} | {
                "HF_ENDPOINT": url,
                "HF_HOME": str(cache),
                "HF_HUB_DISABLE_TELEMETRY": "1",
            }
            command = [sys.executable, "-P", "-c", RESOLVE, *(words or ["owner/name"])]
            with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
                try:
                    yield process
                finally:
                    self.flowing.set()

    def resolve(self, cache, *words):
        with self.client(cache, *words) as process:
            return process.communicate()[0]
