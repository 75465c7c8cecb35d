"""What a pooling model's folder and the settings determine: the graph, the dtype and the inputs' form."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from baton_config.model_files import read_object
from baton_config.settings import StartupError
from baton_engine.checkpoint import quantization, tensor_files
from baton_engine.checkpoint.config import Config, read_config
from baton_engine.checkpoint.pipeline import Classifier, Pipeline, Pooling
from baton_engine.checkpoint.weights import Checkpoint, Placeholders, Tensors
from baton_engine.models import encoders, rope
from baton_engine.models.encoders import blocks, decoders, pooling
from baton_engine.pooling import task
from baton_engine.pooling.task import TaskOptions
from baton_engine.settings import EngineSettings
from baton_kernels.graph import Graph
from baton_kernels.step import Ints
from baton_kernels.weights import Dtype, Floats, Stored, Weight
from baton_wire.identity import Identity

_OLD_NORM_NAMES = ((r"LayerNorm\.gamma$", "LayerNorm.weight"), (r"LayerNorm\.beta$", "LayerNorm.bias"))


class EncoderSequence(NamedTuple):
    """One checked sequence, as a step takes it."""

    ids: Ints  # [column, token]
    pooling_weights: Floats | None  # [token, mode], if the model's pooling needs any

    @property
    def length(self) -> int:
        return int(self.ids.shape[1])


@dataclass(frozen=True)
class EncoderSpec:
    config: Config
    pipeline: Pipeline
    dtype: Dtype
    max_length: int  # of a sequence, in tokens
    traced_graph: Graph  # with the weights as the checkpoint stores them, or with placeholders

    @classmethod
    def read(cls, folder: Path, settings: EngineSettings, options: TaskOptions) -> Self:
        """Read all of a model but its weights, and trace it over placeholders."""
        config = read_config(folder, settings.hf_overrides or {}, encoders.FAMILIES, settings.cache_folder)
        _check_settings(config, settings)
        pipeline = task.read_pipeline(folder, config, options)
        graph = encoders.trace(config, Placeholders(quantization.Scheme()), pipeline)
        if pipeline.is_cross_encoder and (width := graph.outputs["embeddings"].width) != 1:
            raise StartupError(f"This cross-encoder gives {width} scores for a pair, but Baton needs one.")
        # The configs that name no dtype date from when every checkpoint was float32.
        wanted_dtype = config.get("dtype", "float32") if settings.dtype == "auto" else settings.dtype
        dtype: Dtype = "float32" if wanted_dtype == "float32" else "bfloat16"
        return cls(config, pipeline, dtype, _max_length(folder, config, pipeline, settings), graph)

    def with_tensors(self, tensors: Tensors) -> Self:
        return replace(self, traced_graph=encoders.trace(self.config, tensors, self.pipeline))

    def with_files(self, folder: Path, settings: EngineSettings, files: ExitStack) -> Self:
        """Trace the model over its own weights, which can be read until `files` is closed."""
        return self.with_checkpoint(
            str(folder), lambda path: tensor_files.open_all(folder / path, settings.cache_folder, files)
        )

    def with_checkpoint(self, name: str, tensors_in: Callable[[str], Mapping[str, Stored | Weight]]) -> Self:
        """Trace the model over the tensors of each of its subfolders, and refuse any that is left unused."""
        tensors = _under_plain_names(tensors_in(""), _family(self.config).prefix, name)
        for path in self.pipeline.weight_folders:
            tensors |= {f"{path}.{key}": tensor for key, tensor in tensors_in(path).items()}
        checkpoint = Checkpoint(name, tensors, self.config)
        spec = self.with_tensors(checkpoint)
        for buffer in ("position_ids", "token_type_ids"):  # older versions of transformers saved these
            checkpoint.ignore(f"embeddings.{buffer}")
        checkpoint.check_all_read()
        return spec

    @property
    def task(self) -> str:
        return "rerank" if self.pipeline.is_cross_encoder else "embed"

    def identity(self, folder: Path) -> Identity:
        return replace(Identity.read(folder), task=self.task)

    @property
    def width(self) -> int:
        """The size of a sequence's result."""
        return self.traced_graph.outputs["embeddings"].width

    @cached_property
    def padding_position(self) -> int | None:
        return _family(self.config).padding_position(self.config)

    @cached_property
    def weighted_modes(self) -> list[str]:
        """The pooling modes that need a weight for each token."""
        head = self.pipeline.head
        if head == Classifier() and self.config.get("model_type") in encoders.DECODERS:
            head = Pooling((decoders.classifier_mode(self.config),))
        return pooling.weighted_modes(head) if isinstance(head, Pooling) else []

    @cached_property
    def _id_limits(self) -> tuple[int, int]:
        return self.config.vocabulary, self.config.count("type_vocab_size", 1)

    def check(
        self, tokens: Sequence[int], token_types: Sequence[int] | None = None, prompt_length: int = 0
    ) -> None:
        """Raise `ValueError` unless the model can run a sequence. Its prompt comes first in `tokens`."""
        vocabulary, num_types = self._id_limits
        if not 0 < len(tokens) <= self.max_length:
            raise ValueError(f"It has {len(tokens):,} tokens, but the model takes 1 to {self.max_length:,}.")
        if min(tokens) < 0 or max(tokens) >= vocabulary:
            token = next(token for token in tokens if not 0 <= token < vocabulary)
            raise ValueError(f"The token id {token} is not among the model's {vocabulary:,} tokens.")
        if token_types and num_types > 1 and (min(token_types) < 0 or max(token_types) >= num_types):
            raise ValueError(f"Its token types must be below the model's type_vocab_size, {num_types}.")
        if self.weighted_modes and self._num_unpooled_tokens(prompt_length) >= len(tokens):
            raise ValueError("It has no tokens after the model's prompt, so there is nothing to pool.")

    def sequence(
        self, tokens: Sequence[int], token_types: Sequence[int] | None = None, prompt_length: int = 0
    ) -> EncoderSequence:
        """Lay out for a step a sequence that `check` has passed."""
        ids = np.zeros((3, len(tokens)), np.int64)
        ids[blocks.TOKENS] = tokens
        ids[blocks.POSITIONS] = self._positions(ids[blocks.TOKENS])
        if token_types and self._id_limits[1] > 1:
            ids[blocks.TOKEN_TYPES] = token_types
        weights = self._pooling_weights(ids[blocks.TOKENS], prompt_length)
        return EncoderSequence(ids[: self.traced_graph.id_columns], weights)

    def _num_unpooled_tokens(self, prompt_length: int) -> int:
        head = self.pipeline.head
        return prompt_length if isinstance(head, Pooling) and not head.include_prompt else 0

    def _positions(self, tokens: Ints) -> Ints:
        if self.padding_position is None:
            return np.arange(len(tokens))
        is_counted = tokens != self.padding_position
        positions: Ints = self.padding_position + is_counted.cumsum() * is_counted
        return positions

    def _pooling_weights(self, tokens: Ints, prompt_length: int) -> Floats | None:
        if not self.weighted_modes:
            return None
        skipped, padding = self._num_unpooled_tokens(prompt_length), self.config.get("pad_token_id")
        columns = [pooling.token_weights(mode, tokens, skipped, padding) for mode in self.weighted_modes]
        return np.stack(columns, 1)


