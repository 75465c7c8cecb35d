"""Reads pre-quantized checkpoints: fp8, MXFP4, NVFP4, AWQ, GPTQ and compressed-tensors.

A format that Baton cannot represent exactly is refused by name.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from baton_config.settings import StartupError
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.module_names import ModuleNames
from baton_kernels import ggml
from baton_kernels.groups import E2M1, Grouping
from baton_kernels.packed import Fp4, Integers
from baton_kernels.weights import BlockScaled, Stored, Weight, quantized

FLOATS = ("F32", "BF16", "F16")
_COMPRESSED_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mixed-precision", "dense",
)  # fmt: skip
_IN_LAYERS = ModuleNames(["layers"])
_UNQUANTIZED_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")

Format = Grouping | Literal["fp8"] | None  # how a matrix is stored; None stands for plain floats
Rule = tuple[ModuleNames, Format]


class TensorStore(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def peek(self, name: str) -> Stored: ...

    def take(self, name: str, shape: tuple[int, ...], types: tuple[str, ...] = FLOATS) -> Stored: ...


@dataclass(frozen=True)
class Scheme:
    """A parsed quantization_config. Formats may be mixed, so each matrix's own tensors decide the rest."""

    method: str = "none"
    rules: tuple[Rule, ...] = ()  # only for estimating sizes. The first rule that matches a module applies
    block: tuple[int, int] | None = None  # the rows and columns of fp8 that share a scale
    zero_point_bias: int = 0

    @property
    def stays_quantized(self) -> bool:
        """Whether any matrix keeps the checkpoint's grouped format at run time. fp8 can be dequantized."""
        return any(isinstance(stored, Grouping) for _, stored in self.rules)

    def expected_format(self, names: Collection[str]) -> Format:
        """Return the format that the config gives a module, which it may list under any of `names`."""
        return next((kind for modules, kind in self.rules if any(name in modules for name in names)), None)


def _refuse(what: str) -> NoReturn:
    raise StartupError(
        f"Baton cannot hold this checkpoint's weights exactly: {what}. "
        "Use another quantization of the model, or the model that it was made from."
    )


def _require(given: dict[str, Any], key: str, *supported: Any) -> Any:
    """Return a key's value, or refuse one that is not `supported`. The first is the default."""
    value = supported[0] if given.get(key) is None else given[key]
    if (value := value.lower() if isinstance(value, str) else value) not in supported:
        _refuse(f"its quantization_config has {key} {value!r}, and not {' or '.join(map(repr, supported))}")
    return value


