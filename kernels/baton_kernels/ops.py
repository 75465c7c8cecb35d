"""The ops that a model is written in. Each is a node of its graph, and stands for the value that it computes.

A value is one float32 row for each token of the step. What differs between steps (tokens, positions, blocks,
rope regimes) never passes through a node, so a back end prepares the graph once and replays it.

Only fusion.py sets the fields below a `# Fused:` line. A node then also does the work of the nodes that it
absorbed, with the same bits. Class names and the order of fields enter the fingerprint (see `Graph.digest`).
"""

from dataclasses import dataclass, field, replace
from typing import Literal, dataclass_transform

from baton_kernels.weights import Weight


@dataclass(frozen=True)
class Rotation:
    """One RoPE regime. It rotates the first `2 * len(frequencies)` dimensions of a head, NeoX style."""

    frequencies: tuple[float, ...]  # each exact in float32
    factor: float = 1.0


@dataclass(frozen=True)
class RopeTable:
    rotations: tuple[Rotation, ...]  # one for each regime
    # The axis that each pair takes its position from: in an encoder a column of `EncoderInputs.ids`, and in a
    # language model (M-RoPE) one of the three in `Chunk.rope_positions`.
    axes: tuple[int, ...] = ()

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
        """How many values are normalized together: a row, a head or a group. The weights repeat."""
        return len(self.weight) // self.groups


@dataclass(frozen=True)
class Activation:
    """How a gate and an up value are combined.

    silu       silu(gate) * up
    gelu       gelu(gate) * up
    gelu_tanh  the same, in the tanh approximation
    clamped    g * sigmoid(alpha * g) * (u + 1), where g is at most `limit` and u within it of zero
    relu, sigmoid and identity are like silu.
    """

    kind: Literal["silu", "gelu", "gelu_tanh", "clamped", "relu", "sigmoid", "identity"] = "silu"
    alpha: float = 1.0
    limit: float = 0.0


@dataclass(frozen=True)
class LoraTarget:
    """The place of a pair of LoRA matrices in an adapter. The fields are those of the `Lora` op."""

    target: int
    rank: int
    first_output: int = 0


@dataclass(frozen=True)
class Projection:
    weight: Weight
    bias: Weight | None = None
    # Does the work of a `Lora` op after the bias. All of an op's experts have it, or none.
    # A `Linear` gets it only by fusion.
    lora: LoraTarget | None = None

    def __getitem__(self, outputs: slice) -> "Projection":
        first = range(len(self.weight))[outputs].start
        lora = self.lora and replace(self.lora, first_output=self.lora.first_output + first)
        return Projection(self.weight[outputs], self.bias and self.bias[outputs], lora)


@dataclass(frozen=True)
class Expert:
    gate: Projection
    up: Projection | None  # None reuses the gate's output, which with relu gives squared ReLU
    down: Projection


@dataclass_transform(eq_default=False, frozen_default=True)
@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An op. Every subclass is a frozen dataclass that compares by identity."""

    width: int = field(init=False)
    inputs: dict[str, "Node"] = field(init=False)

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)

    def __post_init__(self) -> None:
        # Computed eagerly, because a lazy width would recurse through the whole model.
        inputs = {name: part for name, part in vars(self).items() if isinstance(part, Node)}
        vars(self).update(width=self._width(), inputs=inputs)

    def _width(self) -> int:
        raise NotImplementedError

    def __add__(self, other: "Node") -> "Node":
        return Add(self, other)

    def __mul__(self, factor: float | Weight) -> "Node":
        return Mul(self, factor)

    __rmul__ = __mul__


class Unary(Node):
    """An op whose main input is `x`. By default it has the same width."""

    x: Node

    def _width(self) -> int:
        return self.x.width


class Embed(Node):
    table: Weight
    column: int = 0  # of `EncoderInputs.ids`. A language model has only its tokens

    def _width(self) -> int:
        return self.table.shape[1]


class HiddenStates(Node):
    """Rows that come with a step's inputs: an MTP head's hidden states, patches, or weights for pooling."""

    size: int

    def _width(self) -> int:
        return self.size


class Splice(Unary):
    """The rows of `x`, except where the step brings an image's embeddings in `Chunk.images`."""


