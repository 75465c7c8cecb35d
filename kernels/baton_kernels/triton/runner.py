"""Runs a model's steps on a GPU. A CUDA graph for each step size is captured at startup, and replayed."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton_kernels import fusion, pruning
from baton_kernels.backend import AdapterPart, Blueprint, run_at_once
from baton_kernels.cache import Bytes
from baton_kernels.step import BlocksAt, Chunk, SampledToken, SamplingRow, StepInputs, StepResult
from baton_kernels.triton import sampler, startup
from baton_kernels.triton.batch import BatchLayout, StepSize, image_runs, padded
from baton_kernels.triton.cache import LAYOUT, DevicePool
from baton_kernels.triton.decoder import DecoderLauncher, DecoderModel
from baton_kernels.triton.device import DTYPES, Device
from baton_kernels.triton.launch import TritonLaunch, carry_tokens
from baton_kernels.triton.self_test import SelfTest, trial_steps, with_trial_image
from baton_kernels.weights import Floats

_GRAPH_WORDS = 1 << 22  # the CUDA graphs' input buffer. A step with longer block tables runs eagerly
_DUMMY_TOKENS = 64  # a whole tile of keys


class TritonRunner(startup.DeviceRunner):
    is_asynchronous = True
    layout = LAYOUT
    balanced_rows = 64  # one tile of a matmul

    def __init__(self, blueprint: Blueprint, device: Device | None = None) -> None:
        super().__init__(device, blueprint.dtype)
        graph, dtype = fusion.fuse(pruning.select_outputs_early(blueprint.graph)), DTYPES[blueprint.dtype]
        self._blueprint = blueprint
        self._logits: Tensor  # the last step's
        self._windows = [table.columns for table in blueprint.cache.tables[1:] if not table.is_state]
        self._timeouts = startup.Timeouts.of(graph)
        with startup.explaining_a_full_card(
            self._device, "Lower --gpu-memory-utilization or --kv-cache-memory."
        ):
            self._pool = DevicePool(self._device, blueprint.cache, blueprint.blocks)
            self._model = DecoderModel(
                self._device, graph, dtype, self._pool, blueprint.ranks, blueprint.adapter_slots,
                blueprint.max_rows,
            )  # fmt: skip
            self._layout = BatchLayout(self._model.tiling, self._windows, graph)
            self._start(blueprint.max_rows, blueprint.eager)

    def _size(self, rows: int, sequences: int = 1) -> StepSize:
        """Pad a step to its size. `sequences` is the larger of its sequences and its rows of logits."""
        max_sequences = padded(max(self._blueprint.max_outputs, sequences))
        return StepSize(padded(rows), min(padded(rows), max_sequences), self.one_tile)

    def _dummy(self, tokens: int) -> Chunk:
        """Make a chunk for warming up. Its tables alias each other, so results are junk, but repeatable."""
        shape, vocabulary = self._blueprint.cache, self._model.graph.logits.width
        tokens = min(tokens, self._blueprint.blocks * shape.block_size)
        blocks = range(-(-tokens // shape.block_size))
        windows = [BlocksAt(0, np.repeat(blocks, columns).tolist()) for columns in self._windows]
        ids, slot = [at % vocabulary for at in range(tokens)], min(1, self._blueprint.adapter_slots)
        return Chunk(ids, 0, blocks, 0, min(tokens, 16), windows, adapter=slot)

    def _chunk_step(self, device: Device, size: StepSize, chunk: Chunk) -> DecoderLauncher:
        inputs = StepInputs.from_chunks([chunk])
        words = device.send(self._layout.words(size, inputs))
        self._send_images(inputs)
        return DecoderLauncher(device, self._model, self._layout.view(size, words))

    def _send_images(self, inputs: StepInputs) -> None:
        """Queue the copies of a step's image rows, behind the steps that still read the earlier ones."""
        for row, image in image_runs(inputs):
            staged = self._device.staged(np.array(image))
            self._model.image_rows[row : row + len(image)].copy_(staged, non_blocking=True)

    def _compile(self, compiler: Device, sizes: Sequence[StepSize]) -> None:
        for size in sizes:
            logits = self._model.graph.evaluate(self._chunk_step(compiler, size, self._dummy(1)).compute)
        sampler.draw(compiler, logits, [sampler.EVERY_KERNEL], np.zeros(1, np.int64))

    def _self_test(self) -> list[bytes]:
        """Check the kernels against the reference, and return their results.

        Those of the trial adapter and image are left out, so that room for them moves no fingerprint.
        """
        graph, shape, results = self._model.graph, self._blueprint.cache, []
        test, size = SelfTest(graph, shape), self._size(1)

        def logits(chunk: Chunk) -> Floats:
            step = self._chunk_step(self._device, size, chunk)
            return graph.evaluate(test.checked(step.compute, chunk))[: chunk.outputs].cpu().numpy()

        prefill, resumed = trial_steps(shape, graph.logits.width)
        for chunk in prefill, resumed:
            own = logits(chunk)
            results.append(own.tobytes() + repr(self.sample(own[:1], [sampler.EVERY_KERNEL])).encode())
        if graph.image_width:
            logits(with_trial_image(prefill, graph.image_width))
        if test.adapter:  # it stays in its slot, where the check of the tiles uses it too
            self.load_adapter(1, test.adapter)
            logits(prefill._replace(adapter=1))
        return results

    def _warm_up(self) -> None:
        first = self.launch(inputs := StepInputs.from_chunks([self._dummy(1)]))
        first.sample([sampler.EVERY_KERNEL], np.zeros(1, np.int64))
        self.launch(inputs._replace(tokens=np.array([~0])), first)

    def _trial_rows(self, size: StepSize) -> int:
        return min(size.rows, _DUMMY_TOKENS)

    def _checksums(self, size: StepSize) -> Tensor:
        chunk = self._dummy(self._trial_rows(size))
        step = self._chunk_step(self._device, size, chunk)
        return startup.checksums(self._model.graph, step.compute, len(chunk.tokens), chunk.outputs)

    def _capture(self, sizes: Sequence[StepSize]) -> None:
        self._graph_words = torch.zeros(_GRAPH_WORDS, dtype=torch.int32, device=self._device.place)
        self._graph_logits = self._logits.new_empty((sizes[0].sequences, self._logits.shape[1]))
        super()._capture(sizes)

    def _graph_step(self, size: StepSize) -> None:
        self._graph_logits[: size.sequences] = self._forward(size, self._graph_words)

    def _forward(self, size: StepSize, words: Tensor, cache_only: bool = False) -> Tensor:
        step = DecoderLauncher(self._device, self._model, self._layout.view(size, words))
        return self._model.graph.evaluate(step.compute, cache_only=cache_only)

    def run(self, chunks: Sequence[Chunk], draws: Sequence[SamplingRow]) -> StepResult:
        return run_at_once(self, chunks, draws)

    def launch(self, inputs: StepInputs, earlier: TritonLaunch | None = None) -> TritonLaunch:
        rows, outputs = len(inputs.tokens), int(inputs.outputs.sum())
        size = self._size(rows, max(outputs, len(inputs.lengths)))
        host = self._layout.words(size, inputs)
        self._pool.begin_step(inputs)
        self._send_images(inputs)
        graph = self._graphs.get(size) if outputs and len(host) <= _GRAPH_WORDS else None
        if graph:
            words = self._graph_words
            words[: len(host)].copy_(self._device.staged(host), non_blocking=True)
        else:
            words = self._device.send(host)
        if inputs.tokens.min() < 0:
            self._carry_tokens(words[: size.rows], earlier)
        if graph:
            self._logits = self._graph_logits
            graph()
        else:
            self._logits = self._forward(size, words, cache_only=not outputs)
        timeout = self._timeouts.seconds(rows, int(inputs.positions.max()) + rows)
        return TritonLaunch(
            self._device, self._logits, words[self._layout.broken(size)], inputs.lengths, timeout
        )

    def _carry_tokens(self, tokens: Tensor, earlier: TritonLaunch | None) -> None:
        """Fill in the tokens that the previous step samples. Only rank 0 samples, and the others copy."""
        if earlier and earlier.sampled:
            carry_tokens(self._device, tokens, earlier.sampled[0])
        if self._blueprint.ranks:
            tokens.copy_(self._blueprint.ranks.stack(tokens)[0])

    def sample(self, logits: Floats, draws: Sequence[SamplingRow]) -> list[SampledToken | None]:
        """Run only the sampler, on logits from the host."""
        rows = self._device.send(logits)
        sampled = sampler.draw(self._device, rows, draws, np.zeros(len(draws), np.int64))
        results = self._device.fetch(sampled).wait(startup.MIN_TIMEOUT)
        return sampler.read_results(draws, *results)

    def logits(self, rows: int) -> Floats:
        return self._logits[:rows].cpu().numpy().copy()

    def load_adapter(self, slot: int, matrices: Mapping[int, AdapterPart]) -> None:
        self._model.adapters.load(slot, matrices)

    def read_blocks(self, blocks: Sequence[int], table: int = 0) -> Bytes:
        return self._pool.read(blocks)

    def stage_blocks(self, data: Bytes, table: int = 0) -> Callable[[Sequence[int]], None]:
        return partial(self._pool.write, self._pool.staged(data))

    def prepare_blocks(self, unused: int) -> bool:
        return False

    def on_idle(self) -> None:
        """Do nothing, since the driver already shares a GPU among processes."""

    def is_contended(self) -> bool:
        return False
