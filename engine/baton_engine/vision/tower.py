"""Loads a checkpoint's vision tower on a back end, and encodes images with it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from baton_config.settings import StartupError
from baton_engine.checkpoint import tensor_files
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.weights import Tensors
from baton_engine.models.module import Module
from baton_engine.settings import EngineSettings
from baton_engine.vision import checkpoint
from baton_engine.vision.blocks import vision_config
from baton_engine.vision.patches import CHANNELS, ImageError, Pixels, PixelScale
from baton_engine.vision.registry import FAMILIES
from baton_kernels.backend import BackendError
from baton_kernels.build import build_encoder
from baton_kernels.encoder import EncoderBlueprint, EncoderInputs
from baton_kernels.graph import Graph
from baton_kernels.weights import Dtype, Floats

_MAX_IMAGES = 16  # in a step. On a GPU, every step pays a little for each that it could hold


@dataclass(frozen=True)
class TowerSpec:
    """Everything that a checkpoint determines about an image's embeddings."""

    config: Config
    scale: PixelScale
    graph: Graph  # with the weights as the checkpoint stores them

    @classmethod
    def trace(cls, config: Config, scale: PixelScale, tensors: Tensors) -> Self:
        embeddings = FAMILIES[config.get("model_type")].architecture.forward(Module(config, tensors))
        return cls(config, scale, Graph({"embeddings": embeddings}))

    @classmethod
    def read(cls, folder: Path, settings: EngineSettings, files: ExitStack) -> Self:
        """Trace a checkpoint's tower. Its weights can be read until `files` is closed."""
        config = checkpoint.read_config(folder, settings.hf_overrides or {}, settings.cache_folder)
        scale = checkpoint.read_pixel_scale(folder, config)
        stored = tensor_files.open_all(folder, settings.cache_folder, files)
        tensors = checkpoint.TowerCheckpoint(folder, stored, config)
        spec = cls.trace(config, scale, tensors)
        tensors.check_all_read()
        return spec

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
        architecture = FAMILIES[self.config.get("model_type")].architecture
        sequences = [architecture.inputs(pixels, self.scale, self.config) for pixels in images]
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
        blueprint = EncoderBlueprint(
            graph=spec.graph.encoded(dtype, dtype),
            dtype=dtype,
            max_rows=max_patches,
            max_sequences=_MAX_IMAGES,
            folder=settings.cache_folder,
            threads=settings.threads,
            isa=None if settings.cpu_isa == "auto" else settings.cpu_isa,
            eager=settings.enforce_eager,
        )
        try:
            self._encoder = build_encoder(settings.backend, blueprint)
        except BackendError as error:
            raise StartupError(str(error)) from None
        except (OSError, MemoryError) as error:
            raise StartupError(
                f"Cannot allocate the vision tower's buffers for {max_patches:,} patches: {error}."
            ) from None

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