class Norm(Unary):
    norm: RMSNorm


class LayerNorm(Unary):
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the whole row."""

    weight: Weight
    bias: Weight | None
    eps: float


class Linear(Unary):
    """x @ weight.T + bias"""

    projection: Projection
    # Fused: residual + activation(projection(norm(x)), up(norm(x))), where a missing `up` counts as 1
    norm: RMSNorm | None = None
    up: Projection | None = None
    activation: Activation | None = None
    residual: Node | None = None

    def _width(self) -> int:
        return len(self.projection.weight)


class Lora(Unary):
    """Adds each row's own LoRA adapter to a projection's result: onto + (x @ A.T) @ B.T.

    `Runner.load_adapter` supplies A and B. They, `x` and the inner product are rounded to the model's dtype.
    A row's bits depend neither on its adapter's slot nor on `rank`, and a row without an adapter gets `onto`.
    """

    onto: Node
    target: int  # names this op's matrices in an adapter
    rank: int  # the most rows that A may have
    first_output: int = 0  # set by sharding.py: the first row of B that this rank uses

    @property
    def lora(self) -> LoraTarget:
        return LoraTarget(self.target, self.rank, self.first_output)

    def _width(self) -> int:
        return self.onto.width


class Replaced(Unary):
    """The base of the ops for which each row's adapter may bring a `Replacement`: some rows of a weight."""

    target: int  # names that replacement in an adapter


class ReplacedEmbeddings(Replaced):
    """The rows of `x`, except where the adapter has its own for the token, which are in the model's dtype."""

    capacity: int  # the most tokens that an adapter may replace
    vocabulary: int


class ReplacedLogits(Replaced):
    """`onto`, except that the logits of the adapter's own tokens are x @ rows.T, in the model's dtype."""

    onto: Node
    capacity: int
    first_output: int = 0  # set by sharding.py: the token of this rank's first column

    def _width(self) -> int:
        return self.onto.width


class ReplacedScale(Replaced):
    """x * weight, or times the adapter's one row. Both repeat along `x`, like the weights of a norm."""

    weight: Weight


class HeadLinear(Unary):
    """Multiplies each head by a matrix of its own, as absorbed MLA needs."""

    weights: tuple[Weight, ...]

    def _width(self) -> int:
        return len(self.weights) * len(self.weights[0])


class Glu(Unary):
    """A gated linear unit. `x` is the gate, and is broadcast if its width is 1."""

    up: Node
    activation: Activation

    def _width(self) -> int:
        return self.up.width


class Activate(Unary):
    """An activation with no gate: a `Glu` whose `up` is 1."""

    activation: Activation


class Clamp(Unary):
    low: float
    high: float


class Add(Unary):
    y: Node


class Mul(Unary):
    factor: float | Weight  # a weight must be a scalar


class MulByPosition(Unary):
    """x * (1 + beta * log(1 + position // period))"""

    beta: float
    period: int


class Softcap(Unary):
    """cap * tanh(x / cap)"""

    cap: float


class Slice(Unary):
    start: int
    stop: int

    def _width(self) -> int:
        return self.stop - self.start


class Concat(Unary):
    """Concatenates `x` and `y` head by head."""

    y: Node
    heads: int

    def _width(self) -> int:
        return self.x.width + self.y.width


class Rope(Unary):
    table: RopeTable
    head_size: int


class CacheWrite(Node):
    """Writes the step's keys and values to a layer of the KV cache. It has no value, but names that layer."""

    k: Node
    v: Node
    head_size: int
    # Fused: the keys are rope(norm(k))
    norm: RMSNorm | None = None
    rope: RopeTable | None = None
    all_heads: int | None = None  # set by sharding.py: the KV heads of the unsharded layer

    @property
    def heads(self) -> int:
        return self.k.width // self.head_size

    @property
    def value_size(self) -> int:
        return self.v.width // self.heads

    def _width(self) -> int:
        return 0


