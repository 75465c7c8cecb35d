"""Runs a model's steps on a GPU. Decode steps are captured in CUDA graphs, and replayed."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
from torch import Tensor

from baton_kernels import fusion
from baton_kernels.backend import BackendError, Blueprint
from baton_kernels.cache import Bytes
from baton_kernels.ops import Attention
from baton_kernels.step import Chunk, Draw, Pick, StepResult
from baton_kernels.triton import sampler, support
from baton_kernels.triton.batch import Size
from baton_kernels.triton.cache import LAYOUT, Pool
from baton_kernels.triton.device import DTYPES, Device
from baton_kernels.triton.ops import Model, Step
from baton_kernels.weights import Floats

logger = logging.getLogger(__name__)

_MOST_GRAPH_ROWS = 256


@dataclass(frozen=True)
class _Graph:
    words: Tensor  # that it reads
    graph: torch.cuda.CUDAGraph


class TritonRunner:
    layout = LAYOUT
    balanced_rows = 64  # one tile of a matmul

    def __init__(self, blueprint: Blueprint, device: Device | None = None) -> None:
        graph = fusion.fuse(blueprint.graph)
        support.check(graph)
        self._device = device or Device.find()
        self._device.check(blueprint.dtype)
        logger.warning(
            "The triton back end has not been tried on hardware. `make test-gpu` checks it on this card."
        )
        self.device = self._device.name
        self.arithmetic = f"{self.device}, Triton {triton.__version__}"  # the compiler decides bits too
        gqa = max((node.gqa for node in graph.nodes if isinstance(node, Attention)), default=1)
        self._tiling = support.QUERY_ROWS // gqa, blueprint.cache.block_size
        self._graphs: dict[Size, _Graph] = {}
        self._graph_logits: Tensor | None = None
        try:
            self._pool = Pool(self._device, blueprint.cache, blueprint.blocks)
            self._model = Model(self._device, graph, DTYPES[blueprint.dtype], self._pool)
            self._warm_up()
        except torch.OutOfMemoryError:
            raise BackendError(
                f"The {self._device.name} is full. Lower --gpu-memory-utilization or --kv-cache-memory."
            ) from None

    def _warm_up(self) -> None:
        """Loads the weights and compiles every kernel, which a request would otherwise wait for."""
        self.run([Chunk([0, 0], 0, [0], outputs=1)], [Draw(biased=[0], biases=[0.0])])
        if self._device.is_card:
            self._graph_memory = torch.cuda.graph_pool_handle()
            self._graph_logits = self._logits.new_empty((_MOST_GRAPH_ROWS, self._logits.shape[1]))

    def _forward(self, size: Size, words: Tensor) -> Tensor:
        step = Step(self._model, size.view(words))
        return self._model.graph.evaluate(step.compute, cache_only=not size.outputs)

    def _replay(self, size: Size, host: Tensor, logits: Tensor) -> Tensor:
        """Returns the words on the device. Graphs share their memory, and leave their result in `logits`."""
        if size not in self._graphs:
            words, graph = host.to(self._device.place), torch.cuda.CUDAGraph()
            logits[: size.rows] = self._forward(size, words)  # so that nothing is compiled during the capture
            # Another thread may be copying blocks meanwhile.
            with torch.cuda.graph(graph, pool=self._graph_memory, capture_error_mode="thread_local"):
                logits[: size.rows] = self._forward(size, words)
            self._graphs[size] = _Graph(words, graph)
        known = self._graphs[size]
        known.words.copy_(host, non_blocking=True)
        known.graph.replay()
        return known.words

    def run(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> StepResult:
        lengths = [len(chunk.tokens) for chunk in chunks]
        decoding = sum(chunk.outputs for chunk in chunks) == sum(lengths) <= _MOST_GRAPH_ROWS
        size = Size.of(
            chunks, *self._tiling, padded=decoding
        )  # under the interpreter too, so that it is tested
        host = size.lay_out(chunks, *self._tiling)
        self._pool.await_writes()
        with np.errstate(all="ignore"):  # the interpreter computes with numpy, in masked lanes too
            if decoding and self._graph_logits is not None:
                words, self._logits = self._replay(size, host, self._graph_logits), self._graph_logits
            else:
                words = host.to(self._device.place, non_blocking=True)
                self._logits = self._forward(size, words)
            picks = sampler.sample(self._device, self._logits, draws) if draws else []
        broken = size.view(words).broken.cpu().numpy()  # which also waits for the step's end
        starts = np.cumsum([0, *lengths[:-1]])
        return StepResult(picks, np.add.reduceat(broken[: sum(lengths)], starts).astype(bool).tolist())

    def sample(self, logits: Floats, draws: Sequence[Draw]) -> list[Pick | None]:
        """The sampler alone, on logits from anywhere."""
        with np.errstate(all="ignore"):
            return sampler.sample(self._device, torch.tensor(logits, device=self._device.place), draws)

    def logits(self, rows: int) -> Floats:
        return self._logits[:rows].cpu().numpy().copy()

    def read_blocks(self, blocks: Sequence[int], table: int = 0) -> Bytes:
        return self._pool.read(blocks)

    def write_blocks(self, blocks: Sequence[int], data: Bytes, table: int = 0) -> None:
        self._pool.write(blocks, data)

    def prepare_blocks(self, unused: int) -> bool:
        return False

    def rest(self) -> None:
        """The driver shares a card among processes."""

    def contended(self) -> bool:
        return False
