"""Finds the codes and scales of a pre-quantized matrix among a checkpoint's tensors."""

import math
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from baton_engine.checkpoint.quantization import Scheme, refuse
from baton_kernels.packed import Fp4, Integers
from baton_kernels.weights import BlockScaled, Stored, Weight, quantized

FLOATS = ("F32", "BF16", "F16")


class TensorStore(Protocol):
    has_values: bool

    def __contains__(self, name: str) -> bool: ...

    def peek(self, name: str) -> Stored: ...

    def take(self, name: str, shape: tuple[int, ...], types: tuple[str, ...] = FLOATS) -> Stored: ...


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
    if scheme.layout and f"{module}qweight" in store:
        return _awq_or_gptq(store, scheme, module, *shape)
    if scheme.method in ("compressed-tensors", "modelopt", "fp8") and f"{name}_scale" in store:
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
    """A matrix has one scale, one for each row, or one for each of the config's blocks."""
    stored_shape = store.peek(scales).shape
    if math.prod(stored_shape) == 1:
        block = shape[0], shape[1]
    elif stored_shape in (shape[:1], (shape[0], 1)):
        block = 1, shape[1]
    elif scheme.block:
        block = scheme.block
    else:
        refuse(f"{scales} has the shape {stored_shape}, and the quantization_config has no block size")
    grid = tuple(-(-size // step) for size, step in zip(shape, block, strict=True))
    stored = replace(store.take(scales, shape[:1] if stored_shape == shape[:1] else grid), shape=grid)
    return Weight(BlockScaled(store.take(name, shape, ("F8_E4M3",)), stored, block))


def _read_all(stored: Stored) -> NDArray[Any]:
    return stored.raw(range(stored.shape[0]))


def _fp4(store: TensorStore, name: str, stored_as: str, outputs: int, inputs: int) -> Weight:
    def scalar(suffix: str) -> float:
        return float(store.take(name + suffix, (1,)).read(range(1))[0])

    is_mx = store.peek(f"{name}_scale").dtype == "U8"
    if inputs % (size := 32 if is_mx else 16):
        refuse(f"{name} has {inputs} inputs, which is no multiple of {size}")
    codes = store.take(stored_as, (outputs, inputs // 2), ("U8",))
    scales = store.take(f"{name}_scale", (outputs, inputs // size), ("U8", "F8_E4M3"))
    if is_mx:
        return quantized(Fp4(codes, scales))
    if stored_as == name:  # ModelOpt multiplies by the global scale, and compressed-tensors divides
        return quantized(Fp4(codes, scales, factor=scalar("_scale_2")))
    return quantized(Fp4(codes, scales, divisor=scalar("_global_scale")))


def _matrix_shape(store: TensorStore, name: str) -> tuple[int, int]:
    if len(shape := store.peek(name).shape) != 2 or not all(shape):
        refuse(f"{name} has the shape {shape}")
    return shape[0], shape[1]


def _check_groups(store: TensorStore, g_idx: str, bits: int, inputs: int, groups: int) -> None:
    """Refuse groups that the kernels cannot run. `g_idx` names the optional map from input to group."""
    matrix = g_idx.rpartition(".")[0]
    if bits not in (4, 8):
        refuse(f"{matrix} has codes of {bits} bits, and not 4 or 8")
    if inputs % (16 * groups):
        refuse(f"{matrix} has groups of {inputs / groups:g} inputs, which is no multiple of 16")
    in_order = np.arange(inputs) * groups // inputs
    if g_idx in store:
        stored = store.take(g_idx, (inputs,), ("I32",))
        if store.has_values and (_read_all(stored) != in_order).any():
            refuse(f"by {g_idx}, the inputs of a group do not lie together")


def _zero_points(
    store: TensorStore, name: str, shape: tuple[int, int], bits: int, bias: int = 0
) -> Stored | None:
    """Return the zero points, or None if all are the middle code, as in a symmetric checkpoint."""
    stored, middle = store.take(name, shape, ("I32",)), (1 << bits - 1) - bias
    byte = middle * (0x11 if bits == 4 else 1)
    if not store.has_values or (_read_all(stored).view(np.uint8) == byte).all():
        return None
    if bits == 8:
        refuse("its 8-bit codes have zero points")
    return stored


def _awq_or_gptq(store: TensorStore, scheme: Scheme, module: str, outputs: int, inputs: int) -> Weight:
    layout = scheme.layout or "gptq"
    bits = 4 if layout == "awq" else 32 * _matrix_shape(store, f"{module}qweight")[0] // inputs
    groups, bias = _matrix_shape(store, f"{module}scales")[0], scheme.zero_point_bias
    _check_groups(store, f"{module}g_idx", bits, inputs, groups)
    words = -(-outputs * bits // 32)
    stored = (inputs, words) if layout == "awq" else (inputs * bits // 32, outputs)
    codes = store.take(f"{module}qweight", stored, ("I32",))
    scales = store.take(f"{module}scales", (groups, outputs))
    points = _zero_points(store, f"{module}qzeros", (groups, words), bits, bias)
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
            refuse("its 8-bit codes have zero points")
        words = -(-outputs * bits // 32)
        points = _zero_points(store, f"{name}_zero_point", (words, groups), bits)
    return quantized(
        Integers("rows" if is_packed else "signed", bits, (outputs, inputs), codes, scales, points)
    )
