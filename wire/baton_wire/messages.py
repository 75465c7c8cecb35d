"""The messages that cross a socket, except for `tokens.Tokens`.

An *attempt* is one choice of one request on one decode worker; a failover starts a new one. A *transfer* is
one range of blocks that an attempt asks for. Both are named by strings that are never used twice.
"""

from dataclasses import dataclass
from typing import Literal

from baton_wire.identity import Identity
from baton_wire.metadata import BlockMetadata, Fingerprint, Regime

HEARTBEAT_SECONDS = 0.2
SILENCE_SECONDS = 6.0  # a peer that says nothing for this long counts as frozen
DEAD_LINK_SECONDS = 3.0  # without a `Receipt`; it is mended before decode gives up on its transfers

Role = Literal["prefill", "decode"]
Phase = Literal["queue", "prefill", "transfer"]
FinishReason = Literal["stop", "length"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
FailureCode = Literal["invalid_request", "kv_mismatch", "not_finite", "step_failed"]


@dataclass(frozen=True, slots=True, order=True)
class Served:
    """A gateway's choice of the fingerprint that new requests get. The greatest is the latest."""

    number: int = 0  # of choices that the fleet has made
    fingerprint: str = ""
    previous: str = ""


@dataclass(frozen=True, slots=True)
class Ping:
    """Gateway to worker, every heartbeat. A worker drops the requests of a gateway that falls silent."""

    served: Served = Served()


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """Worker to gateway: at first contact before anything else, then every heartbeat, in long steps too."""

    protocol: int
    role: Role
    # New when the worker restarts or has dropped this gateway. Whatever an earlier session held is gone.
    session: str
    pid: int
    state: Literal["ready", "draining"]
    fingerprint: Fingerprint
    context_limit: int
    vocab_size: int
    steps: int
    running: int
    waiting: int
    blocks_in_use: int
    blocks_total: int
    counters: dict[str, int]  # totals since boot, such as `computed_tokens`
    device: str = ""  # instruction set or GPU
    identity: Identity | None = None  # added by the endpoint
    boot: str = ""  # likewise; new when the worker restarts, which in a container its pid is not
    unreachable: tuple[str, ...] = ()  # decode workers from which a prefill worker gets no `Receipt`
    ranks: int = 1
    # The endpoint adds these three.
    served: Served = Served()  # the latest that any gateway has sent, so that gateways agree
    gaps: int = 0  # how often a message of this session went missing; each time the worker dropped its work
    resets: int = 0  # how many `Reset` messages this session has brought


@dataclass(frozen=True, slots=True)
class Sampling:
    """What all the choices of a request draw by."""

    seed: int = 0  # from 0 to 2**64 - 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    stop_tokens: tuple[int, ...] = ()  # the model's EOS ids too, unless they are ignored
    logprobs: int | None = None  # how many alternatives; None also leaves out the token's own
    grammar: str | None = None  # in llguidance's form
    prompt_logprobs: int = 0  # how many alternatives to a token that is scored
    logprobs_mode: LogprobsMode = "raw_logprobs"


@dataclass(frozen=True, slots=True)
class Choice:
    attempt: str
    number: int = 0  # among its prompt's choices; it keys the draws
    output: tuple[int, ...] = ()  # so far, after a failover
    score_from: int | None = None  # also report the given tokens from this index on (1 or more)


@dataclass(frozen=True, slots=True)
class PromptChoices:
    tokens: list[int]
    max_tokens: int  # counted from its end; 0 only scores it
    choices: list[Choice]
    ordinal: int = 0  # how many equal prompts come before it in the request; it keys the draws


@dataclass(frozen=True, slots=True)
class Generate:
    """Gateway to decode: start attempts. A large request comes in several of these."""

    request: str  # the worker is shared equally among requests
    prompts: list[PromptChoices]
    sampling: Sampling
    salt: str = ""


@dataclass(frozen=True, slots=True)
class Accepted:
    """Decode to gateway: nothing is left that could refuse the attempt's request."""

    attempt: str


@dataclass(frozen=True, slots=True)
class Cancel:
    """Gateway to decode: end the attempt. To prefill: drop its transfers and its warming."""

    attempt: str


@dataclass(frozen=True, slots=True)
class Reset:
    """Gateway to either worker: forget the prefix cache. What is running goes on."""


@dataclass(frozen=True, slots=True)
class Need:
    """Decode to gateway: blocks are reserved for tokens [start, end). Answered by `Prefill` or `Abandon`."""

    attempt: str
    transfer: str
    start: int
    end: int
    regime: Regime


@dataclass(frozen=True, slots=True)
class Nearing:
    """Decode to gateway: the attempt will soon need tokens [0, end) in another regime. Leads to `Warm`."""

    attempt: str
    end: int
    regime: Regime


@dataclass(frozen=True, slots=True)
class Prefill:
    """Gateway to prefill: ship the blocks of `tokens[start:]` to `address`."""

    request: str
    attempt: str
    transfer: str
    tokens: list[int]  # [0, end) of the `Need`
    start: int
    regime: Regime
    salt: str
    address: str
    fingerprint: str  # digest of decode's; a prefill worker with another one only makes its offer


@dataclass(frozen=True, slots=True)
class Warm:
    """Gateway to prefill: when idle, compute these tokens into the prefix cache. Nothing is sent back."""

    request: str
    attempt: str
    tokens: list[int]
    regime: Regime
    salt: str


@dataclass(frozen=True, slots=True)
class Abandon:
    """A transfer will not complete. Either worker tells the gateway, which tells the other.

    Decode then computes the rest, and counts a recompute under `reason`. Without a reason nothing is
    counted: no prefill worker was within reach, it had far more to compute, or decode itself withdrew.
    """

    attempt: str
    transfer: str
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Offer:
    """Prefill to decode, before it computes: the metadata of the whole range."""

    metadata: BlockMetadata
    host: str = ""  # decode makes way for a prefill worker on its own


@dataclass(frozen=True, slots=True)
class Blocks:
    """Prefill to decode. The blocks' bytes follow in a frame of their own."""

    metadata: BlockMetadata


@dataclass(frozen=True, slots=True)
class Pending:
    """Prefill to decode, every heartbeat: these transfers are queued or under way."""

    transfers: list[str]


@dataclass(frozen=True, slots=True)
class Receipt:
    """Decode to prefill, for every message. A connection can go dead without either end being told."""


@dataclass(frozen=True, slots=True)
class Judged:
    """Decode to gateway, once a transfer. Unless it was accepted, the gateway sends prefill an `Abandon`."""

    attempt: str
    transfer: str
    verdict: Literal["accepted", "recomputed", "rejected"]
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Entered:
    """Either worker to gateway, for metrics: what the attempt's first token now waits for.

    Computing its prompt is `prefill`. `transfer` begins when a prefill worker has only sending left to do.
    """

    attempt: str
    phase: Phase


@dataclass(frozen=True, slots=True)
class Failed:
    """Decode to gateway: the attempt is over, and another would end the same way."""

    attempt: str
    code: FailureCode
    message: str  # for the client
