"""Each family of text encoders against transformers, and the promise."""

from collections import deque

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForMaskedLM

from baton_config.settings import StartupError
from baton_engine.pooling.task import TaskOptions
from baton_kernels.cpu import _native
from tests.engine.pooling import seeded
from tests.kernels.toys import assert_same_bits

SEQUENCES = [seeded.random_tokens(length) for length in (1, 20, 7, 200, 65)]


def cases(usual, others):
    """Only the `usual` cases are in `make test`. `make test-bits` has the others."""
    return [*usual, *(pytest.param(case, marks=pytest.mark.bits) for case in others if case not in usual)]


@pytest.fixture
def load(tmp_path, cache_folder):
    return lambda options=None, **settings: seeded.load(
        tmp_path, cache_folder, options, threads=1, **settings
    )


@pytest.mark.parametrize("kind", ["embedder", "reranker"])
@pytest.mark.parametrize("case", cases(seeded.CASES, seeded.VARIANTS))
def test_float32_is_within_a_ten_thousandth_of_transformers(case, kind, tmp_path, load):
    expected = seeded.expected(seeded.write(tmp_path, case, kind), SEQUENCES)
    assert np.abs(seeded.run(load(), SEQUENCES) - expected).max() < 1e-4


@pytest.mark.parametrize("case", cases(["bert", "qwen3"], seeded.CASES))
def test_narrower_types_stay_as_close_to_float32_as_they_should(case, tmp_path, load):
    model = seeded.write(tmp_path, case)
    truth, theirs = seeded.expected(model, SEQUENCES), seeded.expected(model.to(torch.bfloat16), SEQUENCES)
    halved, quantized = (
        seeded.run(load(**each), SEQUENCES) for each in ({"dtype": "bfloat16"}, {"quantization": "int8"})
    )
    assert 1e-4 < np.abs(halved - truth).mean() <= np.abs(theirs - truth).mean()
    assert 0.999 < seeded.cosines(quantized, truth).min() < 0.999999


@pytest.mark.parametrize("numerics", [{}, {"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
@pytest.mark.parametrize("case", cases(["mpnet"], seeded.CASES))
def test_bits_do_not_depend_on_the_batch_the_threads_or_the_instruction_set(
    case, numerics, tmp_path, cache_folder, load
):
    seeded.write(tmp_path, case)
    first = load(**numerics, max_num_seqs=1)
    alone = seeded.run(first, SEQUENCES)
    for isa in _native.instruction_sets():
        engine = seeded.load(tmp_path, cache_folder, **numerics, cpu_isa=isa, threads=2)
        assert_same_bits(seeded.run(engine, SEQUENCES[::-1])[::-1].copy(), alone)
        assert engine.fingerprint == first.fingerprint


def test_a_step_takes_whole_sequences_up_to_its_limits_and_a_long_one_alone(tmp_path, load):
    seeded.write(tmp_path, "bert")
    engine = load(max_num_batched_tokens=30, max_num_seqs=3)
    waiting = deque(engine.spec.sequence([5] * length) for length in (10, 20, 1, 1, 1, 1, 200, 4))
    assert [len(engine.step(waiting)) for _ in range(5)] == [2, 3, 1, 1, 1]
    assert not waiting


def test_the_fingerprint_follows_the_weights_the_pooling_and_the_numerics(tmp_path, load):
    seeded.write(tmp_path, "modernbert")
    engines = [
        load(),
        load(dtype="bfloat16"),
        load(quantization="int8"),
        load(TaskOptions(pooling_type="CLS")),
    ]
    rope = {
        kind: {"rope_type": "default", "rope_theta": 50.0} for kind in ("full_attention", "sliding_attention")
    }
    engines.append(load(hf_overrides={"rope_parameters": rope}))
    rewrite(tmp_path, lambda tensors: tensors | {"final_norm.weight": tensors["final_norm.weight"] + 1})
    assert len({engine.fingerprint.digest for engine in [*engines, load()]}) == 6


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@pytest.mark.parametrize("case", ["bert", "xlm-roberta", "mpnet", "modernbert"])
def test_a_masked_language_model_with_older_names_embeds(case, tmp_path, load):
    def older(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    model = seeded.write(tmp_path, case, AutoModelForMaskedLM)
    positions = {f"{model.base_model_prefix}.embeddings.position_ids": torch.arange(256)[None]}
    rewrite(tmp_path, lambda tensors: {older(name): each for name, each in tensors.items()} | positions)
    assert np.abs(seeded.run(load(), SEQUENCES) - seeded.expected(model.base_model, SEQUENCES)).max() < 1e-4


@pytest.mark.parametrize(
    ("case", "fields", "false_token"),
    [
        ("qwen3", {}, 7),
        ("qwen3", {"tie_word_embeddings": True}, None),
        ("causal gemma", {"final_logit_softcapping": 2.0}, 0),
    ],
)
def test_a_language_model_scores_by_the_logits_of_two_tokens(case, fields, false_token, tmp_path, load):
    model = seeded.write(tmp_path, case, "lm", **fields)
    scoring = {"true_token_id": 900, "false_token_id": false_token}
    seeded.write_modules(
        tmp_path, ("LogitScore", scoring), transformer={"transformer_task": "text-generation"}
    )
    logits = torch.stack([seeded.forward(model, tokens).logits[0, -1] for tokens in SEQUENCES]).numpy()
    expected = logits[:, 900] - (0 if false_token is None else logits[:, false_token])
    assert np.abs(seeded.run(load(), SEQUENCES)[:, 0] - expected).max() < 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hf_overrides": {"position_embedding_type": "alibi"}}, "position_embedding_type is 'alibi'"),
        ({"hf_overrides": {"is_decoder": True}}, "is_decoder is True"),
        ({"hf_overrides": {"hidden_act": "mish"}}, "hidden_act is 'mish'"),
        ({"hf_overrides": {"num_hidden_layers": 1}}, r"have encoder\.layer\.1\..* has no place"),
        ({"hf_overrides": {"id2label": {0: "no", 1: "yes"}}}, "has 2 labels"),
        ({"hf_overrides": {"classifier_from_token": ["no", "yes"]}}, r"tokenizer\.json"),
        ({"hf_overrides": {"quantization_config": {"quant_method": "fp8"}}}, "come quantized"),
        ({"quantization": "int4"}, "Use --quantization int8"),
        ({"tensor_parallel_size": 2}, "runs on one rank"),
        ({"max_model_len": 255}, "this model allows 254"),
        ({"options": TaskOptions(pooling_type="CLS")}, "is a cross-encoder"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(settings, message, tmp_path, load):
    seeded.write(tmp_path, "xlm-roberta", "reranker")
    with pytest.raises(StartupError, match=message):
        load(**settings)


def test_ids_outside_the_models_tables_never_reach_a_kernel(tmp_path, load):
    seeded.write(tmp_path, "bert")
    spec = load().spec
    for arguments, message in [
        ([[]], "has 0 tokens"), ([[5] * 257], "has 257 tokens"), ([[5, 1000]], "token id 1000"),
        ([[-1]], "token id -1"), ([[5, 5], [0, 2]], "type_vocab_size"),
    ]:  # fmt: skip
        with pytest.raises(ValueError, match=message):
            spec.check(*arguments)
