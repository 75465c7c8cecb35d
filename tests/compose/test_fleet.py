"""`make test-compose`: build the image, and start the real fleet with a key and a model from the host."""

import json
import os
import shutil
import subprocess

import httpx
import pytest

from baton import LLM, SamplingParams
from baton.download import encoders
from baton.serve.ports import free_ports
from baton_engine.pooling.task import TaskOptions
from baton_engine.settings import EngineSettings
from benchmarks.testbed.fleet import wait_until
from tests.deploy.compose import compose_command
from tests.paths import ROOT

pytestmark = pytest.mark.timeout(1800)  # the first test also builds the image

PROJECT, KEY = "baton-test", "open, sesame"
PROMPT = "The lighthouse keeper wrote down every ship that passed the cape. " * 10
SAMPLING = {"max_tokens": 600, "seed": 7, "temperature": 1, "ignore_eos": True, "logprobs": 0}
REQUEST = {"model": "my-model", "prompt": PROMPT, **SAMPLING}
ENCODERS = {
    "my-embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "my-reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
FAULTS = {  # the docker commands that cause each, and that end it
    "killed": (["kill"], ["start"]),
    "paused": (["pause"], ["unpause"]),
    "cut off": (
        ["network", "disconnect", f"{PROJECT}_default"],
        ["network", "connect", "--alias", "decode", f"{PROJECT}_default"],
    ),
}


def docker(*words):
    return subprocess.run(["docker", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


class ComposeFleet:
    def __init__(self, model_dir):
        (port,) = free_ports(1)
        self._environment = os.environ | {
            "MODEL_DIR": str(model_dir),
            "MODEL": REQUEST["model"],
            "EMBEDDER": "my-embedder",
            "RERANKER": "my-reranker",
            "BATON_PORT": str(port),
            "BATON_API_KEY": KEY,
            "BATON_KV_CACHE_MEMORY": "512MiB",
        }
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120)

    def compose(self, *words, **variables):
        command = [*compose_command(), "--env-file", os.devnull, "--project-name", PROJECT, *words]
        return subprocess.run(
            command,
            cwd=ROOT,
            env=self._environment | variables,
            check=True,
            stdout=subprocess.PIPE,
            text=True,
        ).stdout

    def status(self):
        return self.http.get("/status").json()

    def decode_workers(self):
        return [worker for worker in self.status()["workers"] if worker["role"] == "decode"]

    def scale(self, count):
        self.compose("up", "--detach", "--no-build", "--no-deps", "--scale", f"decode={count}", "decode")
        wait_until(
            lambda: (
                [(each["state"], each["running"]) for each in self.decode_workers()] == [("ready", 0)] * count
            ),
            lambda: f"{count} idle decode workers, among {self.decode_workers()}",
        )

    def busy_container(self):
        (worker,) = wait_until(
            lambda: [each for each in self.decode_workers() if each["running"]], "a stream"
        )
        for container in json.loads(docker("inspect", *self.compose("ps", "--quiet", "decode").split())):
            address = container["NetworkSettings"]["Networks"][f"{PROJECT}_default"]["IPAddress"]
            if f"//{address}:" in worker["address"]:
                return container["Id"]
        raise AssertionError(f"No container is {worker}")


@pytest.fixture(scope="module")
def fleet(smollm, tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("models")
    shutil.copytree(smollm, model_dir / REQUEST["model"], copy_function=shutil.copyfile)
    for name, model in ENCODERS.items():
        folder = encoders.fetch_if_pooling(model, EngineSettings(), TaskOptions())
        shutil.copytree(folder, model_dir / name, copy_function=shutil.copyfile)
    model_dir.chmod(0o755)
    fleet = ComposeFleet(model_dir)
    try:
        fleet.compose("up", "--wait")
        yield fleet
    finally:
        print(fleet.compose("logs", "--tail", "50"))
        fleet.compose("--profile", "guidellm", "down", "--remove-orphans", "--volumes", "--timeout", "5")
    label = f"label=com.docker.compose.project={PROJECT}"
    assert not docker("ps", "--all", "--quiet", "--filter", label)
    assert not docker("volume", "ls", "--quiet", "--filter", label)


@pytest.fixture(scope="module")
def expected(smollm):
    """The text and the log-probabilities that the host computes."""
    (result,) = LLM(str(smollm)).generate(PROMPT, SamplingParams(**SAMPLING), use_tqdm=False)
    (choice,) = result.outputs
    return choice.text, [
        top[token].logprob for token, top in zip(choice.token_ids, choice.logprobs, strict=True)
    ]


def answer_of(choices):
    logprobs = [value for each in choices if each["logprobs"] for value in each["logprobs"]["token_logprobs"]]
    return "".join(each["text"] for each in choices), logprobs


def test_one_image_gives_the_bits_of_the_host(fleet, expected):
    assert answer_of(fleet.http.post("/v1/completions", json=REQUEST).json()["choices"]) == expected
    assert fleet.status()["transfers"]["accepted"] == 1
    containers = json.loads(docker("inspect", *fleet.compose("ps", "--all", "--quiet").split()))
    assert len(containers) == 4 and len({each["Image"] for each in containers}) == 1


def test_guidellm_uses_the_key_and_the_folders_tokenizer(fleet, tmp_path):
    before = fleet.status()["requests"]
    fleet.compose("run", "--rm", "--no-TTY", "guidellm")
    assert fleet.status()["requests"] == before | {"finished": before["finished"] + 100}
    fleet.compose("cp", "gateway:/cache/benchmarks.json", str(tmp_path))
    (benchmark,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    # guidellm signals its own shutdown before it queues the last result, which it therefore sometimes drops.
    assert totals["successful"] in (99, 100) and totals["errored"] == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_a_stream_keeps_its_bits_when_its_worker_is(fleet, expected, fault):
    cause, end = FAULTS[fault]
    fleet.scale(2)
    resumed = fleet.status()["resumed"]
    with fleet.http.stream("POST", "/v1/completions", json=REQUEST | {"stream": True}) as response:
        container = fleet.busy_container()
        docker(*cause, container)
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
    docker(*end, container)
    assert answer_of([chunk["choices"][0] for chunk in chunks]) == expected
    assert fleet.status()["resumed"] == resumed + 1


def test_the_fleet_scales_up_and_down(fleet, expected):
    for count in (3, 1):
        fleet.scale(count)
        assert answer_of(fleet.http.post("/v1/completions", json=REQUEST).json()["choices"]) == expected


def test_the_rag_file_adds_two_models_with_the_bits_of_the_host(fleet, expected):
    files = ("--file", "docker-compose.yml", "--file", "docker-compose.rag.yml")
    fleet.compose(*files, "up", "--wait", "--no-build", EMBEDDER_FLAGS="--quantization=int8")
    embedder, reranker = LLM(ENCODERS["my-embedder"], quantization="int8"), LLM(ENCODERS["my-reranker"])
    (vector,) = fleet.http.post("/v1/embeddings", json={"input": PROMPT}).json()["data"]
    assert vector["embedding"] == embedder.embed(PROMPT, use_tqdm=False)[0].outputs.embedding

    fleet.compose(*files, "kill", "embedder")
    wait_until(lambda: fleet.status()["models"][1]["state"] == "unavailable", "the embedder's loss")
    (result,) = fleet.http.post("/v1/rerank", json={"query": "Who?", "documents": [PROMPT]}).json()["results"]
    assert result["relevance_score"] == reranker.score("Who?", PROMPT, use_tqdm=False)[0].outputs.score
    assert answer_of(fleet.http.post("/v1/completions", json=REQUEST).json()["choices"]) == expected
    assert fleet.http.get("/health").status_code == 200
