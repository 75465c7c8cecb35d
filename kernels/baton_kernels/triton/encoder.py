"""Runs an encoder's steps on a GPU. A CUDA graph for each step size is captured at startup, and replayed."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton_kernels import fusion, ops
from baton_kernels.encoder import EncoderBlueprint, EncoderInputs
from baton_kernels.graph import Graph
from baton_kernels.ops import Node
from baton_kernels.triton import self_attention, startup
from baton_kernels.triton.batch import StepSize, Words, aligned, padded, runs
from baton_kernels.triton.device import DTYPES, Device
from baton_kernels.triton.model import DeviceModel
from baton_kernels.triton.ops import Launcher
from baton_kernels.triton.self_attention import QUERIES
from baton_kernels.triton.self_test import SelfTest, trial_sequences
from baton_kernels.weights import Floats


class _EncoderBatch(NamedTuple):
    ids: Tensor  # [column, row]
    positions: Tensor
    rotations: Tensor  # all zeros, since an encoder has one rope regime
    owners: Tensor  # each row's sequence, or -1 for a padding row
    spans: Tensor  # the first row and the count of each run that is pooled
    items: Tensor  # attention's work: a sequence's first row, its length, and the first query of a tile


class _Layout:
    """Packs a step into int32 words on the host, and views those words as an `_EncoderBatch` on the GPU."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def _shapes(self, size: StepSize) -> list[tuple[int, ...]]:
        outputs = self._graph.output_rows(size.rows, size.sequences)
        items = size.rows // QUERIES + size.sequences
        return [(self._graph.id_columns, size.rows), *[(size.rows,)] * 3, (outputs, 2), (items, 3)]

    def count(self, size: StepSize) -> int:
        return sum(aligned(int(np.prod(shape))) for shape in self._shapes(size))

    def view(self, size: StepSize, words: Tensor) -> _EncoderBatch:
        shapes = self._shapes(size)
        counts = [int(np.prod(shape)) for shape in shapes]
        places = zip(accumulate(map(aligned, counts), initial=0), counts, shapes, strict=False)
        return _EncoderBatch(*(words[start : start + count].view(shape) for start, count, shape in places))

    def words(self, size: StepSize, inputs: EncoderInputs) -> Words:
        words = np.zeros(self.count(size), np.int32)
        ids, positions, _, owners, spans, items = (
            part.numpy() for part in self.view(size, torch.from_numpy(words))
        )
        lengths = inputs.lengths.astype(np.int32)
        firsts, (owner, index) = lengths.cumsum() - lengths, runs(lengths)
        ids[:, : len(owner)], positions[: len(owner)] = inputs.ids[: len(ids)], index
        owners[: len(owner)], owners[len(owner) :] = owner, -1
        if run := self._graph.pool_size:
            spans[:, 0], spans[:, 1] = run * np.arange(len(spans)), run
        else:
            spans[:, 1] = 1
            spans[: len(lengths)] = np.column_stack([firsts, lengths])
        owner, tile = runs(-(-lengths // QUERIES))
        items[: len(owner)] = np.column_stack([firsts[owner], lengths[owner], tile * QUERIES])
        return words


class _EncoderLauncher(Launcher):
    def __init__(
        self, device: Device, model: DeviceModel, size: StepSize, batch: _EncoderBatch, hidden_states: Tensor
    ) -> None:
        super().__init__(device, model, size, *batch[:4])
        self._batch = batch
        self._hidden_states = hidden_states

    def compute(self, node: Node, values: Mapping[Node, Tensor]) -> Tensor:
        model, device = self._weights, self._device
        match node:
            case ops.HiddenStates():
                return self._hidden_states[: self._size.rows]
            case ops.SelfAttention(x, k, v):
                operands, bias = [values[x], values[k], values[v]], model.optional(node.distance_bias)
                types = model.dtype, model.output_types[node]
                return self_attention.self_attend(device, node, operands, bias, self._batch.items, *types)
            case ops.Pool(x):
                return self_attention.pool(device, values[x], node, self._batch.spans)
        return super().compute(node, values)


class TritonEncoder(startup.DeviceRunner):
    def __init__(self, blueprint: EncoderBlueprint, device: Device | None = None) -> None:
        super().__init__(device, blueprint.dtype)
        self._graph = graph = fusion.fuse(blueprint.graph)
        self._max_sequences = blueprint.max_sequences
        self._layout = _Layout(graph)
        self._timeouts = startup.Timeouts.of(graph)
        self._trial = trial_sequences(graph, blueprint.max_rows, blueprint.max_sequences)
        largest, place = self._size(blueprint.max_rows), self._device.place
        given = max((node.width for node in graph.nodes if isinstance(node, ops.HiddenStates)), default=0)
        self._on_stream = self._device.own_stream()  # so that no step of a language model waits for a tower
        with (
            self._on_stream(),
            startup.explaining_a_full_card(self._device, "Lower --max-num-batched-tokens."),
        ):
            self._model = DeviceModel(self._device, graph, DTYPES[blueprint.dtype])
            # Every step reads and writes these three, so that a CUDA graph can be replayed.
            self._words = torch.zeros(self._layout.count(largest), dtype=torch.int32, device=place)
            self._hidden_states = torch.zeros((largest.rows, given), device=place)
            outputs = graph.output_rows(largest.rows, largest.sequences)
            self._embeddings = torch.empty((outputs, graph.outputs["embeddings"].width), device=place)
            self._start(blueprint.max_rows, blueprint.eager)

    def _size(self, rows: int) -> StepSize:
        """Pad a step to its size, which holds at least one whole run of rows to pool."""
        rows = padded(max(rows, self._graph.pool_size or 1))
        return StepSize(rows, min(rows, self._max_sequences), self.one_tile)

    def _num_outputs(self, inputs: EncoderInputs) -> int:
        return self._graph.output_rows(inputs.num_rows, len(inputs.lengths))

    def _compile(self, compiler: Device, sizes: Sequence[StepSize]) -> None:
        for size in sizes:
            self._graph.evaluate_all(self._launcher(compiler, size).compute)

    def _self_test(self) -> list[bytes]:
        self._send(size := self._size(self._trial.num_rows), self._trial)
        step = self._launcher(self._device, size)
        compute = SelfTest(self._graph).checked_encoder(step.compute, self._trial)
        embeddings = self._graph.evaluate(compute, "embeddings")
        return [embeddings[: self._num_outputs(self._trial)].cpu().numpy().tobytes()]

    def _warm_up(self) -> None:
        self.encode(self._trial)

    def _trial_rows(self, size: StepSize) -> int:
        return self._trial.num_rows

    def _checksums(self, size: StepSize) -> Tensor:
        trial = self._trial
        size = self._size(max(size.rows, trial.num_rows))._replace(one_tile=size.one_tile)
        self._send(size, trial)
        step = self._launcher(self._device, size)
        return startup.checksums(self._graph, step.compute, trial.num_rows, self._num_outputs(trial))

    def _send(self, size: StepSize, inputs: EncoderInputs) -> None:
        words = self._layout.words(size, inputs)
        self._words[: len(words)].copy_(self._device.staged(words), non_blocking=True)
        if (given := inputs.hidden_states) is not None:
            self._hidden_states[: len(given)].copy_(self._device.staged(given), non_blocking=True)

    def _launcher(self, device: Device, size: StepSize) -> _EncoderLauncher:
        batch = self._layout.view(size, self._words)
        return _EncoderLauncher(device, self._model, size, batch, self._hidden_states)

    def _graph_step(self, size: StepSize) -> None:
        embeddings = self._graph.evaluate(self._launcher(self._device, size).compute, "embeddings")
        self._embeddings[: len(embeddings)] = embeddings

    def encode(self, inputs: EncoderInputs) -> Floats:
        with self._on_stream():
            self._send(size := self._size(inputs.num_rows), inputs)
            self._graphs.get(size, partial(self._graph_step, size))()
            copies = self._device.fetch([self._embeddings[: self._num_outputs(inputs)]])
        return copies.wait(self._timeouts.seconds(inputs.num_rows, int(inputs.lengths.max())))[0]
