"""Runs an encoder's steps on a GPU. A CUDA graph for each step size is captured at startup, and replayed."""

from collections.abc import Callable, Mapping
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
from baton_kernels.triton.batch import Size, Words, aligned, padded, runs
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

    def _shapes(self, size: Size) -> list[tuple[int, ...]]:
        outputs, items = (
            self._graph.output_rows(size.rows, size.sequences),
            size.rows // QUERIES + size.sequences,
        )
        return [(self._graph.id_columns, size.rows), *[(size.rows,)] * 3, (outputs, 2), (items, 3)]

    def count(self, size: Size) -> int:
        return sum(aligned(int(np.prod(shape))) for shape in self._shapes(size))

    def view(self, size: Size, words: Tensor) -> _EncoderBatch:
        shapes = self._shapes(size)
        counts = [int(np.prod(shape)) for shape in shapes]
        places = zip(accumulate(map(aligned, counts), initial=0), counts, shapes, strict=False)
        return _EncoderBatch(*(words[start : start + count].view(shape) for start, count, shape in places))

    def words(self, size: Size, inputs: EncoderInputs) -> Words:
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
        self, device: Device, model: DeviceModel, size: Size, batch: _EncoderBatch, hidden_states: Tensor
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


class TritonEncoder:
    def __init__(self, blueprint: EncoderBlueprint, device: Device | None = None) -> None:
        self._graph = graph = fusion.fuse(blueprint.graph)
        self._device = device or Device.find()
        self._device.check(blueprint.dtype)
        self.device = self._device.name
        self.one_tile = False
        self._blueprint = blueprint
        self._layout = _Layout(graph)
        self._graphs: dict[Size, Callable[[], object]] = {}
        self._timeouts = startup.Timeouts.of(graph)
        rows = startup.step_sizes(blueprint.max_rows, self._padded)
        largest, place = self._size(rows[0]), self._device.place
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
            self._start(rows)

    def _padded(self, rows: int) -> int:
        """Round a row count up, so that it still holds whole runs to pool."""
        return padded(max(rows, self._graph.pool_size or 1))

    def _size(self, rows: int) -> Size:
        rows = self._padded(rows)
        return Size(rows, min(rows, self._blueprint.max_sequences), self.one_tile)

    def _start(self, rows: list[int]) -> None:
        """Compile the kernels, check them against the reference and each other, and capture CUDA graphs."""
        graph, device = self._graph, self._device
        trial = trial_sequences(graph, self._blueprint.max_rows, self._blueprint.max_sequences)
        trial_rows = int(trial.lengths.sum())
        trial_outputs = graph.output_rows(trial_rows, len(trial.lengths))
        results = []

        def launcher(size: Size, device: Device = device) -> _EncoderLauncher:
            self._send(size, trial)
            return self._launcher(device, size)

        def checksums(count: int, one_tile: bool) -> Tensor:
            step = launcher(self._size(max(count, trial_rows))._replace(one_tile=one_tile))
            return startup.checksums(graph, step.compute, trial_rows, trial_outputs)

        if device.is_card:
            with device.compiling() as compiler:
                for count in rows:
                    graph.evaluate_all(self._launcher(compiler, self._size(count)).compute)
        if device.runs_self_test:
            compute = SelfTest(graph).checked_encoder(launcher(self._size(trial_rows)).compute, trial)
            results.append(graph.evaluate(compute, "embeddings")[:trial_outputs].cpu().numpy().tobytes())
        self.arithmetic = startup.arithmetic(device, results)
        self.encode(trial)  # under the interpreter, this is what reads the weights
        if device.vendor == "interpreter" and not device.captures:
            return
        self.one_tile = not startup.tiles_agree(rows, checksums, lambda _: trial_rows)
        if device.captures and not self._blueprint.eager:
            self._graphs = startup.capture(device, map(self._size, rows), self._forward)

    def _send(self, size: Size, inputs: EncoderInputs) -> None:
        words = self._layout.words(size, inputs)
        self._words[: len(words)].copy_(self._device.staged(words), non_blocking=True)
        if (given := inputs.hidden_states) is not None:
            self._hidden_states[: len(given)].copy_(self._device.staged(given), non_blocking=True)

    def _launcher(self, device: Device, size: Size) -> _EncoderLauncher:
        batch = self._layout.view(size, self._words)
        return _EncoderLauncher(device, self._model, size, batch, self._hidden_states)

    def _forward(self, size: Size) -> None:
        embeddings = self._graph.evaluate(self._launcher(self._device, size).compute, "embeddings")
        self._embeddings[: len(embeddings)] = embeddings

    def encode(self, inputs: EncoderInputs) -> Floats:
        rows = int(inputs.lengths.sum())
        with self._on_stream():
            self._send(size := self._size(rows), inputs)
            self._graphs.get(size, partial(self._forward, size))()
            outputs = self._graph.output_rows(rows, len(inputs.lengths))
            copies = self._device.fetch([self._embeddings[:outputs]])
        return copies.wait(self._timeouts.seconds(rows, int(inputs.lengths.max())))[0]