def _int_grouping(bits: int, group_size: object, symmetric: object) -> Grouping:
    size = 16 if isinstance(group_size, int) and group_size % 32 == 16 else 32
    if symmetric is False:
        return Grouping(tuple(range(1 << bits)), size, "float16", "zero_point")
    return Grouping(tuple(range(-(1 << bits) // 2, (1 << bits) // 2)), size, "float16")


def _flatten(value: object) -> list[object]:
    return [entry for item in value for entry in _flatten(item)] if isinstance(value, list) else [value]


def _fp8_block(size: object) -> tuple[int, int] | None:
    match size:
        case None:
            return None
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    _refuse(f"its blocks of fp8 have the size {size!r}")


def read_scheme(config: Config) -> Scheme:
    if (given := config.get("quantization_config")) is None:
        return Scheme()
    scheme = _parse_scheme(given)
    unquantized = _flatten([given.get(key) for key in _UNQUANTIZED_KEYS])
    if isinstance(dynamic := given.get("dynamic"), dict):  # GPTQModel marks skipped modules with `-:`
        unquantized += [f"re:{key[2:]}" for key in dynamic if key.startswith("-:")]
    return replace(scheme, rules=((ModuleNames(unquantized), None), *scheme.rules))


def _parse_scheme(given: Any) -> Scheme:
    match given:
        case {"quant_method": "gguf", "commonest_type": str(name)} if name in ggml.TYPES:
            return Scheme("gguf", ((ModuleNames(["*"]), ggml.TYPES[name][0]),))
        case {"quant_method": "fp8"}:
            return Scheme("fp8", ((_IN_LAYERS, "fp8"),), _fp8_block(given.get("weight_block_size")))
        case {"quant_method": "mxfp4"}:
            return Scheme("mxfp4", ((ModuleNames(["experts"]), Grouping(E2M1, 32, "bfloat16")),))
        case {"quant_method": "modelopt"} | {"quant_algo": _}:
            is_fp4 = _require(given, "quant_algo", "nvfp4", "fp8") == "nvfp4"
            return Scheme("modelopt", ((_IN_LAYERS, Grouping(E2M1, 16, "float16") if is_fp4 else "fp8"),))
        case {"quant_method": "awq"}:
            for key in ("version", "format"):
                _require(given, key, "gemm")
            grouping = _int_grouping(_require(given, "bits", 4), given.get("group_size"), symmetric=False)
            return Scheme("awq", ((_IN_LAYERS, grouping),))
        case {"quant_method": "gptq"}:
            if given.get("desc_act") and given.get("group_size") != -1 and not given.get("static_groups"):
                _refuse("with desc_act, the inputs of a group do not lie together")
            stored = {_require(given, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")}
            bias = 0 if "gptq_v2" in stored else 1
            grouping = _int_grouping(_require(given, "bits", 4, 8), given.get("group_size"), given.get("sym"))
            listed = given.get("modules_in_block_to_quantize")
            modules = ModuleNames(_flatten(listed)) if listed else _IN_LAYERS
            return Scheme("gptq", ((modules, grouping),), zero_point_bias=bias)
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            return _parse_compressed(given, list(groups.values()))
    method = given.get("quant_method") if isinstance(given, dict) else given
    _refuse(
        f"they are quantized with {method!r}, "
        "and Baton reads fp8, MXFP4, NVFP4, AWQ, GPTQ and compressed-tensors"
    )


def _parse_compressed(given: dict[str, Any], groups: list[Any]) -> Scheme:
    _require(given, "format", *_COMPRESSED_FORMATS)
    _require(given, "transform_config", {})
    _require(given.get("sparsity_config") or {}, "format", "dense")
    rules, block = list[Rule](), None
    for group in groups:
        if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict):
            continue
        _require(group, "format", *_COMPRESSED_FORMATS)
        _require(weights, "actorder", False, "weight", "static")
        grouping: Format = "fp8"
        size = weights.get("group_size")
        if _require(weights, "type", "int", "float") == "int":
            grouping = _int_grouping(_require(weights, "num_bits", 4, 8), size, weights.get("symmetric"))
        elif _require(weights, "num_bits", 8, 4) == 4:
            grouping = Grouping(E2M1, 32, "bfloat16") if size == 32 else Grouping(E2M1, 16, "float32")
        if "Linear" in (targets := _flatten(group.get("targets") or "Linear")):
            rules.append((_IN_LAYERS, grouping))
        else:  # a target by name wins over one by class
            rules.insert(0, (ModuleNames(targets), grouping))
        block = _fp8_block(weights.get("block_structure")) or block
    return Scheme("compressed-tensors", tuple(rules), block)


def find_quantized(store: TensorStore, scheme: Scheme, name: str, shape: tuple[int, ...]) -> Weight | None:
    """Return the weight `name` if the checkpoint stores it quantized, and otherwise None."""
    module = name.removesuffix("weight")
    if f"{name}_blocks" in store and shape[-1] % 32 == 0:
        groups = *shape[:-1], shape[-1] // 32
        codes = store.take(f"{name}_blocks", (*groups, 16), ("U8",))
        return quantized(Fp4(codes, store.take(f"{name}_scales", groups, ("U8",))))
    if len(shape) != 2:
        return None
    if f"{name}_scale_inv" in store:
        return _fp8(store, scheme, name, f"{name}_scale_inv", shape)
    if scheme.method in ("awq", "gptq") and f"{module}qweight" in store:
        return _awq_or_gptq(store, scheme, module, *shape)
    if scheme.method in ("compressed-tensors", "modelopt") and f"{name}_scale" in store:
        stored_as = f"{name}_packed" if f"{name}_packed" in store else name
        match store.peek(stored_as).dtype:
            case "F8_E4M3":
                return _fp8(store, scheme, name, f"{name}_scale", shape)
            case "U8":
                return _fp4(store, name, stored_as, *shape)
            case "I8" | "I32":
                return _compressed_integers(store, name, stored_as, *shape)
    return None


def _fp8(store: TensorStore, scheme: Scheme, name: str, scales: str, shape: tuple[int, ...]) -> Weight:
    block = (1, shape[1]) if store.peek(scales).shape == (shape[0], 1) else (shape[0], shape[1])
    block = scheme.block or block
    grid = tuple(-(-size // step) for size, step in zip(shape, block, strict=True))
    return Weight(BlockScaled(store.take(name, shape, ("F8_E4M3",)), store.take(scales, grid), block))


def _read_all(stored: Stored) -> NDArray[Any]:
    return stored.raw(range(stored.shape[0]))


def _fp4(store: TensorStore, name: str, stored_as: str, outputs: int, inputs: int) -> Weight:
    def scalar(suffix: str) -> float:
        return float(store.take(name + suffix, (1,)).read(range(1))[0])

    is_mx = store.peek(f"{name}_scale").dtype == "U8"
    if inputs % (size := 32 if is_mx else 16):
        _refuse(f"{name} has {inputs} inputs, which is no multiple of {size}")
    codes = store.take(stored_as, (outputs, inputs // 2), ("U8",))
    scales = store.take(f"{name}_scale", (outputs, inputs // size), ("U8", "F8_E4M3"))
    if is_mx:
        return quantized(Fp4(codes, scales))
    if stored_as == name:  # ModelOpt multiplies by the global scale, and compressed-tensors divides
        return quantized(Fp4(codes, scales, factor=scalar("_scale_2")))
    return quantized(Fp4(codes, scales, divisor=scalar("_global_scale")))


def _matrix_shape(store: TensorStore, name: str) -> tuple[int, int]:
    if len(shape := store.peek(name).shape) != 2 or not all(shape):
        _refuse(f"{name} has the shape {shape}")
    return shape[0], shape[1]


def _check_groups(store: TensorStore, g_idx: str, bits: int, inputs: int, groups: int) -> None:
    """Refuse groups that the kernels cannot run. `g_idx` names the optional map from input to group."""
    matrix = g_idx.rpartition(".")[0]
    if bits not in (4, 8):
        _refuse(f"{matrix} has codes of {bits} bits, and not 4 or 8")
    if inputs % (16 * groups):
        _refuse(f"{matrix} has groups of {inputs / groups:g} inputs, which is no multiple of 16")
    in_order = np.arange(inputs) * groups // inputs
    if g_idx in store and (_read_all(store.take(g_idx, (inputs,), ("I32",))) != in_order).any():
        _refuse(f"by {g_idx}, the inputs of a group do not lie together")


def _zero_points(stored: Stored, bits: int, bias: int = 0) -> Stored | None:
    """Return the zero points, or None if all are the middle code, as in a symmetric checkpoint."""
    middle = (1 << bits - 1) - bias
    if (_read_all(stored).view(np.uint8) == middle * (0x11 if bits == 4 else 1)).all():
        return None
    if bits == 8:
        _refuse("its 8-bit codes have zero points")
    return stored


def _awq_or_gptq(store: TensorStore, scheme: Scheme, module: str, outputs: int, inputs: int) -> Weight:
    layout: Literal["awq", "gptq"] = "awq" if scheme.method == "awq" else "gptq"
    bits = 4 if layout == "awq" else 32 * _matrix_shape(store, f"{module}qweight")[0] // inputs
    groups, bias = _matrix_shape(store, f"{module}scales")[0], scheme.zero_point_bias
    _check_groups(store, f"{module}g_idx", bits, inputs, groups)
    words = -(-outputs * bits // 32)
    stored = (inputs, words) if layout == "awq" else (inputs * bits // 32, outputs)
    codes = store.take(f"{module}qweight", stored, ("I32",))
    scales = store.take(f"{module}scales", (groups, outputs))
    points = _zero_points(store.take(f"{module}qzeros", (groups, words), ("I32",)), bits, bias)
    if f"{module}bias" in store and not _read_all(store.peek(f"{module}bias")).any():
        store.take(f"{module}bias", (outputs,))  # AutoGPTQ gives one of zeros to a matrix that had none
    return quantized(Integers(layout, bits, (outputs, inputs), codes, scales, points, bias))


def _compressed_integers(store: TensorStore, name: str, stored_as: str, outputs: int, inputs: int) -> Weight:
    is_packed, groups = store.peek(stored_as).dtype == "I32", _matrix_shape(store, f"{name}_scale")[1]
    bits = 32 * _matrix_shape(store, stored_as)[1] // inputs if is_packed else 8
    _check_groups(store, f"{name}_g_idx", bits, inputs, groups)
    codes = store.take(stored_as, (outputs, inputs * bits // 32 if is_packed else inputs), ("I32", "I8"))
    scales, points = store.take(f"{name}_scale", (outputs, groups)), None
    if f"{name}_shape" in store:
        store.take(f"{name}_shape", (2,), ("I64", "I32"))
    if f"{name}_zero_point" in store:
        if not is_packed:
            _refuse("its 8-bit codes have zero points")
        words = -(-outputs * bits // 32)
        points = _zero_points(store.take(f"{name}_zero_point", (words, groups), ("I32",)), bits)
    return quantized(
        Integers("rows" if is_packed else "signed", bits, (outputs, inputs), codes, scales, points)
    )
