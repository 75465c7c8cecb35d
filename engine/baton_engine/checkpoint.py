"""A checkpoint's tensors as weights, under the names of a text-only model. None is dropped in silence."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from baton_engine.config import Config
from baton_kernels.packed import Fp4
from baton_kernels.weights import BlockScaled, Source, Stored, Weight, quantized
from baton_wire.settings import StartupError

_TEXT_PART = re.compile(r"^(model\.)?language_model\.(model\.)?")
_NO_PART_OF_THE_TEXT = re.compile(
    r"""(model\.)?(vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio)\.
    | (v_head|score)\.                                     # a value or reward head that a trainer left
    | .*\.rotary_emb\.(original_)?(inv_freq|cos_cached|sin_cached)$
    | .*\.(k|v|q|kv|prob|input|activation)_scale$          # calibration for other servers' fp8 arithmetic
    """,
    re.VERBOSE,
)


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        """Of three or more axes, the first two become one: the matrices lie one below the other."""

    def ignore(self, prefix: str) -> None: ...


def _stacked(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0] * shape[1], *shape[2:]) if len(shape) > 2 else shape


class Placeholders:
    """Whatever is asked for, without content. They give a graph's sizes before any weight is downloaded."""

    def __contains__(self, name: str) -> bool:
        return False

    def weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        return Weight(Stored("F32", _stacked(shape), Source(lambda _, size: bytes(size), lambda: name)))

    def ignore(self, prefix: str) -> None:
        """There is nothing to ignore."""


def check_quantization(config: Config) -> tuple[int, int] | None:
    """Returns the rows and columns that share a scale, if the weights are fp8 with more than one."""
    match config.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if (
            min(rows, columns) > 0
        ):
            return rows, columns
        case None | {"quant_method": "mxfp4"}:
            return None
        case {"quant_method": "fp8", **rest} if rest.get("weight_block_size") is None:
            return None
        case quantization:
            method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
            raise StartupError(
                f"This checkpoint is quantized with {method!r}. Baton loads float32, bfloat16, float16, "
                "block-scaled fp8 and MXFP4 weights: use the model that this one was made from."
            )


class Checkpoint:
    def __init__(self, folder: Path, tensors: Mapping[str, Stored], config: Config) -> None:
        self._folder = folder
        self._scale_block = check_quantization(config)
        self._stored_names = {
            _TEXT_PART.sub("model.", name).replace("model.lm_head.", "lm_head."): name for name in tensors
        }
        self._tensors = {name: tensors[stored] for name, stored in self._stored_names.items()}
        self._unread = {name for name in self._tensors if not _NO_PART_OF_THE_TEXT.match(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        if f"{name}_blocks" in self._tensors and shape[-1] % 32 == 0:
            groups = *shape[:-1], shape[-1] // 32
            codes = self._take(f"{name}_blocks", (*groups, 16), ("U8",))
            return quantized(Fp4(codes, self._take(f"{name}_scales", groups, ("U8",))))
        if f"{name}_scale_inv" in self._tensors and len(shape) == 2:
            block = self._scale_block or (shape[0], shape[1])
            grid = tuple(-(-size // step) for size, step in zip(shape, block, strict=True))
            codes = self._take(name, shape, ("F8_E4M3",))
            return Weight(BlockScaled(codes, self._take(f"{name}_scale_inv", grid), block))
        return Weight(self._take(name, shape))

    def _take(
        self, name: str, shape: tuple[int, ...], types: tuple[str, ...] = ("F32", "BF16", "F16")
    ) -> Stored:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise StartupError(
                f"The weights in {self._folder} lack {name}, which the model's config calls for."
            )
        if tensor.shape != shape and not math.prod(tensor.shape) == math.prod(shape) == 1:
            raise StartupError(
                f"{name} has the shape {tensor.shape}, but the model's config calls for {shape}."
            )
        if tensor.dtype not in types:
            way_out = "its scales are missing" if tensor.dtype == "F8_E4M3" else "use unquantized weights"
            raise StartupError(
                f"{name} is {tensor.dtype}, but Baton needs {' or '.join(types)} there: {way_out}."
            )
        self._unread.discard(name)
        return replace(tensor, shape=_stacked(shape))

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
