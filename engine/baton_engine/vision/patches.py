"""Cuts a resized image into the patches that a vision tower begins with.

An image stays in bytes until here, which is a quarter of its size in floats. The host computes with single
IEEE operations, element by element, so every machine gets the same bits.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from baton_config.settings import StartupError
from baton_engine.checkpoint.config import Config
from baton_kernels.encoder import EncoderInputs
from baton_kernels.step import Ints
from baton_kernels.weights import Floats
from baton_wire.images import CHANNELS, ImageError

Pixels = NDArray[np.uint8]  # [height, width, 3] in RGB, as `np.asarray` gives for a PIL image


class PixelScale(NamedTuple):
    """An image processor's rescaling and normalization in one: a byte becomes `byte * factor + offset`."""

    factors: tuple[float, ...]  # one for each channel
    offsets: tuple[float, ...]

    @classmethod
    def of(cls, processor: Config) -> Self:
        rescale = processor.number("rescale_factor", 1 / 255) if processor.flag("do_rescale") else 1.0
        if not processor.flag("do_normalize"):
            return cls((rescale,) * CHANNELS, (0.0,) * CHANNELS)
        means, deviations = (_by_channel(processor, key) for key in ("image_mean", "image_std"))
        if 0 in deviations:
            raise StartupError("The model's image processor has a 0 in 'image_std', which it must divide by.")
        return cls(tuple((rescale / deviations).tolist()), tuple((-means / deviations).tolist()))


def _by_channel(processor: Config, key: str) -> NDArray[np.float64]:
    given = processor.get(key)
    values = given if isinstance(given, list) else [given] * CHANNELS
    if len(values) != CHANNELS or not all(isinstance(value, int | float) for value in values):
        raise StartupError(f"The model's image processor needs three numbers for {key!r}, but has {given!r}.")
    return np.array(values, np.float64)


class Patches(NamedTuple):
    values: Floats  # [patch, 3 * patch size ** 2]
    y: Ints  # each patch's row in the image's grid of patches
    x: Ints  # and its column

    def inputs(self, *ids: Ints) -> EncoderInputs:
        return EncoderInputs(np.array([len(self.values)]), np.stack(ids), self.values)


def cut(pixels: Pixels, scale: PixelScale, size: int, merge: int, *, channels_last: bool = False) -> Patches:
    """Cut an image into patches of `size` pixels a side, flattened as a convolution's weights are.

    The `merge` x `merge` patches that become one token are adjacent, which lets `Pool` merge them. Attention
    does not mind the order. The tokens, and the patches of each, go from left to right and then down.
    """
    height, width, _ = pixels.shape
    if height % (side := size * merge) or width % side:
        raise ImageError(
            f"The image is {width} x {height} pixels, but each side must be a multiple of {side}. "
            "Resize it as the model's image processor does."
        )

    def in_token_order(grid: NDArray[Any], *patch_shape: int) -> NDArray[Any]:
        return grid.reshape(height // side, merge, width // side, merge, *patch_shape).swapaxes(1, 2)

    grid = pixels.reshape(height // size, size, width // size, size, CHANNELS)
    grid = grid.transpose(0, 2, 1, 3, 4) if channels_last else grid.transpose(0, 2, 4, 1, 3)
    values = in_token_order(grid, *grid.shape[2:]).astype(np.float32, order="C")
    values = values.reshape(-1, CHANNELS * size**2)
    factors, offsets = ((np.tile if channels_last else np.repeat)(each, size**2) for each in scale)
    values *= factors.astype(np.float32)
    values += offsets.astype(np.float32)
    y, x = np.divmod(in_token_order(np.arange(len(values))).flatten(), width // size)
    return Patches(values, y, x)
