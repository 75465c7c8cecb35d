"""Loads a checkpoint's vision tower on a back end, and encodes images with it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from math import isqrt, prod
from pathlib import Path
from typing import Self

import numpy as np

from baton_engine.checkpoint import quantization
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.weights import Placeholders, Tensors
from baton_engine.loading.encoders import start_encoder
from baton_engine.models.module import Module
from baton_engine.settings import EngineSettings
from baton_engine.vision import checkpoint
from baton_engine.vision.blocks import vision_config
from baton_engine.vision.patches import Pixels, PixelScale
from baton_engine.vision.registry import FAMILIES, TowerFamily
from baton_kernels.encoder import EncoderInputs
from baton_kernels.graph import Graph
from baton_kernels.weights import Dtype, Floats
from baton_wire import metadata
from baton_wire.images import CHANNELS, MAX_PATCHES, Image, ImageError, ImageFormat

logger = logging.getLogger(__name__)

CACHE_BYTES = 256 << 20  # of host memory, for the embeddings that an engine keeps
_MAX_IMAGES = 16  # in a step. On a GPU, every step pays a little for each that it could hold


@dataclass(frozen=True)
class TowerSpec:
    """Everything that a checkpoint determines about an image's embeddings."""

    config: Config
    scale: PixelScale
    graph: Graph  # with the weights as the checkpoint stores them, or with placeholders
    max_soft_tokens: int | None = None  # Gemma 4's image processor gives an image up to this many tokens

    @classmethod
    def trace(cls, config: Config, scale: PixelScale, tensors: Tensors) -> Self:
        embeddings = FAMILIES[config.get("model_type")].architecture.forward(Module(config, tensors))
        return cls(config, scale, Graph({"embeddings": embeddings}))

    @classmethod
    def read(cls, folder: Path, settings: EngineSettings, files: ExitStack | None) -> Self:
        """Trace a checkpoint's tower, whose weights can be read until `files` is closed, or placeholders."""
        config = checkpoint.read_config(folder, settings.hf_overrides or {}, settings.cache_folder)
        processor = checkpoint.read_processor(folder, config)
        scale = PixelScale.of(processor)
        if files is None:
            spec = cls.trace(config, scale, Placeholders(quantization.read_scheme(Config({}))))
        else:
            tensors = checkpoint.open_tensors(folder, config, settings.cache_folder, files)
            spec = cls.trace(config, scale, tensors)
            tensors.check_all_read()
        has_choice = spec.family.max_tokens is not None
        return replace(spec, max_soft_tokens=processor.count("max_soft_tokens", 280)) if has_choice else spec

    @property
    def family(self) -> TowerFamily:
        return FAMILIES[self.config.get("model_type")]

    @cached_property
    def format(self) -> ImageFormat:
        vision, patches_per_token = vision_config(self.config), self.graph.pool_size
        assert patches_per_token
        token_id = self.config.get("image_token_id")
        side = vision.count("patch_size") * isqrt(patches_per_token)
        if self.family.has_fixed_size:
            size = vision.count("image_size")
            return ImageFormat(token_id, side, (size // side) ** 2, size)
        return ImageFormat(
            token_id, side, min(MAX_PATCHES // patches_per_token, self.family.max_tokens or MAX_PATCHES)
        )

    @property
    def max_patches(self) -> int:
        """The most that one image has."""
        return self.format.max_tokens * (self.graph.pool_size or 1)

    def encoded(self, dtype: Dtype, quantization: str) -> Graph:
        """Give each weight its runtime format. Even under int4, a tower goes no lower than int8."""
        return self.graph.encoded(dtype if quantization == "none" else "int8", dtype)

    def digest(self) -> str:
        rope = [astuple(table) for table in self.graph.rope_tables]
        return metadata.digest([self.graph.digest(), rope, self.scale])

    def embedding_bytes(self, image: Image) -> int:
        return 4 * prod(self.format.grid(image.height, image.width)) * self.graph.outputs["embeddings"].width

    def count_patches(self, pixels: Pixels) -> int:
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (CHANNELS,) or not pixels.size:
            raise ImageError(
                f"An image must be uint8 of the shape [height, width, 3], but this one is {pixels.dtype} of "
                f"the shape {list(pixels.shape)}."
            )
        size = vision_config(self.config).count("patch_size")
        return int(pixels.shape[0] // size * (pixels.shape[1] // size))

    def inputs(self, images: Sequence[Pixels]) -> EncoderInputs:
        """Lay the patches of these images end to end, as one step."""
        sequences = [self.family.architecture.inputs(pixels, self.scale, self.config) for pixels in images]
        if len(sequences) == 1:
            return sequences[0]
        lengths, ids, patches = zip(*sequences, strict=True)
        return EncoderInputs(np.concatenate(lengths), np.concatenate(ids, 1), np.concatenate(patches))


class VisionTower:
    """A vision tower on a device. An image's embeddings have the same bits whatever it is encoded with."""

    def __init__(self, spec: TowerSpec, settings: EngineSettings, dtype: Dtype, max_patches: int) -> None:
        """`settings` must name a back end. `max_patches` limits a step, and so the size of an image."""
        self._spec = spec
        self._max_patches = max_patches
        graph, advice = spec.encoded(dtype, settings.quantization), "Lower --kv-cache-memory."
        self._encoder = start_encoder(graph, dtype, settings, max_patches, _MAX_IMAGES, advice)

    @classmethod
    def load(cls, folder: Path, settings: EngineSettings, dtype: Dtype, max_patches: int) -> Self:
        with ExitStack() as files:
            return cls(TowerSpec.read(folder, settings, files), settings, dtype, max_patches)

    def encode(self, images: Sequence[Pixels]) -> list[Floats]:
        """Return each resized image's embeddings, [tokens, hidden size], from left to right and then down."""
        embeddings: list[Floats] = []
        for step in list(self._steps(images)):  # listed first, so that an image too large is refused at once
            inputs = self._spec.inputs(step)
            ends = [self._spec.graph.output_rows(end, 1) for end in inputs.lengths.cumsum().tolist()]
            # Copied, because a back end may reuse its buffer.
            embeddings += [rows.copy() for rows in np.split(self._encoder.encode(inputs), ends[:-1])]
        return embeddings

    def _steps(self, images: Sequence[Pixels]) -> Iterator[list[Pixels]]:
        """Pack whole images into steps, in their order."""
        step: list[Pixels] = []
        rows = 0
        for pixels in images:
            if (patches := self._spec.count_patches(pixels)) > self._max_patches:
                raise ImageError(
                    f"An image of {pixels.shape[1]} x {pixels.shape[0]} pixels has {patches:,} patches, but "
                    f"the vision tower takes {self._max_patches:,} in a step. Make the image smaller."
                )
            if rows + patches > self._max_patches or len(step) == _MAX_IMAGES:
                yield step
                step, rows = [], 0
            step.append(pixels)
            rows += patches
        if step:
            yield step


class LazyTower:
    """A model's tower, which is put on the device at the first image."""

    def __init__(self, spec: TowerSpec, files: ExitStack, settings: EngineSettings, dtype: Dtype) -> None:
        """`files` holds the weights open, so those that are loaded are those that the fingerprint names."""
        self.spec = spec
        self._files = files
        # Capturing CUDA graphs would halt the steps, and gains nothing for so many rows.
        self._settings = replace(settings, enforce_eager=True)
        self._dtype = dtype
        self._loaded: VisionTower | None = None

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    def encode(self, image: Image) -> Floats:
        if Image.of(image.height, image.width, image.pixels) != image:
            raise ImageError("An image's pixels do not match their digest. Send the request again.")
        if self._loaded is None:
            logger.info("Loading the vision tower")
            self._loaded = VisionTower(self.spec, self._settings, self._dtype, self.spec.max_patches)
            self._files.close()
        pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, CHANNELS)
        return self._loaded.encode([pixels])[0]

    def close(self) -> None:
        self._loaded = None
        self._files.close()