class Attention(Unary):
    """Causal attention of the queries `x` over the KV cache. Consecutive query heads share a KV head."""

    kv: CacheWrite
    scale: float
    window: int | None = None  # keys that a query sees, its own included
    sinks: Weight | None = None  # for each query head, a logit that joins the softmax but has no value
    # A query in one of `Chunk.images` also sees that run's later keys. The window limits only earlier keys.
    sees_whole_images: bool = False
    # Fused: the queries are rope(norm(x))
    norm: RMSNorm | None = None
    rope: RopeTable | None = None

    @property
    def gqa(self) -> int:
        """The number of query heads for each KV head."""
        return self.x.width // self.kv.k.width

    def _width(self) -> int:
        return self.gqa * self.kv.v.width


class SelfAttention(Unary):
    """An encoder's attention of the queries `x` over their own sequence, with no cache.

    Consecutive query heads share a KV head. Queries, keys and values are rounded to the model's dtype.
    """

    k: Node
    v: Node
    head_size: int
    scale: float
    causal: bool = False
    window: int | None = None  # a query sees the keys that are fewer than this many positions away
    # [heads, 2 * reach + 1] in float32, added to the scaled scores. A key's column is `reach` plus its
    # position minus the query's, clamped to the table.
    distance_bias: Weight | None = None

    @property
    def gqa(self) -> int:
        """The number of query heads for each KV head."""
        return self.x.width // self.k.width


class Conv(Unary):
    """A causal depthwise convolution. Its state is the last `taps - 1` inputs."""

    weight: Weight  # [channels, taps], the oldest first
    bias: Weight | None = None
    silu: bool = False


class Scan(Unary):
    """A linear recurrence. Each head has a state S of [key size, value size], and `x` holds the values.

        step = softplus(dt + dt_bias)
        S = S * exp(rate * step)
        S = S + outer(k, step * x)                       Mamba-2
        S = S + outer(k, sigmoid(beta) * (x - k @ S))    with `beta`: the gated delta rule
        out = q @ S + skip * x

    Consecutive heads share a head of `q` and `k`, or with `tiled` they take them round-robin.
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


class Route(Unary):
    """Chooses each row's top-k experts from the router's logits `x`. Ties go to the lowest id.

    A row holds the chosen ids in ascending order and then their weights: the scores, scaled to sum to 1 if
    `normalize`, times `scales`. The selection bias affects only the choice. With `groups`, only the
    `top_groups` groups whose best two experts have the largest sum are eligible.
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


class Experts(Unary):
    """A mixture of experts (MoE). Their weighted outputs are added to `onto` in order of expert id."""

    route: Route
    experts: tuple[Expert, ...]
    activation: Activation
    onto: Node | None = None
    hidden_shares: tuple[int, ...] = ()  # set by sharding.py: `AllGather.shares` for the hidden values

    def _width(self) -> int:
        return len(self.experts[0].down.weight)


class AllGather(Unary):
    """Concatenates the first `shares[rank]` columns of each rank's `x`, in rank order."""

    shares: tuple[int, ...]

    def _width(self) -> int:
        return sum(self.shares)


class Outputs(Unary):
    """Selects the rows that need logits. Every later node has only those rows."""


class Pool(Unary):
    """Turns each of an encoder's sequences into one row. Every later node has only those rows.

    With `size`, it pools each run of that many rows instead, and every sequence is a whole number of runs.
    A mean adds its rows in order and then divides, and "concat" lays them side by side. All of a graph's
    pools have one size.
    """

    kind: Literal["first", "last", "mean", "max", "concat"]
    size: int | None = None

    def _width(self) -> int:
        return self.x.width * (self.size if self.size and self.kind == "concat" else 1)
