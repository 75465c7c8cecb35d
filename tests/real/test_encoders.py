"""Embedders and rerankers against sentence-transformers: on published weights, and as it saves them today."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from baton import LLM
from tests.engine.pooling import seeded

EMBEDDERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
)
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "When is the tide highest?"
TEXTS = [
    QUERY,
    "Spring tides follow the new and the full moon, when the sun and the moon pull in one line.",
    "  Der Leuchtturmwärter schrieb: 潮が満ちる 🌊\n",
    "def tide(hour): return 3.5 * sin(hour / 12.4)  # <pad> [SEP] </s>",
    "",
    " ".join(f"On day {day} the keeper measured {day * 7 % 11} feet at the pier." for day in range(45)),
]
TRUNCATING = {"truncate_prompt_tokens": -1, "use_tqdm": False}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}<end>"


def vectors(llm, texts=TEXTS, **arguments):
    return np.float32([each.outputs.embedding for each in llm.embed(texts, **TRUNCATING, **arguments)])


def vectors_in_any_batch(llm):
    together = vectors(llm)
    assert np.array_equal(np.concatenate([vectors(llm, text) for text in TEXTS]), together)
    return together


def scores(llm, texts=TEXTS):
    return np.float32([each.outputs.score for each in llm.score(QUERY, texts, **TRUNCATING)])


@pytest.mark.parametrize("model", EMBEDDERS)
def test_a_published_embedder_matches_in_float32_and_keeps_its_direction_in_less(model):
    theirs = SentenceTransformer(model).encode(TEXTS, batch_size=1)
    exact, halved, quantized = (
        vectors_in_any_batch(LLM(model, **numerics))
        for numerics in ({}, {"dtype": "bfloat16"}, {"quantization": "int8"})
    )
    assert np.abs(exact - theirs).max() < 1e-4
    assert seeded.cosines(halved, theirs).min() > 0.999
    # The special tokens have outlying activations, which int8 rounds coarsely. An empty text has no others.
    assert seeded.cosines(quantized, theirs)[list(map(bool, TEXTS))].min() > 0.999


def test_a_published_reranker_matches_in_float32_and_keeps_its_best_documents_in_int8():
    theirs = CrossEncoder(RERANKER).predict([(QUERY, text) for text in TEXTS], batch_size=1)
    ours, quantized = scores(llm := LLM(RERANKER)), scores(LLM(RERANKER, quantization="int8"))
    assert np.abs(ours - theirs).max() < 1e-4
    assert np.array_equal(np.concatenate([scores(llm, text) for text in TEXTS]), ours)
    assert np.array_equal(quantized.argsort()[-2:], theirs.argsort()[-2:])


@pytest.mark.parametrize("case", ["modernbert", "embeddinggemma"])
def test_an_embedder_that_sentence_transformers_saves(case, tmp_path):
    seeded.write(tmp_path, case)
    seeded.write_tokenizer(tmp_path)
    modules = [
        Transformer(str(tmp_path), max_seq_length=100, do_lower_case=True),
        Pooling(64, ("mean", "cls", "weightedmean"), include_prompt=False),
        Dense(192, 40),
        Normalize(),
    ]
    prompts = {"query": "Ask: ", "document": "Text: "}
    SentenceTransformer(
        modules=modules, prompts=prompts, default_prompt_name="document", truncate_dim=24
    ).save(saved := str(tmp_path / "saved"), create_model_card=False)
    ours, theirs = LLM(saved), SentenceTransformer(saved)
    for name in (None, "query"):
        assert np.abs(vectors(ours, prompt_name=name) - theirs.encode(TEXTS, prompt_name=name)).max() < 1e-4


@pytest.mark.parametrize(
    ("case", "kind", "tokenizer"),
    [
        ("xlm-roberta", "reranker", {}),
        ("qwen3", "reranker", {}),
        ("qwen3", "lm", {"chat_template": TEMPLATE}),
    ],
)
def test_a_reranker_that_sentence_transformers_saves(case, kind, tokenizer, tmp_path):
    seeded.write(tmp_path, case, kind)
    seeded.write_tokenizer(tmp_path, model_max_length=100, **tokenizer)
    CrossEncoder(str(tmp_path), prompts={"query": "Rank: "}, default_prompt_name="query").save(
        saved := str(tmp_path / "saved"), create_model_card=False
    )
    theirs = CrossEncoder(saved).predict([(QUERY, text) for text in TEXTS], batch_size=1)
    assert np.abs(scores(LLM(saved)) - theirs).max() < 1e-4
