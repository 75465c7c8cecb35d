"""Decodes image files as cameras, phones and screenshot tools save them, into upright RGB."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from PIL import Image, ImageOps, UnidentifiedImageError

from baton_gateway.errors import quoted
from baton_gateway.images.layout import ImageSize
from baton_gateway.limits import MAX_ASPECT_RATIO, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_JPEG_SCANS
from baton_gateway.notices import warn_once
from baton_wire.images import ImageError

# No other decoder of Pillow's ever sees a client's bytes. Some of them start programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8", b"RIFF", b"GIF8")
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
# What people send by mistake, by bytes near the start of the file.
_OTHER_FORMATS = {
    b"ftypavif": "an AVIF image", b"ftyphei": "a HEIC photo", b"ftypmif1": "a HEIC photo", b"ftyp": "a video",
    b"%PDF": "a PDF", b"<svg": "an SVG drawing", b"<html": "a web page", b"<!DOCTYPE": "a web page",
    b"II*\0": "a TIFF image", b"MM\0*": "a TIFF image", b"BM": "a BMP image",
}  # fmt: skip


def check_file_size(num_bytes: int) -> None:
    if num_bytes > MAX_IMAGE_BYTES:
        raise ImageError(f"The file is larger than {MAX_IMAGE_BYTES >> 20} MiB. Make the image smaller.")


def check_size(size: ImageSize) -> ImageSize:
    described = f"The image is {size.width:,} x {size.height:,} pixels"
    if not 0 < size.area <= MAX_IMAGE_PIXELS:
        raise ImageError(f"{described}, but it may have from 1 to {MAX_IMAGE_PIXELS:,}. Resize it.")
    if max(size) > MAX_ASPECT_RATIO * min(size):
        raise ImageError(
            f"{described}, but one side may be at most {MAX_ASPECT_RATIO} times the other. Crop it."
        )
    return size


@contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise ImageError(f"The image has more than {MAX_IMAGE_PIXELS:,} pixels. Resize it.") from None
    except (ImageError, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise whatever a wrong byte leads to
        cause = "its header is not valid" if isinstance(error, UnidentifiedImageError) else str(error)
        raise ImageError(f"The file is damaged or cut short ({cause[:120]}). Save it again.") from None


def _check_scans(jpeg: bytes) -> None:
    if jpeg.count(_START_OF_SCAN) > MAX_JPEG_SCANS:
        raise ImageError(f"The JPEG has more than {MAX_JPEG_SCANS} scans. Save it again.")
    if jpeg.find(_END_OF_IMAGE, jpeg.find(_START_OF_SCAN)) < 0:
        raise EOFError("it has no end marker")


class ImageFile:
    """A file that has passed every check which needs no decoding."""

    def __init__(self, data: bytes):
        check_file_size(len(data))
        if not data.startswith(_SIGNATURES):
            kind = next((name for mark, name in _OTHER_FORMATS.items() if mark in data[:256]), None)
            found = f"is {kind}" if kind else f"begins with {quoted(data[:12].decode('latin-1'))}"
            advice = "but Baton reads PNG, JPEG, WebP and GIF. Send one of those."
            raise ImageError(f"The file {found if data else 'is empty'}, {advice}")
        self._data = data
        with refusing_damage(), self._open() as header:
            self.size = check_size(ImageSize(*header.size))  # as stored, which may be on its side
            # Pillow keeps 4 bytes for a pixel, and at most three copies. libwebp has two more of its own.
            self.decoding_bytes = self.size.area * (20 if header.format == "WEBP" else 12)
            if header.format in ("JPEG", "MPO"):
                _check_scans(data)
            header.verify()  # a PNG's checksums

    def _open(self) -> Image.Image:
        return Image.open(io.BytesIO(self._data), formats=_FORMATS)

    def decode(self) -> Image.Image:
        with refusing_damage():
            image = self._open()
            image.load()
            if image.format != "MPO" and getattr(image, "is_animated", False):  # a phone's MPO is one photo
                warn_once("An animated image was sent, and the model sees only its first frame.")
            return upright_rgb(image)


def upright_rgb(image: Image.Image) -> Image.Image:
    """Return an image as a viewer shows it on a white page. The given one may be changed."""
    with suppress(SyntaxError, struct.error):  # a viewer ignores metadata that it cannot read
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):
        image = _with_eight_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def _with_eight_bits(gray: Image.Image) -> Image.Image:
    """Keep each pixel's high byte, as Pillow does with colours. Its `convert` would clip gray at 255."""
    levels = [level >> 8 for level in range(2**16)]
    if isinstance(transparent := gray.info.get("transparency"), int):
        levels[transparent] = 255
    result = gray.convert("I").point(levels, "L")
    result.info.pop("transparency", None)
    return result
