"""`baton serve CHAT_MODEL EMBEDDER RERANKER`, with real processes."""

import base64
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest

from baton import LLM, PoolingParams, SamplingParams
from baton.cli import main
from benchmarks.testbed.fleet import TIMEOUT_SECONDS, Fleet, wait_until
from benchmarks.testbed.relay import Relay
from tests.baton.serving import Serving
from tests.baton.test_llm_pooling import LONG, QUIET, TEXTS, scores, vectors, write
from tests.engine.pooling import seeded

MANY = [f"text {number} " * (1 + number % 7) for number in range(3000)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    embedder, reranker = map(tmp_path_factory.mktemp, ("embedder", "reranker"))
    write(embedder, "bert", type_vocab_size=1)
    modules = ("Pooling", {"pooling_mode": "mean", "include_prompt": False}), ("Normalize", None)
    seeded.write_modules(embedder, *modules, prompts={"query": "ask: "})
    write(reranker, "bert", "reranker")
    return embedder, reranker


@pytest.fixture(scope="module")
def embedder(folders):
    return LLM(folders[0], quantization="int8", threads=1)


@pytest.fixture(scope="module")
def served(tiny_llama, folders):
    with Serving(
        tiny_llama, *folders, "--threads=1", "--served-model-name=chat", "--prefill-workers=0",
        "--kv-cache-memory=4MiB", "--for", folders[0], "--served-model-name=embedder", "--quantization=int8",
        "--prefill-workers=2", "--for", folders[1], "--served-model-name=reranker", "--worker-wait=0",
    ) as serving:  # fmt: skip
        yield serving.wait_ready()


def post(served, path, **body):
    return served.http.post(path, json=body).raise_for_status().json()


def embed(served, texts, **fields):
    return np.float32(
        [each["embedding"] for each in post(served, "/v1/embeddings", input=texts, **fields)["data"]]
    )


def status_of(served, name):
    return next(each for each in served.http.get("/status").json()["models"] if each["name"] == name)


def ready_pids(served, name):
    return [each["pid"] for each in status_of(served, name)["workers"] if each["state"] == "ready"]


def test_a_vector_has_the_bits_of_llm_alone_in_a_batch_and_in_every_encoding(served, embedder):
    results, expected = embedder.embed(TEXTS, **QUIET), vectors(embedder, TEXTS)
    ids = [each.prompt_token_ids for each in results]
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="embedder", input=TEXTS)  # which asks for base64
    assert [each.embedding for each in reply.data] == expected.tolist()
    assert (reply.model, reply.usage.prompt_tokens) == ("embedder", sum(map(len, ids)))
    assert reply.system_fingerprint == results[0].system_fingerprint
    for given in (TEXTS, ids, [*TEXTS[:2], *ids[2:]]):
        assert np.array_equal(embed(served, given), expected)
    for given in (TEXTS[0], ids[0]):
        assert np.array_equal(embed(served, given), expected[:1])
    packing = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    (half,) = post(served, "/v1/embeddings", input=TEXTS[0], **packing)["data"]
    assert base64.b64decode(half["embedding"]) == expected[0].astype(">f2").tobytes()


@pytest.mark.parametrize("fields", [{"dimensions": 16}, {"normalize": False}, {"truncate_prompt_tokens": 5}])
def test_a_field_does_what_it_does_in_llm(served, embedder, fields):
    expected = vectors(embedder, TEXTS[:3], pooling_params=PoolingParams(**fields))
    assert np.array_equal(embed(served, TEXTS[:3], **fields), expected)
    assert not np.array_equal(embed(served, TEXTS[:3]), expected)


