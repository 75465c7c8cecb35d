"""Finding MODEL, against a hub of the test's own."""

import hashlib
import json
import os
import subprocess
import sys

import pytest

from baton import models
from baton.cli import main
from baton_wire.settings import StartupError
from tests.cli.json_server import json_server

REVISION = "a" * 40
RESOLVE = """
import sys
from baton import models
from baton_engine.settings import EngineSettings
from baton_wire.settings import StartupError
try:
    print(*sorted(path.name for path in models.with_weights("owner/name", EngineSettings()).iterdir()))
except StartupError as error:
    print(error)
"""


class Hub:
    def __init__(self, files=None, refusal=None):
        self.files = files
        self.refusal = refusal
        self.asked = []

    def __call__(self, path, body):
        path = path.partition("?")[0]
        self.asked.append(path)
        if self.refusal:
            return 401, {}, {"X-Error-Code": self.refusal}
        if "/tree/" in path:
            return 200, [
                {"type": "file", "path": name, "size": len(data), "oid": self.tag(name)}
                for name, data in self.files.items()
            ]
        if path.startswith("/api/"):
            return 200, {"id": "owner/name", "sha": REVISION}
        name = path.rpartition("/")[2]
        return 200, self.files[name], {"X-Repo-Commit": REVISION, "ETag": self.tag(name)}

    def tag(self, name):
        return hashlib.sha1(name.encode()).hexdigest()

    def resolve(self, cache):
        """In a process of its own, because the hub's client reads its variables once."""
        with json_server(self) as url:
            environment = {
                "PATH": os.environ["PATH"],
                "HF_ENDPOINT": url,
                "HF_HOME": str(cache),
                "HF_HUB_DISABLE_TELEMETRY": "1",
            }
            return subprocess.check_output([sys.executable, "-P", "-c", RESOLVE], env=environment, text=True)


def test_only_the_indexed_shards_are_fetched_and_then_the_hub_is_left_alone(tiny_llama, tmp_path):
    index = {"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}}
    wanted = {
        "config.json": (tiny_llama / "config.json").read_bytes(),
        "model.safetensors.index.json": json.dumps(index).encode(),
        "part-1.safetensors": b"1",
        "part-2.safetensors": b"2",
    }
    hub = Hub(wanted | {"consolidated.safetensors": b"3", "pytorch_model.bin": b"4"})
    assert hub.resolve(tmp_path).split() == list(wanted)

    hub.asked.clear()
    assert hub.resolve(tmp_path).split() == list(wanted)
    assert hub.asked == []

    next(tmp_path.rglob("part-2.safetensors")).unlink()  # as if the download had been interrupted
    assert hub.resolve(tmp_path).split() == list(wanted)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(tmp_path):
    config = {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
    hub = Hub({"config.json": json.dumps(config).encode(), "model.safetensors": b"1"})
    assert "mamba" in hub.resolve(tmp_path).lower()
    assert not [path for path in hub.asked if path.endswith(".safetensors")]


def test_a_model_on_disk_that_is_too_large_for_memory_is_refused_before_it_is_read(tiny_llama, capsys):
    sizes = {"hidden_size": 10**6, "intermediate_size": 10**9, "head_dim": 16}
    with pytest.raises(SystemExit, match="1"):
        main(["decode", str(tiny_llama), "--hf-overrides", json.dumps(sizes)])
    assert "GB of memory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("refusal", "advice"), [("GatedRepo", "Accept its terms"), ("RepoNotFound", "Check the spelling")]
)
def test_a_refusal_by_the_hub_says_what_to_do(refusal, advice, tmp_path):
    assert advice in Hub(refusal=refusal).resolve(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("", "has no config.json"), ("absent", "There is no folder"), ("model.bin", "is a file")],
)
def test_a_wrong_path_is_not_taken_for_a_hub_id(name, message, tmp_path):
    (tmp_path / "model.bin").touch()
    with pytest.raises(StartupError, match=message):
        models.without_weights(str(tmp_path / name))
