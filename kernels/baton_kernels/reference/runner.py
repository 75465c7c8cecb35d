"""The reference runner, which evaluates the unfused graph node by node."""

from collections.abc import Mapping, Sequence

import torch

from baton_kernels.backend import AdapterPart, Blueprint, HostRunner
from baton_kernels.reference import sampler
from baton_kernels.reference.cache import layers_in
from baton_kernels.reference.ops import StepEvaluator, Weights
from baton_kernels.step import Chunk, SamplingRow, StepResult
from baton_kernels.weights import Floats


class ReferenceRunner(HostRunner):
    device = arithmetic = "torch"
    layout = "rows-1"
    balanced_rows = 8

    def __init__(self, blueprint: Blueprint) -> None:
        self._graph, shape = blueprint.graph, blueprint.cache
        self._weights = Weights.of(self._graph)
        pool = torch.empty(blueprint.blocks, shape.block_bytes, dtype=torch.uint8)
        self._pool = pool.numpy()
        self._layers, self._states = layers_in(pool, self._graph, shape)
        self._logits = torch.empty(0)
        self._dtype = blueprint.dtype
        self._adapters: dict[int, Mapping[int, AdapterPart]] = {}
        self._has_int8_queries = shape.dtype == "int8" and blueprint.dtype != "float32"  # as on a CPU
        if blueprint.threads:
            torch.set_num_threads(blueprint.threads)

    def run(self, chunks: Sequence[Chunk], sampling: Sequence[SamplingRow]) -> StepResult:
        step = StepEvaluator(
            self._weights, self._layers, self._states, chunks, self._has_int8_queries, self._hidden_states,
            dtype=self._dtype, adapters=self._adapters,
        )  # fmt: skip
        outputs = self._graph.evaluate_all(step.compute)
        self._logits, hidden_states = outputs["logits"], outputs.get("hidden_states")
        sampled = [sampler.sample(self._logits[at], row) for at, row in enumerate(sampling)]
        return StepResult(sampled, step.broken, None if hidden_states is None else hidden_states.numpy())

    def logits(self, rows: int) -> Floats:
        return self._logits[:rows].numpy()

    def load_adapter(self, slot: int, matrices: Mapping[int, AdapterPart]) -> None:
        self._adapters[slot] = matrices

    def prepare_blocks(self, unused: int) -> bool:
        return False

    def on_idle(self) -> None:
        """Torch's threads go to sleep by themselves."""

    def is_contended(self) -> bool:
        return False