def test_every_spelling_of_rerank_and_score_gives_the_scores_of_llm(served, folders, embedder):
    expected = scores(LLM(folders[1], threads=1), "Why", TEXTS)
    best = sorted(range(len(TEXTS)), key=lambda index: -expected[index])
    ranked = [{"index": at, "document": {"text": TEXTS[at]}, "relevance_score": expected[at]} for at in best]
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        assert post(served, path, query="Why", documents=TEXTS)["results"] == ranked
    objects = [{"text": text} for text in TEXTS]
    top = post(served, "/v1/rerank", query="Why", documents=objects, top_n=1, return_documents=False)
    assert top["results"] == [{"index": best[0], "relevance_score": expected[best[0]]}]
    for path, sides in (("/score", ("text_1", "text_2")), ("/v1/score", ("queries", "documents"))):
        body = dict(zip(sides, ("Why", TEXTS), strict=True))
        assert [each["score"] for each in post(served, path, **body)["data"]] == expected
    by_cosine = post(served, "/score", model="embedder", queries="Why", documents=TEXTS)["data"]
    assert [each["score"] for each in by_cosine] == scores(embedder, "Why", TEXTS)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, 400, "input[1] has 92 tokens, but the model takes 64"),
        ("/v1/embeddings", {"input": []}, 400, "input has 0 entries"),
        ("/v1/embeddings", {"input": [[]]}, 400, "input[0]: It has 0 tokens"),
        ("/v1/embeddings", {"input": [5, 10**30]}, 400, "The token id"),
        ("/v1/embeddings", {"input": [5, "a"]}, 400, "mixes token ids"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, 400, "the model has 64"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "title"}, 400, "It has: query"),
        ("/v1/embeddings", {"input": "a", "chat_template": "x"}, 400, "does not support chat_template"),
        ("/v1/embeddings", {"input": "a", "system_fingerprint": "fp_0"}, 409, "is not served here"),
        ("/v1/embeddings", {"input": "a", "model": "reranker"}, 400, "cannot embed. Use 'embedder'"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "'chat', 'embedder', 'reranker'"),
        ("/v1/rerank", {"query": "a", "documents": [LONG]}, 400, "set truncate_prompt_tokens to -1"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "model": "chat"}, 400, "cannot rerank"),
        ("/score", {"queries": ["a", "b"], "documents": TEXTS}, 400, "2 queries for 4 documents"),
        ("/v1/completions", {"prompt": "a", "model": "embedder"}, 400, "cannot generate. Use 'chat'"),
    ],
)
def test_a_bad_request_is_refused_by_name(served, path, body, status, message):
    response = served.http.post(path, json=body)
    assert response.status_code == status and message in response.json()["error"]["message"]


def test_each_model_has_its_own_card_tokenizer_status_and_metrics(served, embedder):
    cards = served.http.get("/v1/models").json()["data"]
    assert [(each["id"], each["task"]) for each in cards] == [
        ("chat", "generate"), ("embedder", "embed"), ("reranker", "rerank"),
    ]  # fmt: skip
    assert served.http.get("/v1/models/reranker").json()["max_model_len"] == 64
    tokens = post(served, "/tokenize", model="embedder", prompt=LONG)["tokens"]
    assert tokens == embedder.get_tokenizer()(LONG).input_ids
    embed(served, "a")
    status = served.http.get("/status").json()
    assert [each["role"] for each in status["workers"]] == ["decode"]
    assert len({each["system_fingerprint"] for each in status["models"]}) == 3
    metrics = served.http.get("/metrics").text
    assert metrics.count("# TYPE baton_requests_total ") == 1
    for model in status["models"]:
        series = f'baton_requests_total{{model_name="{model["name"]}",outcome="finished"}}'
        assert f"{series} {model['requests']['finished']}.0" in metrics


def test_vectors_keep_their_bits_through_a_killed_worker(served, embedder):
    victim, _ = ready_pids(served, "embedder")
    os.kill(victim, signal.SIGSTOP)  # so that it surely holds parts of the request when it dies
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(embed, served, MANY)
        in_flight = 'baton_requests_in_flight{model_name="embedder"} 1'
        wait_until(lambda: in_flight in served.http.get("/metrics").text, "the request")
        os.kill(victim, signal.SIGKILL)
        assert np.array_equal(answer.result(), vectors(embedder, MANY))
    assert status_of(served, "embedder")["resumed"] == 1


def test_an_embeddings_lost_messages_do_not_count_as_lost_workers(folders, embedder):
    answers, is_dead = [], threading.Event()

    def lose_four(frames):
        answers.append(frames)
        if len(answers) == 4:  # this one goes with its worker
            is_dead.wait(TIMEOUT_SECONDS)
        return [frames] if len(answers) > 4 else []

    with (
        Relay(["prefill"]) as relay,
        Fleet(folders[0], prefill=[["--quantization=int8"]], decode=(), route=relay.route) as fleet,
        ThreadPoolExecutor() as threads,
    ):
        relay.kinds, relay.tamper = {b"Encoded"}, lose_four
        answer = threads.submit(embed, fleet, TEXTS)
        wait_until(lambda: len(answers) == 4, "three resends")
        fleet.prefills[0].restart(wait=False)
        is_dead.set()
        assert np.array_equal(answer.result(), vectors(embedder, TEXTS))
        assert fleet.status()["lost_workers"]["prefill"] == 1


