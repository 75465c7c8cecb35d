"""Each framework indexes Baton's docs, retrieves, reranks and answers, all on one port."""

import re
from concurrent.futures import ThreadPoolExecutor

import cohere
import openai
import psutil
import pytest
from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langchain_text_splitters import RecursiveCharacterTextSplitter
from llama_index.core import Document, VectorStoreIndex
from llama_index.core.node_parser import SentenceSplitter
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike
from llama_index.postprocessor.cohere_rerank import CohereRerank as IndexRerank

from baton.serve.command import DEFAULT_MODEL
from benchmarks.testbed.fleet import wait_until
from tests.baton.serving import Serving
from tests.paths import ROOT

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
KEY = "none"
PAGES = [path.read_text() for path in sorted((ROOT / "docs").glob("*.md")) if path.name != "recipes.md"]
RECIPES = ROOT / "docs/recipes.md"
QUESTION, FACT = "Which version of Kubernetes do the manifests need?", "1.30"
TRUNCATE = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def served():
    with Serving(DEFAULT_MODEL, EMBEDDER, RERANKER) as serving:
        yield serving.wait_ready()


def with_langchain(url):
    access = {"base_url": f"{url}/v1", "api_key": KEY}
    # With the check, LangChain would send the token ids of OpenAI's tokenizer.
    embedder = OpenAIEmbeddings(
        model=EMBEDDER, check_embedding_ctx_length=False, model_kwargs={"extra_body": TRUNCATE}, **access
    )
    chunks = RecursiveCharacterTextSplitter(chunk_size=500, chunk_overlap=0).create_documents(PAGES)
    found = InMemoryVectorStore.from_documents(chunks, embedder).similarity_search(QUESTION, k=20)
    reranker = CohereRerank(model=RERANKER, client=cohere.ClientV2(KEY, base_url=url), top_n=2)
    passages = [each.page_content for each in reranker.compress_documents(found, QUESTION)]
    chat = ChatOpenAI(model=DEFAULT_MODEL, temperature=0, max_tokens=60, **access)
    return passages, chat.invoke("\n\n".join([*passages, f"From the text above: {QUESTION}"])).content


def with_llama_index(url):
    access = {"api_base": f"{url}/v1", "api_key": KEY}
    index = VectorStoreIndex.from_documents(
        [Document(text=page) for page in PAGES],
        embed_model=OpenAILikeEmbedding(
            model_name=EMBEDDER, additional_kwargs={"extra_body": TRUNCATE}, **access
        ),
        transformations=[SentenceSplitter(chunk_size=128, chunk_overlap=0)],
    )
    response = index.as_query_engine(
        llm=OpenAILike(model=DEFAULT_MODEL, is_chat_model=True, temperature=0, max_tokens=60, **access),
        similarity_top_k=20,
        node_postprocessors=[IndexRerank(model=RERANKER, base_url=url, api_key=KEY, top_n=2)],
    ).query(QUESTION)
    return [node.text for node in response.source_nodes], str(response)


@pytest.mark.parametrize("framework", [with_langchain, with_llama_index])
def test_a_framework_answers_from_the_docs(served, framework):
    passages, answer = framework(served.url)
    assert len(passages) == 2 and FACT in passages[0]
    assert FACT in answer


def test_the_recipe_runs_as_typed(served, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    (code,) = re.findall(r"\(RAG\)\n.*?```python\n(.*?)```", RECIPES.read_text(), re.S)
    exec(code.replace("http://127.0.0.1:8000", served.url), {})
    assert FACT in capsys.readouterr().out


def test_a_decision_follows_its_input(served):
    client = openai.OpenAI(base_url=f"{served.url}/v1", api_key=KEY)
    teams = [{"value": team} for team in ("billing", "technical", "shipping")]
    question = {"type": "choice", "instructions": "Which team should handle this message?", "choices": teams}
    for team, ticket in (
        ("billing", "I was charged twice for my subscription. Please refund me."),
        ("shipping", "The courier left my package at the wrong house."),
    ):
        (answer,) = client.decisions.create(model=DEFAULT_MODEL, input=ticket, questions=[question]).answers
        assert answer.choice == team


def test_queries_and_chats_go_on_in_bounded_memory_while_100_000_texts_are_embedded(served):
    def post(path, **body):
        return served.http.post(path, json=body).raise_for_status().json()

    def worker():
        return served.http.get("/status").json()["models"][1]["workers"][0]

    def memory():
        return sum(psutil.Process(child.pid).memory_info().rss for child in served.children)

    def embed_batch(start):
        texts = [f"note {number}" for number in range(start, start + 1000)]
        finished.append(len(post("/v1/embeddings", input=texts, encoding_format="base64")["data"]))

    chat = {"messages": [{"role": "user", "content": "Count."}], "max_tokens": 8, "temperature": 0}
    vector, answer = post("/v1/embeddings", input=QUESTION)["data"], post("/v1/chat/completions", **chat)
    finished, before, overtaken = [], memory(), []
    with ThreadPoolExecutor(16) as threads:
        batches = threads.map(embed_batch, range(0, 100_000, 1000))
        wait_until(lambda: worker()["waiting"] > 5000, "a backlog")
        while len(finished) < 80:
            assert post("/v1/embeddings", input=QUESTION)["data"] == vector
            overtaken.append(worker()["waiting"])
            assert post("/v1/chat/completions", **chat)["choices"] == answer["choices"]
            assert memory() < before + 2**28
        list(batches)
    assert sum(finished) == 100_000
    # Behind the backlog, a query would get through once in every 16 batches.
    assert len(overtaken) > 80 / 16 * 2
