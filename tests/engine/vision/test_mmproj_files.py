"""A tower in an mmproj file that the gguf package writes. In tests/llama_cpp, llama.cpp writes them."""

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file

from tests import gguf_files
from tests.engine.vision import towers
from tests.kernels import toys

IMAGE = np.asarray(towers.picture(24, 24))
SIZES = {
    "image_size": 24,
    "patch_size": 4,
    "embedding_length": 128,
    "feed_forward_length": 96,
    "block_count": 2,
}
METADATA = {f"clip.vision.{key}": value for key, value in SIZES.items()} | {
    "general.architecture": "clip",
    "clip.projector_type": "idefics3",
    "clip.vision.projection_dim": 64,
    "clip.vision.attention.head_count": 2,
    "clip.vision.attention.layer_norm_epsilon": 0.01,
    "clip.vision.projector.scale_factor": 2,
    "clip.vision.image_mean": [0.5] * 3,
    "clip.vision.image_std": [0.25] * 3,
}


@pytest.fixture(scope="module")
def tensors(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 96}
    folder = towers.write(tmp_path_factory.mktemp("tower"), "idefics3", tower=sizes)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    return {
        names.get_name(name, [".weight", ".bias"]): tensor.float().numpy()
        for name, tensor in load_file(folder / "model.safetensors").items()
        if "vision_model" in name or "connector" in name
    }


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    metadata, tensors = gguf_files.contents(folder := tmp_path_factory.mktemp("model"))
    metadata["tokenizer.ggml.tokens"][1] = "<image>"
    return gguf_files.save(folder / "model.gguf", metadata, tensors)


@pytest.fixture
def model(language_model, tmp_path):
    (link := tmp_path / "model.gguf").symlink_to(language_model)
    return link


def embeddings(model, tensors, name="mmproj.gguf", kind="F32"):
    file = gguf_files.save(
        model.with_name(name), METADATA, tensors, lambda own: "F32" if "embd" in own else kind
    )
    try:
        return towers.load(gguf_files.folder(model)).encode([IMAGE])[0]
    finally:
        file.unlink()


def test_an_older_file_whose_mlp_names_are_swapped_is_the_same_tower(model, tensors):
    def swapped(name):
        return name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")

    older = {swapped(name): values for name, values in tensors.items()}
    toys.assert_same_bits(embeddings(model, older, "mmproj-old.gguf"), embeddings(model, tensors))


def test_a_quantized_tower_runs_near_the_plain_one(model, tensors):
    """Each of 13 products rounds both of its sides, by up to one part in 254 of the largest in a group."""
    ours, plain = embeddings(model, tensors, "mmproj-q8_0.gguf", "Q8_0"), embeddings(model, tensors)
    assert 0 < np.linalg.norm(ours - plain) < np.linalg.norm(plain) * 2 * 13 / 254


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clip.vision.projection_dim": 32}, "It is another model's"),
        ({"clip.projector_type": "llama4"}, "Its projector is 'llama4'"),
        ({"clip.vision.window_size": 8}, "sets clip.vision.window_size"),
        ({"clip.vision.block_count": None}, "damaged: KeyError('clip.vision.block_count')"),
    ],
)
def test_a_file_that_does_not_fit_is_passed_over_with_a_warning(model, tensors, caplog, changes, message):
    gguf_files.save(model.with_name("mmproj-BF16.gguf"), METADATA | changes, tensors)
    text_only = gguf_files.load(model)
    assert message in caplog.text
    assert text_only.spec.vision.refusal == "No mmproj file beside it fits."
    gguf_files.save(model.with_name("mmproj-F32.gguf"), METADATA, tensors)
    assert gguf_files.load(model).spec.splicing.format.token_id == 1


def test_a_tensor_that_the_tower_has_no_place_for_is_named(model, tensors):
    gguf_files.save(model.with_name("mmproj.gguf"), METADATA, tensors | {"v.class_embd": np.ones(8, "f")})
    assert "has v.class_embd" in gguf_files.load(model).spec.vision.refusal
