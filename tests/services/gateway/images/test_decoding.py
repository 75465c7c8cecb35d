"""Files as cameras and screenshot tools save them, and as they arrive damaged."""

import base64
import random
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageFile

from baton_gateway.images import decoding
from baton_gateway.images.sources import read_inline
from baton_wire.images import ImageError
from tests.services.gateway.images.seeing import noise, saved

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
ORIENTATION = 0x0112


def flag():
    """White, with a red top left corner and a blue top right one."""
    image = Image.new("RGB", (96, 64), WHITE)
    image.paste(RED, (0, 0, 32, 32))
    image.paste(BLUE, (64, 0, 96, 32))
    return image


def pixels(data):
    image = decoding.ImageFile(data).decode()
    assert image.mode == "RGB"
    return np.asarray(image)


def assert_is_flag(data):
    """Look at the middle of each square, which even a JPEG keeps."""
    assert pixels(data).shape == (64, 96, 3)
    np.testing.assert_allclose(pixels(data)[16::32, 16::32], [[RED, WHITE, BLUE], [WHITE] * 3], atol=4)


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png(width, height, depth=8, colour=2, rows=b""):
    header = chunk(b"IHDR", struct.pack(">2I5B", width, height, depth, colour, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("PNG", "P", {}),
        ("PNG", "RGBA", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "CMYK", {}),
        ("MPO", "RGB", {"save_all": True, "append_images": [noise(8, 8)]}),
        ("WEBP", "RGB", {"quality": 95}),
        ("WEBP", "RGB", {"lossless": True, "save_all": True, "append_images": [noise(96, 64)]}),
        ("GIF", "P", {"save_all": True, "append_images": [noise(96, 64)]}),
    ],
)
def test_every_format_gives_the_same_picture(kind, mode, options):
    assert_is_flag(saved(flag().convert(mode), kind, **options))
    assert_is_flag(saved(flag().convert(mode), kind, **options) + b"a phone's video follows the photo")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    turn = Image.Transpose
    stored_as = {2: turn.FLIP_LEFT_RIGHT, 3: turn.ROTATE_180, 6: turn.ROTATE_90, 8: turn.ROTATE_270}
    for orientation, stored in stored_as.items():
        (exif := Image.Exif())[ORIENTATION] = orientation
        assert_is_flag(saved(flag().transpose(stored), kind, exif=exif, quality=95))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\x09\0"])
def test_a_photo_whose_metadata_an_editor_broke_is_still_read(kind, exif):
    assert_is_flag(saved(flag(), kind, exif=exif, quality=95))


def test_transparency_is_put_on_white():
    cut_out = np.asarray(flag().convert("RGBA")).copy()
    cut_out[32:] = 0
    for kind in ("PNG", "GIF", "WEBP"):
        assert_is_flag(saved(Image.fromarray(cut_out), kind, lossless=True))
    assert_is_flag(saved(Image.fromarray(cut_out[..., :3]), transparency=(0, 0, 0)))
    assert_is_flag(saved(Image.fromarray(cut_out).quantize(4)))
    assert pixels(saved(Image.new("LA", (1, 1), (0, 51)))).tolist() == [[[204] * 3]]


def test_sixteen_bits_are_scaled_and_not_clipped():
    gray = Image.fromarray(np.array([[0, 0x40FF, 0x8000, 0xFFFF]], np.uint16))
    assert pixels(saved(gray))[0, :, 1].tolist() == [0, 64, 128, 255]
    assert pixels(saved(gray, transparency=0x8000))[0, :, 1].tolist() == [0, 64, 255, 255]
    assert pixels(png(1, 1, 16, 2, b"\0" + struct.pack(">3H", 0x40FF, 0x8000, 0))).tolist() == [
        [[64, 128, 0]]
    ]
    assert pixels(png(1, 1, 16, 4, b"\0" + struct.pack(">2H", 0x40FF, 0))).tolist() == [[list(WHITE)]]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"\0\0\0\x18ftypheic", "is a HEIC photo"),
        (lambda: b"%PDF-1.7", "is a PDF"),
        (lambda: saved(flag(), "TIFF"), "is a TIFF image"),
        (lambda: b"RIFF\0\0\0\0WAVEfmt ", "damaged"),
        (lambda: saved(flag())[:-30], "cut short"),
        (lambda: saved(flag()).replace(b"IDATx", b"IDATy"), "checksum"),
        (lambda: saved(flag(), "JPEG")[:-100], "cut short"),
        (lambda: saved(flag(), "WEBP")[:-10], "cut short"),
        (lambda: saved(flag(), "JPEG") + b"\xff\xda" * 500, "scans"),
        (lambda: png(10_000, 10_000), "10,000 x 10,000 pixels"),
        (lambda: png(60_000, 60_000), "more than 60,000,000 pixels"),
        (lambda: png(1, 201), "200 times"),
        (lambda: saved(flag()).ljust(2**25 + 1), "32 MiB"),
    ],
)
def test_a_bad_file_is_refused_before_it_is_decoded(make, message, monkeypatch):
    data = make()
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(ImageError, match=message):
        decoding.ImageFile(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_any_damage_gives_a_picture_or_a_refusal(kind):
    generator, whole, num_refused = random.Random(0), saved(noise(24, 16), kind), 0
    for _ in range(100):
        data = bytearray(whole[: generator.choice([len(whole), generator.randrange(12, len(whole))])])
        data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
        try:
            assert pixels(bytes(data)).size
        except ImageError:
            num_refused += 1
    assert num_refused > 30


def test_base64_is_read_as_tools_write_it():
    data = bytes(range(250, 256)) * 30 + b"!"
    plain, wrapped = base64.b64encode(data).decode(), base64.encodebytes(data).decode()
    for digits in (plain, plain.rstrip("="), wrapped.replace("\n", "\r\n"), quote(plain, safe="")):
        assert read_inline(digits) == read_inline(f" DATA:image/jpg;charset=utf-8;base64,{digits}") == data
    assert read_inline(base64.urlsafe_b64encode(data).decode()) == data
    for wrong in (f"data:image/png;base64,b'{plain}'", "data:image/svg+xml,<svg/>", "./photo.png"):
        with pytest.raises(ImageError, match="base64"):
            read_inline(wrong)
