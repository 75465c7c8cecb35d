"""Finding MODEL, against a hub of the test's own."""

import contextlib
import fcntl
import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
from urllib.parse import unquote

import pytest

from baton.cli import main
from baton.download import models
from baton_config.settings import StartupError
from benchmarks.testbed.fleet import wait_until
from tests import gguf_files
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
        self.asked = []
        self.flowing = threading.Event()  # without it, a download of weights stalls
        self.flowing.set()

    def __call__(self, path, body):
        path = unquote(path.partition("?")[0])
        self.asked.append(path)
        if self.refusal:
            return 401, {}, {"X-Error-Code": self.refusal}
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

    @contextlib.contextmanager
    def client(self, cache, *words):
        """In a process of its own, because the hub's client reads its variables once."""

        def stall(path):
            if path.endswith(".safetensors"):
                self.flowing.wait()

        with json_server(self, before_content=stall) as url:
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


@pytest.fixture
def single(tiny_llama):
    return {"config.json": (tiny_llama / "config.json").read_bytes(), "model.safetensors": b"1"}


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


def test_a_single_file_wins_over_a_stale_index_and_further_templates_are_fetched(single, tmp_path):
    files = single | {
        "model.safetensors.index.json": json.dumps({"weight_map": {"a": "gone.safetensors"}}).encode(),
        "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
    }
    assert Hub(files).resolve(tmp_path).split() == sorted(files)


def test_a_revision_is_fetched_and_kept_beside_main(single, tmp_path):
    hub = Hub(single, v2=single | {"chat_template.jinja": b"new"})
    assert hub.resolve(tmp_path).split() == sorted(single)
    for revision in ("v2", sha("v2")):
        assert "chat_template.jinja" in hub.resolve(tmp_path, "owner/name", "--revision", revision)
        assert bool(hub.asked) == (revision == "v2")
        hub.asked.clear()
    assert "has no revision 'v3'" in hub.resolve(tmp_path, "owner/name", "--revision", "v3")


def test_a_mirror_that_names_commits_in_its_own_way_serves_both_kinds_of_model(single, tmp_path):
    (tmp_path / "Q8_0").mkdir()
    gguf_files.save(tmp_path / "Q8_0/m-Q8_0.gguf", *gguf_files.contents(tmp_path))
    hub = Hub(single | {"Q8_0/m-Q8_0.gguf": (tmp_path / "Q8_0/m-Q8_0.gguf").read_bytes()})
    hub.own_commit = sha("unlisted")
    for _ in range(2):
        hub.asked.clear()
        assert hub.resolve(tmp_path / "one").split() == sorted(single)
        assert "tokenizer.json" in hub.resolve(tmp_path / "other", "owner/name:Q8_0")
    assert hub.asked == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_download_leaves_no_partial_file_for_good(single, tmp_path, number):
    def partial_files():
        return [path.name for path in tmp_path.rglob("*.incomplete")]

    hub, weights = Hub(single), sha("main" + "model.safetensors")
    hub.flowing.clear()
    with hub.client(tmp_path) as process:
        wait_until(lambda: any(name.startswith(weights) for name in partial_files()), "the download")
        (next(tmp_path.rglob("blobs")) / "live.1.incomplete").touch()  # another program's
        process.send_signal(number)
        assert process.wait() != 0
    assert len(partial_files()) == (1 if number == signal.SIGTERM else 2)
    with (next(tmp_path.rglob(".locks/models--*")) / "live.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert hub.resolve(tmp_path).split() == sorted(single)
    assert partial_files() == ["live.1.incomplete"]


def test_a_tag_fetches_only_that_gguf_file_with_its_parts(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    gguf_files.save(tmp_path / "Q8_0/m-Q8_0.gguf", *gguf_files.contents(tmp_path), split_max_tensors=12)
    parts = {f"Q8_0/{path.name}": path.read_bytes() for path in (tmp_path / "Q8_0").iterdir()}
    others = ("mmproj-Q8_0.gguf", "m-IQ4_NL.gguf", "m-Q4_0.gguf", "m-large-Q4_0.gguf")
    hub = Hub(parts | dict.fromkeys(others, b"1"))
    assert "tokenizer.json" in hub.resolve(tmp_path, "owner/name:q8_0")
    assert {path.split("/", 5)[5] for path in hub.asked if "/resolve/" in path} == set(parts)

    hub.asked.clear()
    assert "tokenizer.json" in hub.resolve(tmp_path, "owner/name:Q8_0")
    assert hub.asked == []

    assert "has 2 GGUF files that end in Q4_0" in hub.resolve(tmp_path, "owner/name:Q4_0")
    refusal = hub.resolve(tmp_path, "owner/name:Q4_NL")
    assert "has no GGUF files that end in Q4_NL" in refusal
    assert "m-IQ4_NL.gguf" in refusal
    assert "name one: owner/name:Q4_K_M" in hub.resolve(tmp_path)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(tmp_path):
    config = {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
    hub = Hub({"config.json": json.dumps(config).encode(), "model.safetensors": b"1"})
    assert "mamba" in hub.resolve(tmp_path).lower()
    assert not [path for path in hub.asked if path.endswith(".safetensors")]


@pytest.mark.parametrize("beside_its_base", [True, False])
def test_an_adapter_is_refused_by_name_before_any_weights_are_fetched(single, tmp_path, beside_its_base):
    files = {"adapter_config.json": b'{"peft_type": "LORA"}', "adapter_model.safetensors": b"1"}
    files |= single if beside_its_base else {}
    hub = Hub(files)
    for _ in ("from the hub", "from its cache"):
        assert "has an adapter (adapter_config.json)" in hub.resolve(tmp_path / "hub")
    assert not [path for path in hub.asked if path.endswith(".safetensors")]

    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(StartupError, match=r"has an adapter \(adapter_config\.json\)"):
        models.fetch_config(str(tmp_path))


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
    [
        ("", "has no config.json"),
        ("absent.gguf", "There is no file"),
        ("absent", "There is no folder"),
        ("model.bin", "is a file"),
    ],
)
def test_a_wrong_path_is_not_taken_for_a_hub_id(name, message, tmp_path):
    (tmp_path / "model.bin").touch()
    with pytest.raises(StartupError, match=message):
        models.fetch_config(str(tmp_path / name))