def test_a_model_that_fails_leaves_the_others_serving_and_comes_back(served, folders):
    body, weights = {"query": "Why", "documents": TEXTS}, folders[1] / "model.safetensors"
    before, text = post(served, "/rerank", **body)["results"], served.complete()
    hidden = weights.rename(weights.with_suffix(".hidden"))
    os.kill(*ready_pids(served, "reranker"), signal.SIGKILL)
    wait_until(lambda: not ready_pids(served, "reranker"), "the loss")
    assert json.loads(served.http.post("/rerank", json=body).text)["error"]["code"] == "no_prefill_worker"
    assert [served.http.get(path).status_code for path in ("/health", "/health?model=reranker")] == [200, 503]
    assert served.complete() == text and embed(served, "a").any()
    hidden.rename(weights)
    wait_until(lambda: ready_pids(served, "reranker"), "the restart")
    assert post(served, "/rerank", **body)["results"] == before


def test_another_tokenizers_ids_get_a_warning(served):
    embed(served, [[40, 41]])
    assert "check_embedding_ctx_length=False" in served.output()


def test_a_worker_of_another_task_is_not_used(folders):
    fleet = Fleet(folders[0], decode=())
    try:
        fleet.gateway.start()
        fleet.prefills[0].start(model=folders[1])
        (worker,) = fleet.wait_for(lambda status: status["workers"][0]["reason"])["workers"]
    finally:
        fleet.__exit__(None)
    assert worker["state"] == "incompatible" and "is loaded to rerank" in worker["reason"]


@pytest.mark.bits
def test_two_language_models_answer_as_each_does_alone(tiny_llama, tiny_longrope, monkeypatch):
    monkeypatch.setenv("BATON_DTYPE", "bfloat16")
    body = {"prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    small = ("--prefill-workers=0", "--kv-cache-memory=4MiB")
    with Serving(tiny_llama, tiny_longrope, *small, "--for", tiny_longrope, *small) as serving:
        serving.wait_ready()
        replies = [
            post(serving, "/v1/completions", model=str(each), **body) for each in (tiny_llama, tiny_longrope)
        ]
    for folder, reply in zip((tiny_llama, tiny_longrope), replies, strict=True):
        llm = LLM(folder, kv_cache_memory="4MiB")
        (alone,) = llm.generate(body["prompt"], SamplingParams(max_tokens=8, temperature=0), **QUIET)
        assert reply["choices"][0]["token_ids"] == list(alone.outputs[0].token_ids)
        assert reply["system_fingerprint"] == alone.system_fingerprint
        monkeypatch.delenv("BATON_DTYPE", raising=False)  # which was for the first model


def test_no_process_of_the_server_imports_torch(served):
    for process in (psutil.Process(served.process.pid), *filter(psutil.Process.is_running, served.children)):
        assert not any("libtorch" in each.path for each in process.memory_maps()), process.cmdline()


def test_status_shows_every_model(served, capsys):
    main(["status", served.url])
    assert [line for line in capsys.readouterr().out.splitlines() if line.endswith(")")] == [
        "chat (generate)", "embedder (embed)", "reranker (rerank)",
    ]  # fmt: skip


def test_a_batch_embeds_and_reranks_as_the_server_does_and_resumes(served, folders, tmp_path):
    bodies = {
        "/v1/embeddings": {"input": TEXTS},
        "/v1/rerank": {"query": "Why", "documents": TEXTS},
        "/score": {"queries": "Why", "documents": TEXTS},
    }
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    words = ["run-batch", *folders, "--for", folders[0], "--quantization=int8", "-i", source, "-o", target]
    for count in (2, 3):
        lines = [{"custom_id": url, "url": url, "body": body} for url, body in list(bodies.items())[:count]]
        source.write_text("\n".join(map(json.dumps, lines)))
        main(list(map(str, words)))
    for line, (url, body) in zip(target.read_text().splitlines(), bodies.items(), strict=True):
        ours, theirs = json.loads(line)["response"]["body"], post(served, url, **body)
        assert all(ours.get(key) == theirs.get(key) for key in ("data", "results", "system_fingerprint"))
