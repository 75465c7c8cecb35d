"""The files that sentence-transformers saves are honoured, or refused by name."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import gelu, layer_norm, linear, normalize

from baton_config.settings import StartupError
from benchmarks.testbed.checkpoints import noise
from tests.engine.pooling import seeded

SEQUENCES = [seeded.random_tokens(length) for length in (9, 70, 4)]
MEAN = "Pooling", {"pooling_mode": "mean"}
# The definition of each mode, over the rows that are pooled and their places in the sequence, from 1.
MODES = {
    "cls": lambda rows, places: rows[0],
    "mean": lambda rows, places: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows, places: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, places: places @ rows / places.sum(),
    "lasttoken": lambda rows, places: rows[-1],
    "max": lambda rows, places: rows.amax(0),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    model = seeded.write(folder, "bert")
    return folder, [seeded.forward(model, tokens).last_hidden_state[0] for tokens in SEQUENCES]


@pytest.fixture
def load(source, tmp_path, cache_folder):
    shutil.copytree(source[0], tmp_path, dirs_exist_ok=True)

    def load(*modules, **files):
        if modules:
            seeded.write_modules(tmp_path, *modules, **files)
        return seeded.load(tmp_path, cache_folder, threads=1)

    return load


def pooled(states, modes, skipped=0):
    def of(rows):
        places = torch.arange(1.0, len(rows) + 1)
        return torch.cat([MODES[mode](rows[skipped:], places[skipped:]) for mode in modes])

    return torch.stack(list(map(of, states)))


@pytest.mark.parametrize(
    ("config", "modes", "skipped"),
    [
        ({"pooling_mode": list(MODES)}, list(MODES), 0),
        ({"pooling_mode": list(MODES)[:-1], "include_prompt": False}, list(MODES)[:-1], 3),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, ["max", "mean"], 0),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}, ["lasttoken"], 0),
    ],
)
def test_pooling_is_read_in_both_spellings(config, modes, skipped, source, load):
    ours = seeded.run(load(("Pooling", config)), SEQUENCES, prompt_length=3)
    assert np.abs(ours - pooled(source[1], modes, skipped).numpy()).max() < 1e-4


def test_modules_apply_in_their_order_and_a_last_normalize_is_left_to_the_host(source, load, tmp_path):
    def save(path, module, **shapes):
        tensors = {name: torch.tensor(noise(path + name, shape)) / 3 for name, shape in shapes.items()}
        (tmp_path / path).mkdir()
        save_file(
            {f"{module}.{name}": each for name, each in tensors.items()},
            tmp_path / path / "model.safetensors",
        )
        return tensors.values()

    x = normalize(pooled(source[1], ["mean"]))
    x = linear(x, *save("3_Dense", "linear", weight=(48, 64), bias=(48,))).tanh()
    x = layer_norm(x, [48], *save("5_LayerNorm", "norm", weight=(48,), bias=(48,)))
    x = gelu(linear(x, *save("6_Dense", "linear", weight=(20, 48))))
    last = {"out_features": 20, "bias": False, "activation_function": "torch.nn.modules.activation.GELU"}
    engine = load(
        MEAN, ("Normalize", None), ("Dense", {"out_features": 48}), ("Dropout", None),
        ("LayerNorm", {"dimension": 48}), ("Dense", last), ("Normalize", None),
    )  # fmt: skip
    assert np.abs(seeded.run(engine, SEQUENCES) - x.numpy()).max() < 1e-4
    assert engine.spec.pipeline.use_activation


def test_the_length_limit_is_the_published_one_within_the_models_positions(load, tmp_path):
    seeded.write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 10**30})
    assert load(MEAN).spec.max_length == 256
    seeded.write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 100})
    assert load(MEAN).spec.max_length == 100
    assert load(MEAN, transformer={"max_seq_length": 128}).spec.max_length == 128


@pytest.mark.parametrize(
    ("modules", "files", "message"),
    [
        ([("SpladePooling", {})], {}, "SpladePooling follows the Transformer"),
        ([MEAN, ("Router", {})], {}, "lists a Router"),
        ([("Pooling", None)], {}, r"1_Pooling/config\.json does not describe"),
        ([("Pooling", {"pooling_mode": "median"})], {}, "pooling_mode is 'median'"),
        ([("Pooling", {"pooling_mode": "max", "include_prompt": False})], {}, "include_prompt"),
        ([MEAN, ("Dense", {"out_features": 8, "use_residual": True})], {}, "sets use_residual"),
        ([MEAN, ("Dense", {"out_features": 8, "activation_function": "my.Tanh"})], {}, "'my.Tanh'"),
        ([MEAN, ("Dense", {"out_features": 8})], {}, r"2_Dense has no \.safetensors"),
        ([MEAN, ("Normalize", {"module_input_name": "token_embeddings"})], {}, "'token_embeddings'"),
        ([MEAN], {"transformer": {"query_length": 32}}, "sets query_length"),
        ([MEAN], {"transformer": {"transformer_task": "fill-mask"}}, "'fill-mask'"),
        ([MEAN], {"transformer": {"modality_config": ["text"]}}, "modality_config"),
        ([MEAN], {"model_type": "SparseEncoder"}, "'SparseEncoder'"),
        ([MEAN], {"model_type": "CrossEncoder"}, "gives 64 scores"),
        ([MEAN], {"model_type": "CrossEncoder", "activation_fn": "torch.nn.Tanh"}, "activation_fn is 'Tanh'"),
        ([MEAN], {"default_prompt_name": "query"}, "default_prompt_name 'query'"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(modules, files, message, load):
    with pytest.raises(StartupError, match=message):
        load(*modules, **files)


@pytest.mark.parametrize(
    "listed", [{}, [], ["Pooling"], [{"type": "sentence_transformers.models.Dense", "path": "../other"}]]
)
def test_a_damaged_list_of_modules_is_refused(listed, load, tmp_path):
    seeded.write_json(tmp_path / "modules.json", listed)
    with pytest.raises(StartupError, match=r"modules\.json should be a JSON list"):
        load()
