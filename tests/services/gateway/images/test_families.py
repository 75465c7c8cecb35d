"""Each family's pixels and tokens are those of its processor in transformers."""

from types import SimpleNamespace

import numpy as np
import pytest
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import (
    Gemma4ImageProcessorPil,
    get_aspect_ratio_preserving_size,
)
from transformers.models.gemma4.processing_gemma4 import Gemma4Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor
from transformers.models.pixtral import image_processing_pil_pixtral as pixtral
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from baton_config.settings import StartupError
from baton_gateway.images.layout import ImageSize
from baton_gateway.images.pictures import Picture, locate
from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from baton_wire.images import MAX_PATCHES
from tests.services.gateway.images import seeing

RAW = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}
IMAGES = [seeing.noise(*size) for size in [(97, 61), (30, 111), (64, 64), (3, 5), (300, 2)]]
# Screens and photos, and then any size that is allowed.
SIZES = [
    ImageSize(*size) for size in [(1920, 1080), (1170, 2532), (4032, 3024), (8160, 6120), (200, 1), (1, 1)]
]
SIZES += [ImageSize(*size) for size in np.random.default_rng(0).integers(30, 6000, (3000, 2)).tolist()]


@pytest.fixture
def processor_of(tmp_path):
    def load(family, theirs, vision=(), **config):
        seeing.write(tmp_path, family, {}, vision, **config)
        theirs.save_pretrained(tmp_path)
        return load_model(tmp_path, "m", GatewaySettings()).vision.processor

    return load


def channels_first(picture):
    tiles = [
        np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3) for tile in picture.tiles
    ]
    assert picture.layout.num_bytes == sum(tile.size for tile in tiles)
    return np.stack(tiles).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("settings", [{}, {"do_image_splitting": False}, {"do_resize": False, "resample": 3}])
def test_idefics3(processor_of, settings):
    theirs = Idefics3ImageProcessorPil(
        size={"longest_edge": 90}, max_image_size={"longest_edge": 24}, **settings
    )
    ours = processor_of("idefics3", theirs, {"image_size": 24, "patch_size": 4})
    names = dict(
        zip(("image_token", "fake_image_token", "global_image_tag"), seeing.TOKENS["idefics3"], strict=True)
    )
    for image in IMAGES:
        picture, given = Picture.of(image, ours), theirs([image], return_row_col_info=True, **RAW)
        np.testing.assert_array_equal(channels_first(picture), given["pixel_values"][0])
        text = Idefics3Processor.replace_image_token(SimpleNamespace(image_seq_len=9, **names), given, 0)
        assert (picture.layout.text, picture.layout.num_tokens) == (text, text.count("<image>"))


def test_gemma3(processor_of):
    theirs = Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
    ours = processor_of("gemma3", theirs, mm_tokens_per_image=2)
    for image in IMAGES:
        picture = Picture.of(image, ours)
        np.testing.assert_array_equal(channels_first(picture), theirs([image], **RAW)["pixel_values"])
        assert picture.layout.text == f"\n\n<start_of_image>{'<image_soft_token>' * 2}<end_of_image>\n\n"


def test_gemma4(processor_of):
    theirs = Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    ours = processor_of("gemma4", theirs)
    names = dict(zip(("image_token", "boi_token", "eoi_token"), seeing.TOKENS["gemma4"], strict=True))
    for image in IMAGES:
        picture, given = Picture.of(image, ours), theirs([image], **RAW)
        patches = theirs(list(channels_first(picture)), do_resize=False, **RAW)
        for key in ("pixel_values", "image_position_ids"):
            np.testing.assert_array_equal(patches[key], given[key])
        assert picture.layout.text == Gemma4Processor.replace_image_token(SimpleNamespace(**names), given, 0)


