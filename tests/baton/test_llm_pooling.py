"""`LLM.embed` and `LLM.score`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch
from transformers import AutoModel, AutoTokenizer

from baton import LLM, EmbeddingRequestOutput, PoolingParams, ScoringRequestOutput
from baton_engine.checkpoint.pipeline import PoolingTextFormat
from baton_engine.pooling.engine import EncoderEngine
from baton_gateway.pooling.text import PoolingTokenizer, TokenizeOptions
from benchmarks.testbed.fleet import wait_until
from tests.engine.pooling import seeded

TEXTS = ["Tides rise", "a", "The keeper wrote it down", ""]
LONG = "many words " * 10
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}<end>"
QUIET = {"use_tqdm": False}


def write(folder, case, kind="embedder", **fields):
    model = seeded.write(folder, case, kind, **fields)
    seeded.write_tokenizer(folder, model_max_length=64)
    return model


def vectors(llm, prompts, **arguments):
    return np.float32([each.outputs.embedding for each in llm.embed(prompts, **QUIET, **arguments)])


def scores(llm, *sides, **arguments):
    return [each.outputs.score for each in llm.score(*sides, **QUIET, **arguments)]


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def embedder_files(tmp_path_factory):
    model = write(folder := tmp_path_factory.mktemp("embedder"), "bert", type_vocab_size=1)
    modules = ("Pooling", {"pooling_mode": "mean", "include_prompt": False}), ("Normalize", None)
    prompts = {"query": "ask: ", "passage": "text: "}
    seeded.write_modules(folder, *modules, transformer={"do_lower_case": True}, prompts=prompts)
    return folder, model


@pytest.fixture(scope="module")
def embedder(embedder_files):
    return LLM(embedder_files[0], runner="pooling", threads=1, max_num_batched_tokens=32)


@pytest.fixture(scope="module")
def reranker_files(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("reranker")), write(folder, "bert", "reranker")


@pytest.fixture(scope="module")
def reranker(reranker_files):
    return LLM(reranker_files[0], threads=1)


def test_a_published_embedder_is_within_a_ten_thousandth_of_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    ours, tokenizer, model = LLM(name), AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    with torch.no_grad():
        states = [model(**tokenizer([text], return_tensors="pt")).last_hidden_state[0] for text in TEXTS]
    assert np.abs(vectors(ours, TEXTS) - unit(np.stack([rows.mean(0) for rows in states]))).max() < 1e-4


def test_a_vector_is_the_same_alone_in_a_batch_and_from_its_token_ids(embedder):
    results = embedder.embed(TEXTS, **QUIET)
    assert all(
        isinstance(each, EmbeddingRequestOutput) and each.outputs.hidden_size == 64 for each in results
    )
    assert len({each.request_id for each in results}) == len(TEXTS)
    for text, result in zip(TEXTS, results, strict=True):
        ids = result.prompt_token_ids
        for prompt in (text, {"prompt": text}, ids, [np.array(ids)], {"prompt_token_ids": ids}):
            assert embedder.embed(prompt, **QUIET)[0].outputs == result.outputs
    assert embedder.embed([], **QUIET) == []


def test_a_prompt_is_attended_to_but_not_pooled_and_the_text_is_lowercased(embedder, embedder_files):
    (result,) = embedder.embed("Tides", prompt_name="query", **QUIET)
    assert result.prompt_token_ids == embedder.get_tokenizer()("ask: tides").input_ids
    states = seeded.forward(embedder_files[1], result.prompt_token_ids).last_hidden_state[0]
    assert np.abs(result.outputs.embedding - unit(states[len("[ask:") :].mean(0).numpy())).max() < 1e-5


def test_dimensions_are_cut_before_the_vector_is_normalized(embedder):
    raw = vectors(embedder, TEXTS, pooling_params=PoolingParams(use_activation=False))
    assert np.abs(np.linalg.norm(raw, axis=1) - 1).min() > 1
    params = [PoolingParams(dimensions=size) for size in (1, 16, 64)] + [PoolingParams(normalize=False)]
    *cut, last = (each.outputs.embedding for each in embedder.embed(TEXTS, pooling_params=params, **QUIET))
    for own, row, size in zip(cut, raw, (1, 16, 64), strict=False):
        assert own == pytest.approx(unit(row[:size]), abs=1e-6)
    assert last == raw[-1].tolist()


def test_a_long_text_is_refused_unless_truncation_is_asked_for(embedder, reranker):
    with pytest.raises(
        ValueError, match=r"prompts\[1\] has 92 tokens, but the model takes 64.*truncate_prompt"
    ):
        embedder.embed(["a", LONG])
    with pytest.raises(ValueError, match=r"pairs\[0\] has 94 tokens"):
        reranker.score("a", LONG)
    for arguments, length in [
        ({"truncate_prompt_tokens": -1}, 64),
        ({"pooling_params": PoolingParams(truncate_prompt_tokens=10)}, 10),
        ({"tokenization_kwargs": {"truncate_prompt_tokens": 5}}, 5),
    ]:
        text, ids = embedder.embed([LONG, list(range(100))], **arguments, **QUIET)
        assert (
            text.prompt_token_ids
            == embedder.get_tokenizer()(LONG, truncation=True, max_length=length).input_ids
        )
        assert ids.prompt_token_ids == list(range(length))
    (pair,) = reranker.score("query", LONG, truncate_prompt_tokens=-1, **QUIET)
    assert pair.prompt_token_ids == reranker.get_tokenizer()("query", LONG, truncation=True).input_ids


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("limit", [4, 9, 10])
def test_truncation_keeps_the_tokens_that_the_tokenizers_library_keeps(side, limit, tmp_path):
    seeded.write_tokenizer(tmp_path, truncation_side=side)
    ours = PoolingTokenizer(tmp_path, PoolingTextFormat(), None)
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    theirs.no_padding()
    theirs.enable_truncation(limit, direction=side)
    texts = ["abcdefghijkl"[:length] for length in range(12)] + ["a [SEP] bcdefghij"]
    for inputs in (texts, [(query, document.upper()) for query in texts for document in texts]):
        for given, (tokens, types, _) in zip(
            inputs, ours.encode(inputs, TokenizeOptions(None), limit), strict=True
        ):
            (expected,) = theirs.encode_batch([given])
            assert (tokens, types or expected.type_ids) == (expected.ids, expected.type_ids), given


def test_a_cross_encoder_reads_each_pair_with_its_token_types(reranker, reranker_files):
    def expected(query, document):
        inputs = reranker.get_tokenizer()(
            [query], [document], return_tensors="pt", return_token_type_ids=True
        )
        return reranker_files[1](**inputs).logits[0, 0]

    logits = torch.stack([expected("Why", text) for text in TEXTS])
    assert scores(reranker, "Why", TEXTS) == pytest.approx(logits.sigmoid().tolist(), abs=1e-5)
    raw = PoolingParams(use_activation=False)
    assert scores(reranker, "Why", TEXTS, pooling_params=raw) == pytest.approx(logits.tolist(), abs=1e-4)
    alone = [scores(reranker, *pair)[0] for pair in zip(TEXTS, TEXTS[::-1], strict=True)]
    assert scores(reranker, TEXTS, TEXTS[::-1]) == alone
    (from_ids,) = reranker.score(reranker.get_tokenizer()(TEXTS[0]).input_ids, TEXTS[-1], **QUIET)
    assert isinstance(from_ids, ScoringRequestOutput)
    assert from_ids.outputs.score == alone[0]


def test_an_embedder_scores_by_the_cosine_with_its_prompts_for_each_side(embedder):
    queries, documents = (vectors(embedder, TEXTS, prompt_name=name) for name in ("query", "passage"))
    assert scores(embedder, TEXTS[0], TEXTS) == pytest.approx(documents @ queries[0], abs=1e-6)
    assert scores(embedder, TEXTS, TEXTS) == pytest.approx((documents * queries).sum(1), abs=1e-6)


def test_a_yes_no_reranker_takes_vllms_overrides_and_keeps_its_templates_ending(tmp_path):
    model = write(tmp_path, "qwen3", "lm")
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": True,
    }
    llm = LLM(tmp_path, runner="pooling", hf_overrides=overrides, threads=1)
    short, long = llm.score("Why", ["So", LONG], chat_template=TEMPLATE, truncate_prompt_tokens=40, **QUIET)
    tokenize = llm.get_tokenizer()
    assert (
        short.prompt_token_ids
        == tokenize("query: Why document: So <end>", add_special_tokens=False).input_ids
    )
    assert (len(long.prompt_token_ids), long.prompt_token_ids[-5:]) == (40, short.prompt_token_ids[-5:])
    for result in (short, long):
        logits = seeded.forward(model, result.prompt_token_ids).logits[0, -1]
        expected = logits[tokenize.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1].item()
        assert result.outputs.score == pytest.approx(expected, abs=1e-5)
    assert short.system_fingerprint != llm.score("Why", "So", **QUIET)[0].system_fingerprint
    with pytest.raises(ValueError, match="prints no text"):
        llm.score("Why", "So", chat_template="{{ messages[0].content }}")


def test_a_language_model_embeds_only_with_the_pooling_runner(tmp_path):
    model = write(tmp_path, "qwen3", "lm")
    with pytest.raises(ValueError, match=r"loaded to generate, so it cannot embed.*runner='pooling'"):
        LLM(tmp_path, kv_cache_memory="4MiB", threads=1).embed("a")
    states = seeded.forward(model.model, [5, 6, 7]).last_hidden_state[0].numpy()
    assert np.abs(vectors(LLM(tmp_path, runner="pooling"), [5, 6, 7]) - unit(states[-1])).max() < 1e-5
    averaging = LLM(tmp_path, task="embed", pooler_config={"pooling_type": "MEAN", "normalize": False})
    assert np.abs(vectors(averaging, [5, 6, 7]) - states.mean(0)).max() < 1e-4


def test_variables_count_and_only_a_keyword_without_effect_is_warned_of(embedder_files, monkeypatch, caplog):
    monkeypatch.setenv("BATON_POOLER_CONFIG", '{"dimensions": 8}')
    llm = LLM(embedder_files[0], runner="pooling", enforce_eager=True, enable_prefix_caching=False, threads=1)
    assert vectors(llm, "a").shape == (1, 8)
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warnings == ["enable_prefix_caching has no effect on an embedder or a reranker."]


def test_a_short_call_waits_for_one_step_of_a_long_one(embedder, monkeypatch):
    step, queue_lengths, release = EncoderEngine.step, [], threading.Event()

    def held_step(engine, waiting):
        queue_lengths.append(len(waiting))
        assert release.wait(60)
        return step(engine, waiting)

    monkeypatch.setattr(EncoderEngine, "step", held_step)
    with ThreadPoolExecutor() as threads:
        many = threads.submit(vectors, embedder, ["a" * 30] * 5)
        wait_until(lambda: queue_lengths, "the first step")
        one = threads.submit(vectors, embedder, "a" * 30)
        wait_until(lambda: embedder._runner._thread._work_queue.qsize(), "the short call's step")
        release.set()
        assert (many.result() == one.result()).all()
    assert queue_lengths == [5, 1, 4, 3, 2, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm, _: llm.generate("a"), "an embedder, so it cannot generate. Call embed or score"),
        (lambda _, llm: llm.chat([{"role": "user", "content": "a"}]), "a reranker, so it cannot chat"),
        (lambda _, llm: llm.embed("a"), "a reranker, so it cannot embed. Call score"),
        (lambda llm, _: llm.embed(["a", None]), r"prompts\[1\]: A prompt is a text"),
        (lambda llm, _: llm.embed(["a", [5, 1000]]), r"prompts\[1\]: The token id 1000"),
        (lambda _, llm: llm.score([10**30], "a"), "The token id"),
        (lambda llm, _: llm.embed("\ud800"), r"prompts\[0\]"),
        (lambda llm, _: llm.embed("a", prompt_name="title"), "no prompt 'title'. It has: query, passage"),
        (lambda llm, _: llm.embed([5], prompt_name="query"), "prompt_name needs texts"),
        (lambda llm, _: llm.embed("a", truncate_prompt_tokens=2), "leaves no room"),
        (lambda llm, _: llm.embed("a", truncate_prompt_tokens=0), "at least 1, or -1"),
        (lambda llm, _: llm.embed("a", truncate_prompt_tokens=65), "the model takes 64"),
        (lambda llm, _: llm.embed("a", tokenization_kwargs={"padding": True}), "support padding"),
        (lambda llm, _: llm.embed("a", pooling_params={"dimensions": 8}), "Expected PoolingParams"),
        (lambda llm, _: llm.embed("a", pooling_params=PoolingParams(dimensions=65)), "the model has 64"),
        (lambda _, llm: llm.score("a", "b", pooling_params=PoolingParams(dimensions=1)), "is a reranker"),
        (lambda _, llm: llm.score(["a", "b"], TEXTS), "2 queries for 4 documents"),
    ],
)
def test_a_bad_call_is_refused_by_name(call, message, embedder, reranker):
    with pytest.raises(ValueError, match=message):
        call(embedder, reranker)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"runner": "draft"}, "runner: expected one of"),
        ({"task": "reward"}, "task must be one of"),
        ({"convert": "classify"}, "is an embedder"),
        ({"pooler_config": {"pooling_type": "ALL"}}, "pooling_type must be one of"),
        ({"pooler_config": {"step_tag_id": 3}}, "support step_tag_id"),
        ({"quantization": "int4"}, "Use quantization int8"),
        ({"require_fingerprint": "fp_0123456789abcdef"}, "but this LLM gives fp_"),
    ],
)
def test_a_bad_keyword_is_refused_by_name(keywords, message, embedder_files):
    with pytest.raises(ValueError, match=message):
        LLM(embedder_files[0], **keywords)
