import json
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from baton_engine.model_spec import ModelSpec
from baton_engine.settings import EngineSettings
from baton_wire.settings import StartupError
from tests import checkpoints

# The publishers' own configs keep their licences, so they lie beside the repository and not in it.
CONFIGS = Path(__file__).parents[3] / "shared" / "models" / "configs"
FACTORS = {"short_factor": [1.5] * 8, "long_factor": [3.0] * 8}


@pytest.fixture
def rope_of(tmp_path):
    def resolve(fields, **settings):
        config = {"model_type": "llama", **checkpoints.SMALL, "rope_theta": 500.0, **fields}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return ModelSpec.read(tmp_path, EngineSettings(**settings)).rope

    return resolve


@pytest.mark.parametrize(
    "name", ["Phi-3-mini-128k-instruct", "Phi-3.5-mini-instruct", "Llama-3.2-1B-Instruct"]
)
def test_real_configs_give_the_frequencies_that_transformers_gives(name, tmp_path):
    if not (path := CONFIGS / f"{name}.json").exists():
        pytest.skip(f"{path} is not there")
    (tmp_path / "config.json").write_bytes(path.read_bytes())
    rope, config = ModelSpec.read(tmp_path, EngineSettings()).rope, AutoConfig.from_pretrained(tmp_path)
    for length in (4096, 4097):
        frequencies, factor = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config, seq_len=length)
        rotation = rope.rotations[rope.regime(length)]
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
    assert [usual.regime(length) for length in (63, 64, 65)] == ["short", "short", "long"]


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
        ({"type": "linear"}, "'factor'"),
        ({"type": "longrope", **FACTORS, "long_factor": [1.0]}, "8 numbers for 'long_factor'"),
    ],
)
def test_rope_that_cannot_be_honoured_stops_the_load_by_name(rope_of, scaling, message):
    with pytest.raises(StartupError, match=message):
        rope_of({"rope_scaling": scaling})