def test_mistral3(processor_of):
    theirs = pixtral.PixtralImageProcessorPil(patch_size=4, size={"longest_edge": 56})
    ours = processor_of("mistral3", theirs, {"patch_size": 4})
    for image in IMAGES[:-1]:  # transformers scales the last one to no rows at all
        given = theirs([image], patch_size=8, **RAW)  # as `PixtralProcessor` calls it
        np.testing.assert_array_equal(channels_first(Picture.of(image, ours)), given["pixel_values"])
    assert ours.layout(ImageSize(300, 2)).resizes == ((56, 8),)
    picture = Picture.of(seeing.noise(24, 16), ours)
    assert picture.layout.text == "[IMG][IMG][IMG][IMG_BREAK][IMG][IMG][IMG][IMG_END]"
    assert locate([picture], [1, 9, 9, 9, 3, 9, 9, 9, 4], 9)[0].runs == ((1, 4), (5, 8))


@pytest.mark.parametrize(
    "bounds", [{"size": {"shortest_edge": 256, "longest_edge": 2400}}, {"max_pixels": 9000}]
)
def test_qwen3_5(processor_of, bounds):
    theirs = Qwen2VLImageProcessorPil(patch_size=4, **bounds)
    ours = processor_of("qwen3_5", theirs)
    for image in IMAGES:
        picture, given = Picture.of(image, ours), theirs([image], **RAW)
        patches = theirs(list(channels_first(picture)), do_resize=False, **RAW)
        for key in ("pixel_values", "image_grid_thw"):
            np.testing.assert_array_equal(patches[key], given[key])
        assert picture.layout.text == "<|image_pad|>" * (given["image_grid_thw"].prod() // 4)


def test_sizes_round_as_in_transformers_with_the_published_settings(processor_of):
    smolvlm = Idefics3ImageProcessorPil(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    smolvlm.resize = lambda image, size, resample: (size.height, size.width)
    idefics3 = processor_of(
        "idefics3", Idefics3ImageProcessorPil(size=smolvlm.size, max_image_size={"longest_edge": 512})
    )
    gemma4 = processor_of("gemma4", Gemma4ImageProcessorPil())
    mistral3 = processor_of(
        "mistral3", pixtral.PixtralImageProcessorPil(size={"longest_edge": 1540}), {"patch_size": 14}
    )
    areas = {"shortest_edge": 2**16, "longest_edge": 2**24}
    qwen = processor_of("qwen3_5", Qwen2VLImageProcessorPil(patch_size=16, size=areas))
    for size in SIZES:
        blank = np.broadcast_to(0, (3, size.height, size.width))
        scaled = np.broadcast_to(0, get_resize_output_image_size(blank, 2048))
        expected = {
            idefics3: smolvlm.resize_for_vision_encoder(scaled, 512),
            gemma4: get_aspect_ratio_preserving_size(size.height, size.width, 16, 280 * 9, 3),
            mistral3: pixtral.get_resize_output_image_size(blank, 1540, 28, "channels_first"),
            qwen: smart_resize(size.height, size.width, 32, 2**16, MAX_PATCHES * 16**2),
        }
        assert {ours: ours.layout(size).resizes[-1][::-1] for ours in expected} == expected


def test_the_processors_settings_are_checked_and_enter_the_fingerprint(tmp_path):
    def load(**flags):
        return load_model(tmp_path, "m", GatewaySettings(**flags))

    seeing.write(tmp_path, "qwen3_5", {"patch_size": 16})
    smaller = load(mm_processor_kwargs={"max_pixels": 4096})
    assert smaller.vision.processor.layout(ImageSize(900, 900)).num_tokens == 4
    assert smaller.digest != load().digest == load(allowed_media_domains=("a.test",)).digest
    assert load(limit_mm_per_prompt=0).vision is load(language_model_only=True).vision is None
    for wrong, message in [({"fps": 2}, "cannot set fps"), ({"max_pixels": "many"}, r"\$\.max_pixels")]:
        with pytest.raises(StartupError, match=message):
            load(mm_processor_kwargs=wrong)
    (tmp_path / "preprocessor_config.json").unlink()
    assert load().vision is None