def _family(config: Config) -> encoders.EncoderFamily:
    return encoders.FAMILIES[config.get("model_type")]


def _check_settings(config: Config, settings: EngineSettings) -> None:
    if config.get("quantization_config") is not None:
        raise StartupError(
            "Baton cannot embed or score with weights that come quantized. Use the model that they were "
            "made from, with --quantization int8."
        )
    if settings.quantization == "int4":
        raise StartupError("An embedder or a reranker cannot run in int4. Use --quantization int8.")
    if settings.tensor_parallel_size > 1:
        raise StartupError("An embedder or a reranker runs on one rank. Leave out --tensor-parallel-size.")


def _max_length(folder: Path, config: Config, pipeline: Pipeline, settings: EngineSettings) -> int:
    """Return the length that the model was published for. `--max-model-len` may go up to its positions."""
    positions = rope.regimes(config, settings.rope_policy).positions
    if (padding := _family(config).padding_position(config)) is not None:
        positions -= padding + 1
    if (wanted := settings.max_model_len) is not None and wanted > positions:
        raise StartupError(f"--max-model-len is {wanted:,}, but this model allows {positions:,}. Lower it.")
    of_tokenizer = read_object(folder / "tokenizer_config.json").get("model_max_length")
    limits = wanted, pipeline.text.max_length, of_tokenizer, positions
    return int(
        min(positions, next(limit for limit in limits if isinstance(limit, int | float) and limit > 0))
    )


def _under_plain_names(
    tensors: Mapping[str, Stored | Weight], prefix: str, model: str
) -> dict[str, Stored | Weight]:
    """Name the tensors as a checkpoint without a head does today."""
    stored_names: dict[str, str] = {}
    for stored in tensors:
        name = stored.removeprefix(prefix)
        for old, new in _OLD_NORM_NAMES:
            name = re.sub(old, new, name)
        if (other := stored_names.setdefault(name, stored)) != stored:
            raise StartupError(f"The weights in {model} have both {other} and {stored}. Remove one.")
    return {name: tensors[stored] for name, stored in stored_names.items()}
