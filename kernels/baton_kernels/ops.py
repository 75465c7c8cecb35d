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
    weight: Weight
    eps: float
    groups: int = 1

    @property
    def size(self) -> int:
        """Each run of so many values is normalized by itself: a whole row, or a head. The weights repeat."""
        return len(self.weight) // self.groups


@dataclass(frozen=True)
class Activation:
    """How a gate and an up value are combined.

    silu       silu(gate) * up
    gelu_tanh  gelu(gate) * up, in the tanh approximation
    clamped    g * sigmoid(alpha * g) * (u + 1), where g is at most `limit` and u within it of zero
    relu, sigmoid and identity are like silu.
    """

    kind: Literal["silu", "gelu_tanh", "clamped", "relu", "sigmoid", "identity"] = "silu"
    alpha: float = 1.0
    limit: float = 0.0


@dataclass(frozen=True)
class Projection:
    weight: Weight
    bias: Weight | None = None

    def __getitem__(self, outputs: slice) -> "Projection":
        return Projection(self.weight[outputs], self.bias and self.bias[outputs])


@dataclass(frozen=True)
class Expert:
    gate: Projection
    up: Projection | None  # without one, the gate is its own: with relu, that is its square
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
class HeadLinear(Unary):
    """Each head times a matrix of its own."""

    weights: tuple[Weight, ...]

    def _width(self) -> int:
        return len(self.weights) * len(self.weights[0])


@dataclass(frozen=True, eq=False, repr=False)
class Glu(Unary):
    """`x` is the gate, which may be one value for the whole row."""

    up: Node
    activation: Activation

    def _width(self) -> int:
        return self.up.width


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
class Concat(Unary):
    """Each head of `x`, followed by that of `y`."""

    y: Node
    heads: int

    def _width(self) -> int:
        return self.x.width + self.y.width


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
    all_heads: int | None = None  # set by sharding.py: those of all the ranks

    @property
    def heads(self) -> int:
        return self.k.width // self.head_size

    @property
    def value_size(self) -> int:
        return self.v.width // self.heads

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

    def _width(self) -> int:
        return self.gqa * self.kv.v.width


@dataclass(frozen=True, eq=False, repr=False)
class Conv(Unary):
    """A causal convolution of each channel by itself. Its state is the last inputs."""

    weight: Weight  # [channels, taps], the oldest first
    bias: Weight | None = None
    silu: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Unary):
    """Each head has a state S of [key size, value size], to which every token writes its value `x`.

        step = softplus(dt + dt_bias)
        S = S * exp(rate * step)
        S = S + outer(k, step * x)                       Mamba-2
        S = S + outer(k, sigmoid(beta) * (x - k @ S))    with `beta`: the gated delta rule
        out = q @ S + skip * x

    Consecutive heads share a head of `q` and `k`, or with `tiled` the heads go round them.
    """

    q: Node
    k: Node
    key_size: int
    dt: Node  # this and the rest have one value for each head
    dt_bias: Weight
    rates: Weight
    beta: Node | None = None
    skip: Weight | None = None
    tiled: bool = False

    @property
    def heads(self) -> int:
        return self.dt.width


@dataclass(frozen=True, eq=False, repr=False)
class Route(Unary):
    """Chooses each row's experts from the router's logits `x`. Ties go to the lowest.

    A row is the chosen experts in ascending order, and then their weights: the scores, made to sum to 1 if
    `normalize`, times `scales`. The selection bias counts for the choice alone. Of equal `groups` of
    experts, only the `top_groups` with the largest sums of their best two are chosen from.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"]
    normalize: bool = True
    selection_bias: Weight | None = None
    scales: Weight | None = None
    groups: int = 1
    top_groups: int = 1

    def _width(self) -> int:
        return 2 * self.top_k


@dataclass(frozen=True, eq=False, repr=False)
class Experts(Unary):
    """A mixture of experts (MoE). Their weighted outputs are added to `onto` in ascending order."""

    route: Route
    experts: tuple[Expert, ...]
    activation: Activation
    onto: Node | None = None
    hidden_shares: tuple[int, ...] = ()  # set by sharding.py: the hidden values are gathered, as by AllGather

    def _width(self) -> int:
        return len(self.experts[0].down.weight)


@dataclass(frozen=True, eq=False, repr=False)
class AllGather(Unary):
    """The first `shares[rank]` values of each rank's `x`, in the order of the ranks."""

    shares: tuple[int, ...]

    def _width(self) -> int:
        return sum(self.shares)


@dataclass(frozen=True, eq=False, repr=False)
class Outputs(Unary):
    """The rows that get logits. Every later node has only those."""
