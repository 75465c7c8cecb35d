"""Runs a model once, with no data, to list the native ops that it comes to."""

from collections.abc import Iterator
from dataclasses import dataclass

from baton_kernels.backend import Blueprint
from baton_kernels.cpu.packing import Packing
from baton_kernels.ops import Attention, Mixture, Norm, Weight


@dataclass(frozen=True, eq=False)
class Value:
    width: int
    outputs_only: bool = False  # has a row for each output of the step, not for each token


@dataclass(frozen=True)
class Call:
    """A method of the native program, with arguments that still have to be given memory."""

    method: str
    arguments: tuple[object, ...]

    def leaves(self) -> Iterator[object]:
        for argument in self.arguments:
            yield from argument if isinstance(argument, list) else [argument]


class Recorder:
    def __init__(self, blueprint: Blueprint) -> None:
        self._table_dtype = blueprint.dtype
        self._dtype = "int8" if blueprint.quantized else blueprint.dtype
        self._kv_width = blueprint.cache.heads * blueprint.cache.head_size
        self.calls: list[Call] = []
        rotations = [(rotation.frequencies, rotation.factor) for rotation in blueprint.rotations]
        self._angles = self._call("add_angles", rotations, out=Value(2 * len(rotations[0][0])))

    def _call(self, method: str, *arguments: object, out: Value) -> Value:
        self.calls.append(Call(method, (*arguments, out)))
        return out

    def _packed(self, *weights: Weight) -> Packing:
        return Packing(weights, self._dtype)

    def embed(self, table: Weight) -> Value:
        return self._call("add_embedding", Packing((table,), self._table_dtype), out=Value(table.shape[1]))

    def linear(
        self,
        x: Value,
        weight: Weight,
        *,
        norm: Norm | None = None,
        bias: Weight | None = None,
        residual: Value | None = None,
    ) -> Value:
        return self._call("add_linear", x, norm, self._packed(weight), bias, residual, out=Value(len(weight)))

    def gated_linear(self, x: Value, gate: Weight, up: Weight, *, norm: Norm) -> Value:
        return self._call("add_linear", x, norm, self._packed(gate, up), None, None, out=Value(len(gate)))

    def experts(self, x: Value, mixture: Mixture, *, norm: Norm) -> Value:
        router = Packing((mixture.router,), "float32")  # it is small, and a rounding here swaps whole experts
        scores = self._call("add_linear", x, norm, router, None, None, out=Value(router.outputs))
        gate_up = [self._packed(expert.gate, expert.up) for expert in mixture.experts]
        down = [self._packed(expert.down) for expert in mixture.experts]
        routing = (scores, mixture.selection_bias, mixture.chosen)
        hidden = Value(gate_up[0].outputs)
        return self._call("add_experts", x, norm, *routing, gate_up, down, hidden, out=Value(x.width))

    def attention(self, qkv: Value, attention: Attention) -> Value:
        width = qkv.width - 2 * self._kv_width
        norms = (attention.query_norm, attention.key_norm)
        queries = self._call("add_cache_write", qkv, self._angles, *norms, attention.layer, out=Value(width))
        return self._call("add_attention", queries, attention.layer, attention.window or 0, out=Value(width))

    def logits(self, x: Value, weight: Weight, *, norm: Norm | None = None) -> Value:
        return self._call(
            "add_logits", x, norm, self._packed(weight), out=Value(len(weight), outputs_only=True)
        )
