"""Parses a quantization_config: fp8, MXFP4, NVFP4, AWQ, GPTQ, AutoRound and compressed-tensors.

A format that Baton cannot represent exactly is refused by name.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Literal, NoReturn

from baton_config.settings import StartupError
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.module_names import ModuleNames
from baton_kernels import ggml
from baton_kernels.groups import E2M1, Grouping

_COMPRESSED_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mixed-precision", "dense",
)  # fmt: skip
_IN_LAYERS = ModuleNames(["layers"])
_UNQUANTIZED_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")

Format = Grouping | Literal["fp8"] | None  # how a matrix is stored; None stands for plain floats
Rule = tuple[ModuleNames, Format]

_MODELOPT_FORMATS = MappingProxyType[str, Format](
    dict.fromkeys(("nvfp4", "w4a16_nvfp4"), Grouping(E2M1, 16, "float16"))
    | dict.fromkeys(("fp8", "fp8_per_channel_per_token"), "fp8")
)
# Each packing_format's layout, and what it has subtracted from the zero points. The first is the default.
_AUTO_ROUND_LAYOUTS = MappingProxyType[str, tuple[Literal["awq", "gptq"], int]]({
    "auto_round:auto_gptq": ("gptq", 1), "auto_round:gptq": ("gptq", 1), "auto": ("gptq", 1),
    "auto_round": ("gptq", 0), "auto_round:gptqmodel": ("gptq", 0),
    "auto_round:auto_awq": ("awq", 0), "auto_round:awq": ("awq", 0),
})  # fmt: skip


@dataclass(frozen=True)
class Scheme:
    """A parsed quantization_config. Formats may be mixed, so each matrix's own tensors decide the rest."""

    method: str = "none"
    rules: tuple[Rule, ...] = ()  # only for estimating sizes. The first rule that matches a module applies
    block: tuple[int, int] | None = None  # the rows and columns of fp8 that share a scale
    layout: Literal["awq", "gptq"] | None = None  # of the tensors named `qweight`
    zero_point_bias: int = 0

    @property
    def stays_quantized(self) -> bool:
        """Whether any matrix keeps the checkpoint's grouped format at run time. fp8 can be dequantized."""
        return any(isinstance(stored, Grouping) for _, stored in self.rules)

    def expected_format(self, names: Collection[str]) -> Format:
        """Return the format that the config gives a module, which it may list under any of `names`."""
        return next((kind for modules, kind in self.rules if any(name in modules for name in names)), None)


def refuse(what: str) -> NoReturn:
    raise StartupError(
        f"Baton cannot hold this checkpoint's weights exactly: {what}. "
        "Use another quantization of the model, or the model that it was made from."
    )


def _require(given: dict[str, Any], key: str, *supported: Any) -> Any:
    """Return a key's value, or refuse one that is not `supported`. The first is the default."""
    value = supported[0] if given.get(key) is None else given[key]
    if (value := value.lower() if isinstance(value, str) else value) not in supported:
        refuse(f"its quantization_config has {key} {value!r}, and not {' or '.join(map(repr, supported))}")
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
    refuse(f"its blocks of fp8 have the size {size!r}")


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
        case {"quant_method": "fp8" | "fbgemm_fp8"}:
            return Scheme("fp8", ((_IN_LAYERS, "fp8"),), _fp8_block(given.get("weight_block_size")))
        case {"quant_method": "mxfp4"}:
            return Scheme("mxfp4", ((ModuleNames(["experts"]), Grouping(E2M1, 32, "bfloat16")),))
        case {"quant_method": "modelopt"} | {"quant_algo": _}:
            return _parse_modelopt(given)
        case {"quant_method": "auto-round" | "auto_round" | "intel/auto-round"}:
            return _parse_auto_round(given)
        case {"quant_method": "awq"}:
            for key in ("version", "format"):
                _require(given, key, "gemm")
            grouping = _int_grouping(_require(given, "bits", 4), given.get("group_size"), symmetric=False)
            return Scheme("awq", ((_IN_LAYERS, grouping),), layout="awq")
        case {"quant_method": "gptq"}:
            if given.get("desc_act") and given.get("group_size") != -1 and not given.get("static_groups"):
                refuse("with desc_act, the inputs of a group do not lie together")
            stored = {_require(given, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")}
            bias = 0 if "gptq_v2" in stored else 1
            grouping = _int_grouping(_require(given, "bits", 4, 8), given.get("group_size"), given.get("sym"))
            listed = given.get("modules_in_block_to_quantize")
            modules = ModuleNames(_flatten(listed)) if listed else _IN_LAYERS
            return Scheme("gptq", ((modules, grouping),), layout="gptq", zero_point_bias=bias)
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            return _parse_compressed(given, list(groups.values()))
    method = given.get("quant_method") if isinstance(given, dict) else given
    refuse(
        f"they are quantized with {method!r}, "
        "and Baton reads fp8, MXFP4, NVFP4, AWQ, GPTQ, AutoRound and compressed-tensors"
    )


def _parse_modelopt(given: dict[str, Any]) -> Scheme:
    algorithm = _require(given, "quant_algo", *_MODELOPT_FORMATS, "mixed_precision")
    if algorithm != "mixed_precision":
        return Scheme("modelopt", ((_IN_LAYERS, _MODELOPT_FORMATS[algorithm]),))
    modules = defaultdict[Format, list[str]](list)
    for module, own in _by_module(given, "quantized_layers").items():
        modules[_MODELOPT_FORMATS[_require(own, "quant_algo", *_MODELOPT_FORMATS)]].append(module)
    rules = tuple((ModuleNames(names), stored) for stored, names in modules.items())
    return Scheme("modelopt", rules or ((_IN_LAYERS, _MODELOPT_FORMATS["nvfp4"]),))


def _parse_auto_round(given: dict[str, Any]) -> Scheme:
    """AutoRound writes GPTQ's or AWQ's tensors. `extra_config` gives some modules other widths."""
    for key in given:
        if key.endswith(("rotation_config", "hadamard_config", "spinquant_config")):
            _require(given, key, {})
    if "awq" in str(given.get("backend")):  # older versions have no packing_format
        given = {"packing_format": "auto_round:auto_awq"} | given
    layout, bias = _AUTO_ROUND_LAYOUTS[_require(given, "packing_format", *_AUTO_ROUND_LAYOUTS)]

    def stored_as(own: dict[str, Any]) -> Format:
        if own.get("bits") in (16, 32):
            return None
        _require(own, "data_type", "int", "int_sym", "int_asym")
        bits = _require(own, "bits", 4) if layout == "awq" else _require(own, "bits", 4, 8)
        return _int_grouping(bits, own.get("group_size"), own.get("sym"))

    modules = defaultdict[Format, list[str]](list)
    for module, own in _by_module(given, "extra_config").items():
        modules[stored_as(given | own)].append(f"re:{module}" if "*" in module else module)
    rules = [(ModuleNames(names), stored) for stored, names in modules.items()]
    return Scheme("auto-round", (*rules, (_IN_LAYERS, stored_as(given))), layout=layout, zero_point_bias=bias)


def _by_module(given: dict[str, Any], key: str) -> dict[str, dict[str, Any]]:
    listed = given.get(key) or {}
    if not isinstance(listed, dict) or not all(isinstance(own, dict) for own in listed.values()):
        refuse(f"the {key} of its quantization_config does not map modules to their settings")
    return listed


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
