import json

import numpy as np
import pytest
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from baton_config.settings import StartupError
from baton_engine.loading.model_spec import ModelSpec
from baton_engine.settings import EngineSettings
from benchmarks.testbed import checkpoints

# The figures of Llama 3.2 1B, gpt-oss and Gemma 4's full layers, and a LongRoPE of Phi-3.5's size.
REAL = {
    "llama3": (64, 5e5, {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 8192),
    "yarn": (64, 1.5e5, {"factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}, 4096),
    "proportional": (512, 1e6, {"partial_rotary_factor": 0.25}, 131_072),
    "longrope": (96, 1e4, {"short_factor": [1.0, 2.0] * 24, "long_factor": [4.0, 0.5, 64.0] * 16}, 4096),
}
FACTORS = {"short_factor": [1.5] * 8, "long_factor": [3.0] * 8}


@pytest.fixture
def rope_of(tmp_path):
    def resolve(fields, **settings):
        config = {"model_type": "llama", **checkpoints.SMALL, "rope_theta": 500.0, **fields}
        (tmp_path / "config.json").write_text(json.dumps(config))
        spec = ModelSpec.read(tmp_path, EngineSettings(cache_dir=tmp_path, **settings))
        return spec.rope, *spec.encoded_graph.rope_tables

    return resolve


@pytest.mark.parametrize("kind", REAL)
def test_real_sizes_give_the_frequencies_that_transformers_gives(rope_of, kind, tmp_path):
    head_size, theta, fields, original = REAL[kind]
    scaling = fields | {"rope_type": kind, "rope_theta": theta, "original_max_position_embeddings": original}
    rope, table = rope_of(
        {"head_dim": head_size, "max_position_embeddings": 131_072, "rope_parameters": scaling}
    )
    for length in (4096, 4097):
        frequencies, factor = ROPE_INIT_FUNCTIONS[kind](AutoConfig.from_pretrained(tmp_path), seq_len=length)
        rotation = table.rotations[rope.rotations.index(rope.regime(length))]
        # torch's vectorised `pow` is within one unit in the last place, and which one depends on the CPU.
        # Baton's is correctly rounded, so that all hosts agree.
        np.testing.assert_array_max_ulp(np.float32(rotation.frequencies), frequencies.numpy(), 1)
        assert rotation.factor == np.float32(factor)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("kind", [{"type": "su"}, {"type": "longrope"}, {"rope_type": "su"}])
def test_every_spelling_of_longrope_means_the_same(rope_of, key, kind):
    boundary = {"original_max_position_embeddings": 64}
    usual = rope_of({"rope_parameters": {"rope_type": "longrope", **FACTORS, **boundary}})
    assert rope_of({key: kind | FACTORS, **boundary}) == usual
    assert [usual[0].regime(length) for length in (63, 64, 65)] == ["short", "short", "long"]


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_an_override_replaces_the_scaling_and_keeps_theta(rope_of, key):
    linear = {"rope_type": "linear", "factor": 2.0}
    saved = {
        "rope_theta": None,
        "rope_parameters": {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 500.0},
    }
    assert rope_of(saved, hf_overrides={key: linear}) == rope_of({"rope_scaling": linear})
    assert rope_of(saved, hf_overrides={key: None}) == rope_of({})


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"type": "dynamic", "factor": 2.0}, "'dynamic' changes its frequencies"),
        ({"type": "spiral"}, "Unknown rope type 'spiral'"),
        ({"type": "linear"}, "factor"),
        ({"type": "longrope", **FACTORS, "long_factor": [1.0]}, "8 numbers for 'long_factor'"),
    ],
)
def test_rope_that_cannot_be_honoured_stops_the_load_by_name(rope_of, scaling, message):
    with pytest.raises(StartupError, match=message):
        rope_of({"rope_scaling": scaling})
