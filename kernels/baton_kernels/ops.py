"""The ops that a model is written in. Each is a node of its graph, and stands for the value that it computes.

A value is one float32 row for each token of the step. What differs between steps (tokens, positions, blocks,
rope regimes) never passes through a node, so a back end prepares the graph once and replays it.

Fields below a line `# Fused:` are set by fusion.py alone. A node then does the work of the nodes that it
has absorbed, with the same bits.
"""

from dataclasses import dataclass, field
from typing import Literal

from baton_kernels.weights import Weight


@dataclass(frozen=True)
class Rotation:
    """One rope regime. The first `2 * len(frequencies)` dimensions of a head turn, half against half."""

    frequencies: tuple[float, ...]  # each exact in float32
    factor: float = 1.0


@dataclass(frozen=True)
class RopeTable:
    rotations: tuple[Rotation, ...]  # one for each regime

    @property
    def pairs(self) -> int:
        return len(self.rotations[0].frequencies)


@dataclass(frozen=True)
class RMSNorm:
    """Over each run of `len(weight)` values: a whole row, or a head."""

    weight: Weight
    eps: float


@dataclass(frozen=True)
class Activation:
    """How a gate and an up value are combined.

    silu       silu(gate) * up
    gelu_tanh  gelu(gate) * up, in the tanh approximation
    clamped    g * sigmoid(alpha * g) * (u + 1), where g is at most `limit` and u within it of zero
    """

    kind: Literal["silu", "gelu_tanh", "clamped"] = "silu"
    alpha: float = 1.0
    limit: float = 0.0


@dataclass(frozen=True)
class Projection:
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class Expert:
    gate: Projection
    up: Projection
    down: Projection


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    width: int = field(init=False)
    inputs: dict[str, "Node"] = field(init=False)

    def __post_init__(self) -> None:
        """Both are known at once, so that asking never recurses through the whole model."""
        inputs = {name: part for name, part in vars(self).items() if isinstance(part, Node)}
        vars(self).update(width=self._width(), inputs=inputs)

    def _width(self) -> int:
        raise NotImplementedError

    def __add__(self, other: "Node") -> "Node":
        return Add(self, other)

    def __mul__(self, factor: float | Weight) -> "Node":
        return Mul(self, factor)

    __rmul__ = __mul__


@dataclass(frozen=True, eq=False, repr=False)
class Unary(Node):
    """As wide as its input, unless it says otherwise."""

    x: Node

    def _width(self) -> int:
        return self.x.width


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Node):
    table: Weight

    def _width(self) -> int:
        return self.table.shape[1]


@dataclass(frozen=True, eq=False, repr=False)
class Norm(Unary):
    norm: RMSNorm


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Unary):
    """x @ weight.T + bias"""

    projection: Projection
    # Fused: residual + activation(projection(norm(x)), up(norm(x)))
    norm: RMSNorm | None = None
    up: Projection | None = None
    activation: Activation | None = None
    residual: Node | None = None

    def _width(self) -> int:
        return len(self.projection.weight)


@dataclass(frozen=True, eq=False, repr=False)
class Glu(Unary):
    """`x` is the gate."""

    up: Node
    activation: Activation


@dataclass(frozen=True, eq=False, repr=False)
class Add(Unary):
    y: Node


@dataclass(frozen=True, eq=False, repr=False)
class Mul(Unary):
    factor: float | Weight  # of one value


@dataclass(frozen=True, eq=False, repr=False)
class MulByPosition(Unary):
    """x * (1 + beta * log(1 + position // period))"""

    beta: float
    period: int


@dataclass(frozen=True, eq=False, repr=False)
class Softcap(Unary):
    """cap * tanh(x / cap)"""

    cap: float


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Unary):
    start: int
    stop: int

    def _width(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True, eq=False, repr=False)
class Rope(Unary):
    table: RopeTable
    head_size: int


@dataclass(frozen=True, eq=False, repr=False)
class CacheWrite(Node):
    """Adds the step's keys and values to a layer of the cache. It stands for that layer, and has no rows."""

    k: Node
    v: Node
    head_size: int
    # Fused: the keys are rope(norm(k))
    norm: RMSNorm | None = None
    rope: RopeTable | None = None

    @property
    def heads(self) -> int:
        return self.k.width // self.head_size

    def _width(self) -> int:
        return 0


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Unary):
    """Causal, of the queries `x` over what the cache holds. Consecutive query heads share a KV head (GQA)."""

    kv: CacheWrite
    scale: float
    window: int | None = None  # keys that a query sees, its own included
    sinks: Weight | None = (
        None  # for each query head, a score that takes its share of the softmax and no value
    )
    # Fused: the queries are rope(norm(x))
    norm: RMSNorm | None = None
    rope: RopeTable | None = None

    @property
    def gqa(self) -> int:
        """Query heads for each KV head."""
        return self.x.width // self.kv.k.width


@dataclass(frozen=True, eq=False, repr=False)
class Route(Unary):
    """Chooses each row's experts from the router's logits `x`. Ties go to the lowest.

    A row is the chosen experts in ascending order, and then their weights: the scores, made to sum to 1 if
    `normalize`, times `scales`. The selection bias counts for the choice alone.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"]
    normalize: bool = True
    selection_bias: Weight | None = None
    scales: Weight | None = None

    def _width(self) -> int:
        return 2 * self.top_k


@dataclass(frozen=True, eq=False, repr=False)
class Experts(Unary):
    """A mixture of experts (MoE). Their weighted outputs are added to `onto` in ascending order."""

    route: Route
    experts: tuple[Expert, ...]
    activation: Activation
    onto: Node | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Outputs(Unary):
    """The rows that get logits. Every later node has only those."""
