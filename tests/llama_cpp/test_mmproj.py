"""Small seeded models that see images, as llama.cpp converts them into a GGUF file and an mmproj file."""

import pytest

from benchmarks.testbed import checkpoints
from tests import gguf_files
from tests.engine import driving
from tests.engine.families import FULL, SLIDING
from tests.engine.vision import multimodal
from tests.engine.vision.test_towers import edit, rewrite_tensors
from tests.llama_cpp import programs

pytestmark = pytest.mark.timeout(900)


def theta(value):
    return {"rope_parameters": {"rope_theta": value}}


# Each case's placeholder, and its changes: what the files have no key for is as in the published models.
GEMMA3 = {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL]}
GEMMA4 = {"text": {"pad_token_id": 0}, "tower": theta(100.0) | {"rms_norm_eps": 1e-6}}
QWEN = {"tower": theta(10_000.0)}
CASES = {
    "idefics3": (
        "<image>",
        {"text": {"architectures": ["VLlama3ForCausalLM"]}},
    ),
    "gemma 3": ("<mask>", {"text": GEMMA3}),
    "gemma 4, small": ("<|image|>", GEMMA4),
    "gemma 4, large": ("<|image|>", GEMMA4),
    "mistral 3": (
        "[IMG]",
        {
            "text": {"sliding_window": None},
            "tower": theta(10_000.0)
            | {"num_hidden_layers": 3},  # the converter numbers the projector as layers
            "top": {"multimodal_projector_bias": False},
        },
    ),
    "qwen3.5": ("<|image_pad|>", QWEN),
    "qwen3.5 with experts": ("<|image_pad|>", QWEN),
}


def name_tokens(tokenizer, placeholder):
    vocabulary = tokenizer["model"]["vocab"]
    for number, name in {multimodal.BREAK: "[IMG_BREAK]", multimodal.PLACEHOLDER: placeholder}.items():
        old = next(piece for piece, own in vocabulary.items() if own == number)
        vocabulary[name] = vocabulary.pop(old)
        tokenizer["model"]["merges"] = [pair for pair in tokenizer["model"]["merges"] if old not in pair]
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": number, "content": name})


def as_first_published(tensors):
    """The converter knows only the names that Gemma 3's tower had then."""
    return {name.replace("vision_tower.", "vision_tower.vision_model."): own for name, own in tensors.items()}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folders = {}
    for case, (placeholder, changes) in CASES.items():
        folder = multimodal.write(
            tmp_path_factory.mktemp(case.replace("qwen3.5", "qwen3_5")[:7]), case, **changes
        )
        folders[case] = checkpoints.write_tokenizer(folder)
        edit(folder / "tokenizer.json", lambda tokenizer, name=placeholder: name_tokens(tokenizer, name))
    rewrite_tensors(folders["gemma 3"], as_first_published)
    edit(folders["gemma 3"] / "preprocessor_config.json", lambda config: config.update(image_seq_length=36))
    programs.convert(
        *((folder, folder / "model.gguf", "--outtype", "f32") for folder in folders.values()),
        *((folder, folder / "mmproj.gguf", "--outtype", "f32", "--mmproj") for folder in folders.values()),
    )
    return folders


@pytest.mark.parametrize("case", CASES)
def test_a_converted_model_is_within_a_thousandth_of_transformers(converted, case):
    oracle, engine = multimodal.Oracle(converted[case]), gguf_files.load(converted[case] / "model.gguf")
    prompts = oracle.prompts(engine)
    assert oracle.error(prompts, driving.generate(engine, prompts, scored=True)) < 0.001
