"""The interface of a back end for encoders, such as BERT and vision towers.

An encoder's graph has no KV cache and no sampler. A step runs whole sequences, packed with no padding, and a
sequence's result has the same bits whatever else is in the step.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from baton_kernels.graph import Graph
from baton_kernels.step import Ints
from baton_kernels.weights import Dtype, Floats


@dataclass(frozen=True)
class EncoderBlueprint:
    """Everything that a back end needs to build an encoder."""

    graph: Graph  # not yet fused, and every weight has its encoding. Its one output is "embeddings"
    dtype: Dtype  # of attention's arithmetic
    max_rows: int  # tokens or patches in a step
    max_sequences: int
    folder: Path  # the cache folder, which the workers of a host share
    threads: int | None = None
    isa: str | None = None  # None picks the fastest instruction set
    eager: bool = False  # if true, a GPU captures no CUDA graphs


class EncoderInputs(NamedTuple):
    """One step's sequences, end to end. A row's position is its index in its sequence."""

    lengths: Ints  # of each sequence
    ids: Ints  # [column, row], which `Embed.column` and `RopeTable.axes` refer to
    hidden_states: Floats | None = None  # [row, width], for a graph that begins with `HiddenStates`

    @property
    def num_rows(self) -> int:
        return int(self.lengths.sum())


class Encoder(Protocol):
    """An encoder on a device."""

    device: str  # instruction set or GPU
    arithmetic: str  # equal for the devices that give equal bits

    def encode(self, inputs: EncoderInputs) -> Floats:
        """Run one step. Return the graph's output, which has `Graph.output_rows` rows."""
