"""Serves a checkpoint's tensors under a text-only model's names, and refuses any that is left unused."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from baton_config.settings import StartupError
from baton_engine.checkpoint import quantization
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.open_file import blank_source
from baton_engine.checkpoint.quantized_tensors import FLOATS, find_quantized
from baton_kernels.weights import BlockScaled, Source, Stored, Weight

_TEXT_PREFIX = re.compile(
    r"^((model\.)?language_model\.(model\.)?|model\.text_model\.|backbone\.|(?=(embed_tokens|layers|norm)\.))"
)
EMBEDDINGS = ("model.embed_tokens.weight", "model.embeddings.weight")
_TEXT_PREFIXES = (
    "model.",
    "model.language_model.",
    "language_model.model.",
    "model.text_model.",
    "backbone.",
)
_IGNORED_TENSORS = re.compile(
    r"""(model\.)?(vision_tower|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio)\.
    | model\.(vision_model|connector)\.                    # Idefics3's tower
    | mtp\.                                                # a multi-token prediction head
    | (v_head|score)\.                                     # a value or reward head that a trainer left
    | .*\.rotary_emb\.(original_)?(inv_freq|cos_cached|sin_cached)$
    | .*\.(k|v|q|kv|prob|input|input_global|activation)_scale$  # other servers' calibration scales
    """,
    re.VERBOSE,
)


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        """Return a weight. With three or more axes, the first two are merged into the rows."""

    def ignore(self, prefix: str) -> None: ...


class TracedTensors:
    """Passes a model's tensors on to its `forward`, and notes which weight each name stood for."""

    def __init__(self, tensors: Tensors) -> None:
        self.weights: dict[str, Weight] = {}
        self._tensors = tensors
        self._ignored_prefixes: tuple[str, ...] = ()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        self.weights[name] = self._tensors.weight(name, shape)
        return self.weights[name]

    def ignore(self, prefix: str) -> None:
        self._ignored_prefixes += (prefix,)
        self._tensors.ignore(prefix)

    def is_ignored(self, name: str) -> bool:
        """Whether no answer depends on a tensor of this name, as on one of a vision tower."""
        return name.startswith(self._ignored_prefixes) or bool(_IGNORED_TENSORS.match(name))


def text_model_name(stored: str) -> str:
    """Return the name that a tensor has in a text-only model, whatever wraps that model in the checkpoint."""
    return re.sub(r"model\.(?=lm_head\b)", "", _TEXT_PREFIX.sub("model.", stored))


def _stacked(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0] * shape[1], *shape[2:]) if len(shape) > 2 else shape


class Placeholders:
    """Weights of any name and shape, without content. They size a graph before any download."""

    def __init__(self, scheme: quantization.Scheme) -> None:
        self._scheme = scheme
        self._sources: dict[str, Source] = {}  # so that a tied weight counts once

    def __contains__(self, name: str) -> bool:
        return False

    def weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        source = self._sources.setdefault(name, blank_source(name))
        stored = Stored("F32", _stacked(shape), source)
        if len(shape) == 1 or name.endswith("bias"):
            return Weight(stored)
        module = name.removesuffix(".weight")
        spellings = {re.sub(r"^model\.", prefix, module) for prefix in _TEXT_PREFIXES}
        expected = self._scheme.expected_format(spellings)
        if expected == "fp8":
            return Weight(BlockScaled(stored, stored, (1, shape[-1])) if len(shape) == 2 else stored)
        return Weight(stored, expected)

    def ignore(self, prefix: str) -> None:
        """Do nothing, since no placeholder can be left unused."""


class Checkpoint:
    """A model's tensors by name: raw ones from safetensors, or finished weights from a GGUF file."""

    def __init__(
        self,
        folder: Path | str,
        tensors: Mapping[str, Stored | Weight],
        config: Config,
        *,
        has_values: bool = True,
    ) -> None:
        """Without `has_values`, only the tensors' names, types and shapes are known, and are checked."""
        self.has_values = has_values
        self._folder = folder
        self._is_tied = config.flag("tie_word_embeddings")
        self._scheme = quantization.read_scheme(config)
        self._stored_names: dict[str, str] = {}
        for stored in tensors:
            name = text_model_name(stored)
            if (other := self._stored_names.setdefault(name, stored)) != stored:
                raise StartupError(
                    f"The weights in {folder} have both {other} and {stored}, which are two names for one "
                    "tensor. Remove one."
                )
        self._tensors = {name: tensors[stored] for name, stored in self._stored_names.items()}
        self._unread = {name for name in self._tensors if not _IGNORED_TENSORS.match(name)}
        for extra in range(config.get("num_nextn_predict_layers", 0)):  # multi-token prediction heads
            self.ignore(f"model.layers.{config.layers + extra}.")

    def __contains__(self, name: str) -> bool:
        """Whether the checkpoint has a tensor, also under the names that quantized formats give it."""
        spellings = name, f"{name}_packed", name.removesuffix("weight") + "qweight"
        return any(spelling in self._tensors for spelling in spellings)

    def weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        if name in EMBEDDINGS and self._is_tied and name not in self and "lm_head.weight" in self:
            name = "lm_head.weight"  # `safetensors.torch.save_model` keeps only this one of the two names
        if isinstance(ready := self._tensors.get(name), Weight):
            self._mark_read(name, ready.shape, _stacked(shape))
            return ready
        return find_quantized(self, self._scheme, name, shape) or Weight(self.take(name, shape))

    def peek(self, name: str) -> Stored:
        if not isinstance(tensor := self._tensors.get(name), Stored):
            raise StartupError(
                f"The weights in {self._folder} lack {name}, which the model's config calls for."
            )
        return tensor

    def take(self, name: str, shape: tuple[int, ...], types: tuple[str, ...] = FLOATS) -> Stored:
        """Return a tensor after checking its shape and type, and mark it as used."""
        tensor = self.peek(name)
        self._mark_read(name, tensor.shape, shape)
        if tensor.dtype not in types:
            way_out = "its scales are missing" if tensor.dtype == "F8_E4M3" else "use unquantized weights"
            raise StartupError(
                f"{name} is {tensor.dtype}, but Baton needs {' or '.join(types)} there: {way_out}."
            )
        return replace(tensor, shape=_stacked(shape))

    def _mark_read(self, name: str, stored: tuple[int, ...], shape: tuple[int, ...]) -> None:
        if stored != shape and not math.prod(stored) == math.prod(shape) == 1:
            raise StartupError(f"{name} has the shape {stored}, but the model's config calls for {shape}.")
        self._unread.discard(name)

    def ignore(self, prefix: str) -> None:
        self._unread = {name for name in self._unread if not name.startswith(prefix)}

    def ignore_layers_from(self, first: int) -> None:
        for layer in set(re.findall(r"^model\.layers\.(\d+)\.", "\n".join(self._unread), re.MULTILINE)):
            if int(layer) >= first:
                self.ignore(f"model.layers.{layer}.")

    def check_all_read(self) -> None:
        if unread := sorted(self._stored_names[name] for name in self._unread):
            more = f" and {len(unread) - 3:,} more" if len(unread) > 3 else ""
            raise StartupError(
                f"The weights in {self._folder} have {', '.join(unread[:3])}{more}, for which the model's "
                "config has no place. Without them the answers could be wrong. Check config.json."
            )
