import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_config.settings import StartupError
from baton_wire.images import ImageError
from tests.engine.vision import towers
from tests.engine.vision.towers import PICTURES
from tests.kernels import toys


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda case: towers.write(tmp_path_factory.mktemp("tower"), case))


@pytest.fixture
def copied(written, tmp_path):
    return lambda case: shutil.copytree(written(case), tmp_path / "model")


def edit(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def rewrite_tensors(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


def blank(height, width):
    return np.zeros((height, width, 3), np.uint8)


def assert_matches_transformers(folder):
    """The bound is a tenth of the promised one, which would let GELU pass for its approximation."""
    oracle = towers.Oracle(folder)
    ours = np.concatenate(towers.load(folder).encode(oracle.resized(PICTURES)))
    np.testing.assert_allclose(ours, oracle.embeddings(PICTURES), rtol=0, atol=0.0001)


@pytest.mark.parametrize("case", towers.CASES)
def test_it_is_within_a_thousandth_of_transformers(written, case):
    assert_matches_transformers(written(case))


@pytest.mark.parametrize("case", towers.MAIN_CASES)
def test_bfloat16_is_no_further_from_float32_than_that_of_transformers(written, case):
    oracle, tower = towers.Oracle(written(case)), towers.load(written(case), "bfloat16")
    ours = np.concatenate(tower.encode(oracle.resized(PICTURES)))
    theirs = towers.Oracle(written(case), torch.bfloat16).embeddings(PICTURES)
    towers.assert_no_further(ours, theirs, oracle.embeddings(PICTURES))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", towers.MAIN_CASES)
def test_an_image_has_the_same_bits_alone_as_beside_others_on_any_cpu(written, case, dtype):
    images = towers.Oracle(written(case)).resized(PICTURES)
    together = towers.load(written(case), dtype, threads=2).encode(images)
    alone = towers.load(written(case), dtype, threads=1, cpu_isa="portable")
    for expected, image in zip(together, images, strict=True):
        toys.assert_same_bits(alone.encode([image])[0], expected)


@pytest.mark.parametrize("case", towers.MAIN_CASES)
def test_a_quantized_tower_stays_near_the_plain_one_and_has_the_same_bits_on_any_cpu(written, case):
    """Each of up to 18 products rounds both of its sides, by up to one part in 254 of a group's largest."""
    images = towers.Oracle(written(case)).resized(PICTURES)
    plain, ours, portable = (
        np.concatenate(towers.load(written(case), **settings).encode(images))
        for settings in ({}, {"quantization": "int8"}, {"quantization": "int4", "cpu_isa": "portable"})
    )
    assert 0 < np.linalg.norm(ours - plain) < np.linalg.norm(plain) * 2 * 18 / 254
    toys.assert_same_bits(portable, ours)


def test_more_images_than_a_step_holds_keep_their_order(written):
    tower = towers.load(written("qwen3.5"), max_patches=80)
    images = [np.asarray(towers.picture(8, 8)) + at for at in range(20)]
    images += [np.asarray(towers.picture(*size)) for size in ((32, 40), (8, 16), (32, 32), (16, 24))]
    for together, image in zip(tower.encode(images), images, strict=True):
        toys.assert_same_bits(together, tower.encode([image])[0])
    assert tower.encode([]) == []


def test_a_config_that_leaves_out_defaults_gets_those_of_transformers(copied):
    def thin(config):
        for key in ("hidden_act", "rope_parameters", "head_dim", "num_channels"):
            del config["vision_config"][key]
        for key in ("projector_hidden_act", "spatial_merge_size", "vision_feature_layer"):
            del config[key]
        del config["text_config"]["rms_norm_eps"]
        config["vision_config"]["rope_theta"] = 50.0  # as older files spell it

    edit((folder := copied("mistral 3")) / "config.json", thin)
    assert_matches_transformers(folder)


def test_the_processor_config_takes_precedence_over_the_older_file(copied):
    folder = copied("gemma 3")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    settings |= {"do_normalize": False, "rescale_factor": 0.01}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert_matches_transformers(folder)


def test_overrides_reach_the_vision_config(written, copied):
    changed, image = {"hidden_act": "silu"}, np.asarray(towers.picture(24, 24))
    edit(
        (folder := copied("gemma 3")) / "config.json", lambda config: config["vision_config"].update(changed)
    )
    overridden = towers.load(written("gemma 3"), hf_overrides={"vision_config": changed})
    toys.assert_same_bits(overridden.encode([image])[0], towers.load(folder).encode([image])[0])


@pytest.mark.parametrize("prefix", ["vision_tower.vision_model.", "model.vision_tower."])
def test_tensors_load_under_the_names_of_other_releases_of_transformers(written, copied, prefix):
    def renamed(name):
        _, found, rest = name.replace("vision_model.", "").partition("vision_tower.")
        return prefix + rest if found else name

    folder, image = copied("gemma 3"), np.asarray(towers.picture(24, 24))
    rewrite_tensors(folder, lambda tensors: {renamed(name): tensor for name, tensor in tensors.items()})
    ours, expected = (towers.load(each).encode([image])[0] for each in (folder, written("gemma 3")))
    toys.assert_same_bits(ours, expected)


@pytest.mark.parametrize(
    ("case", "outer", "vision", "message"),
    [
        ("gemma 3", {"model_type": "llava"}, {}, "no vision tower for models of type 'llava'"),
        ("gemma 3", {"vision_config": None}, {}, "has no vision_config"),
        ("gemma 3", {}, {"model_type": "clip_vision_model"}, "model_type is 'clip_vision_model'"),
        ("gemma 3", {"mm_tokens_per_image": 16}, {}, "mm_tokens_per_image is 16"),
        ("gemma 3", {}, {"hidden_act": "quick_gelu"}, "hidden_act is 'quick_gelu'"),
        ("gemma 3", {}, {"num_attention_heads": 5}, "does not divide into 5 heads"),
        ("gemma 3", {}, {"num_hidden_layers": 1}, r"vision_tower\..*layers\.1\..* has no place"),
        ("gemma 3", {}, {"num_hidden_layers": 3}, r"lack vision_tower\.encoder\.layers\.2\."),
        ("idefics3", {"scale_factor": 4}, {}, "scale_factor of 4"),
        ("idefics3", {}, {"num_channels": 1}, "num_channels is 1"),
        ("gemma 4, clipped", {}, {"use_clipped_linears": False}, "input_max.* has no place"),
        ("gemma 4, standardized", {}, {"standardize": False}, "std_bias.* has no place"),
        ("mistral 3", {"vision_feature_layer": -2}, {}, "vision_feature_layer is -2"),
        ("mistral 3", {"multimodal_projector_bias": False}, {}, r"linear_1\.bias.* has no place"),
        (
            "mistral 3",
            {},
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
            "rope_type is 'linear'",
        ),
        ("qwen3.5", {}, {"num_heads": 8}, "multiple of 4, but it is 18"),
        ("qwen3.5", {}, {"out_hidden_size": 32}, "out_hidden_size is 32"),
    ],
)
def test_a_config_that_it_cannot_honour_is_refused_by_name(copied, case, outer, vision, message):
    folder = copied(case)
    edit(
        folder / "config.json", lambda config: config["vision_config"].update(vision) or config.update(outer)
    )
    with pytest.raises(StartupError, match=message):
        towers.load(folder)


def test_a_tower_whose_matrices_come_quantized_is_read_with_their_scales(written, copied):
    def to_fp8(tensors):
        for name in [name for name in tensors if name.endswith(("q_proj.weight", "merging_layer.weight"))]:
            codes = (tensors[name] * 64).to(torch.float8_e4m3fn)
            tensors |= {name: codes, f"{name}_scale_inv": torch.tensor(1 / 64)}
        return tensors

    rewrite_tensors(folder := copied("mistral 3"), to_fp8)
    edit(folder / "config.json", lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    ours = towers.load(folder).encode([image := np.asarray(towers.picture(16, 24))])[0]
    expected = towers.load(written("mistral 3")).encode([image])[0]
    assert 0 < np.linalg.norm(ours - expected) < np.linalg.norm(expected) / 8  # fp8 keeps four bits


def test_a_tensor_under_two_names_is_refused(copied):
    folder, name = copied("idefics3"), "connector.modality_projection.proj.weight"
    rewrite_tensors(folder, lambda tensors: tensors | {name: tensors[f"model.{name}"]})
    with pytest.raises(StartupError, match=f"both .*{name} and .*{name}"):
        towers.load(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "has no preprocessor_config.json"),
        ({"image_mean": [0.5, 0.5], "image_std": 1}, "three numbers for 'image_mean'"),
        ({"image_mean": 0.5, "image_std": [1, 0, 1]}, "a 0 in 'image_std'"),
    ],
)
def test_an_image_processor_that_gives_no_scale_is_refused(copied, settings, message):
    ((folder := copied("idefics3")) / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(StartupError, match=message):
        towers.load(folder)


@pytest.mark.parametrize(
    ("case", "image", "message"),
    [
        ("qwen3.5", blank(64, 72), "72 x 64 pixels has 288 patches, but the vision tower takes 256"),
        ("qwen3.5", blank(8, 12), "12 x 8 pixels, but each side must be a multiple of 8"),
        ("qwen3.5", blank(8, 8).astype(np.float32), "must be uint8"),
        ("qwen3.5", blank(8, 8)[..., 0], r"the shape \[8, 8\]"),
        ("qwen3.5", blank(0, 8), r"the shape \[0, 8, 3\]"),
        ("idefics3", blank(16, 16), "takes 24 x 24"),
        ("gemma 4, clipped", blank(12, 264), "has positions for 256"),
    ],
)
def test_an_image_that_does_not_fit_is_refused(written, case, image, message):
    with pytest.raises(ImageError, match=message):
        towers.load(written(case)).encode([image])
