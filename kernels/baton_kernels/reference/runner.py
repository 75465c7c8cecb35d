"""Runs a graph as it was traced, node by node."""

from collections.abc import Callable, Sequence

import torch

from baton_kernels.backend import BlockingLaunch, Blueprint
from baton_kernels.cache import Bytes
from baton_kernels.reference import sampler
from baton_kernels.reference.cache import layers_in
from baton_kernels.reference.ops import StepEvaluator, Weights
from baton_kernels.step import Chunk, SamplingRow, StepInputs, StepResult
from baton_kernels.weights import Floats


class ReferenceRunner:
    device = arithmetic = "torch"
    is_asynchronous = False
    layout = "rows-1"
    balanced_rows = 8

    def __init__(self, blueprint: Blueprint) -> None:
        self._graph, shape = blueprint.graph, blueprint.cache
        self._weights = Weights.of(self._graph)
        self._pool = torch.empty(blueprint.blocks, shape.block_bytes, dtype=torch.uint8)
        self._layers, self._states = layers_in(self._pool, self._graph, shape)
        self._logits = torch.empty(0)
        if blueprint.threads:
            torch.set_num_threads(blueprint.threads)

    def launch(self, inputs: StepInputs, earlier: None = None) -> BlockingLaunch:
        return BlockingLaunch(self, inputs)

    def run(self, chunks: Sequence[Chunk], draws: Sequence[SamplingRow]) -> StepResult:
        step = StepEvaluator(self._weights, self._layers, self._states, chunks)
        self._logits = self._graph.evaluate(step.compute)
        return StepResult(
            [sampler.pick(self._logits[row], draw) for row, draw in enumerate(draws)], step.broken
        )

    def logits(self, rows: int) -> Floats:
        return self._logits[:rows].numpy()

    def read_blocks(self, blocks: Sequence[int], table: int = 0) -> Bytes:
        return self._pool[list(blocks)].numpy()

    def stage_blocks(self, data: Bytes, table: int = 0) -> Callable[[Sequence[int]], None]:
        def write(blocks: Sequence[int]) -> None:
            self._pool[list(blocks)] = torch.tensor(data)

        return write

    def prepare_blocks(self, unused: int) -> bool:
        return False

    def on_idle(self) -> None:
        """Torch's threads go to sleep by themselves."""

    def is_contended(self) -> bool:
        return False
