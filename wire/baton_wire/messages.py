"""The messages between the services. Class and field names are on the wire.

`tokens`, `encoding` and `versions.messages` have the rest: a step's tokens, encoders' work, and updates.

An *attempt* is one choice of one request on one decode worker; a failover starts a new one. A *transfer* is
one range of blocks that an attempt asks for. Each has an id that is never reused.
"""

from dataclasses import dataclass
from typing import Literal

from baton_wire.identity import Identity
from baton_wire.images import PromptImage
from baton_wire.metadata import BlockMetadata, Fingerprint, Regime
from baton_wire.scheduling import DEFAULT_CLASS, SchedulingClass
from baton_wire.versions.messages import Fetch, Holdings, Piece, Wants

HEARTBEAT_SECONDS = 0.2
SILENCE_SECONDS = 6.0  # a peer that sends nothing for this long counts as frozen
DEAD_LINK_SECONDS = 3.0  # without a `Receipt`; prefill reconnects before decode gives up on a transfer

Role = Literal["prefill", "decode"]
Phase = Literal["queue", "prefill", "transfer"]
FinishReason = Literal["stop", "length"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
ContextBound = Literal["model", "max_model_len", "kv_cache_memory"]  # what sets a context limit
FailureCode = Literal["invalid_request", "kv_mismatch", "not_finite", "step_failed", "version_unavailable"]


@dataclass(frozen=True, slots=True, order=True)
class Served:
    """The fingerprint that gateways give to new requests. Of two values, the greater is the more recent."""

    number: int = 0  # how many times the fleet has chosen a fingerprint
    fingerprint: str = ""
    previous: str = ""


@dataclass(frozen=True, slots=True)
class Ping:
    """Gateway to worker, every heartbeat. A worker drops the requests of a gateway that falls silent."""

    served: Served = Served()
    wants: Wants | None = None


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """Worker to gateway: its state. It opens a session, and repeats every heartbeat, even during a step."""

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
    identity: Identity | None = None
    boot: str = ""  # changes when the worker restarts; in a container, its pid does not
    unreachable: tuple[str, ...] = ()  # decode workers from which a prefill worker gets no `Receipt`
    ranks: int = 1
    served: Served = Served()  # the latest that any gateway has sent, so that gateways agree
    gaps: int = 0  # messages lost in this session; at each loss, the worker dropped the gateway's requests
    resets: int = 0  # `Reset` messages received in this session
    context_bound: ContextBound = "model"
    holdings: Holdings | None = None  # None from a worker that runs only its original weights


@dataclass(frozen=True, slots=True)
class Sampling:
    """The sampling parameters that all the choices of a request share."""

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
    stop_tokens: tuple[int, ...] = ()  # includes the model's EOS ids, unless the request ignores them
    logprobs: int | None = None  # top alternatives to report; None also omits the sampled token's own
    grammar: str | None = None  # in llguidance's format
    prompt_logprobs: int = 0  # top alternatives to report for each scored prompt token
    logprobs_mode: LogprobsMode = "raw_logprobs"
    bad_words: tuple[tuple[int, ...], ...] = ()  # sequences of two or more tokens that the output never has
    allowed: bytes = b""  # a bit for each token of the vocabulary, lowest first; empty allows them all


@dataclass(frozen=True, slots=True)
class Choice:
    attempt: str
    number: int = 0  # its index among the prompt's choices, which keys the sampling noise
    output: tuple[int, ...] = ()  # the tokens that were generated before a failover
    score_from: int | None = None  # also score the prompt and `output`, from this index (1 or more) on


@dataclass(frozen=True, slots=True)
class PromptChoices:
    tokens: list[int]
    max_tokens: int  # to generate after the prompt; 0 only scores it
    choices: list[Choice]
    ordinal: int = 0  # how many equal prompts precede it in the request, which keys the sampling noise
    images: tuple[PromptImage, ...] = ()


@dataclass(frozen=True, slots=True)
class Generate:
    """Gateway to decode: start attempts. A large request comes in several of these."""

    request: str  # the id by which the scheduler shares the worker equally
    prompts: list[PromptChoices]
    sampling: Sampling
    salt: str = ""
    scheduling: SchedulingClass = DEFAULT_CLASS
    fingerprint: str = ""  # of the weights to run it on; empty for the worker's current ones
    adapter: str = ""  # the digest of its LoRA adapter, if it has one


@dataclass(frozen=True, slots=True)
class Accepted:
    """Decode to gateway: the attempt's request has passed every check that could refuse it."""

    attempt: str


@dataclass(frozen=True, slots=True)
class Cancel:
    """Gateway to decode: end the attempt. To prefill: drop its transfers and its warming."""

    attempt: str


@dataclass(frozen=True, slots=True)
class Reset:
    """Gateway to either worker: reset the prefix cache. Running requests continue."""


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
    """Gateway to prefill: compute `tokens`, and send the KV of `tokens[start:]` to decode at `address`."""

    request: str
    attempt: str
    transfer: str
    tokens: list[int]  # [0, end) of the `Need`
    start: int
    regime: Regime
    salt: str
    address: str
    fingerprint: str  # decode's digest; a prefill worker with another one sends only the `Offer`
    scheduling: SchedulingClass = DEFAULT_CLASS
    adapter: str = ""
    images: tuple[PromptImage, ...] = ()  # those that begin within `tokens`


@dataclass(frozen=True, slots=True)
class Warm:
    """Gateway to prefill: when idle, compute these tokens into the prefix cache. Nothing is sent back."""

    request: str
    attempt: str
    tokens: list[int]
    regime: Regime
    salt: str
    fingerprint: str = ""
    adapter: str = ""
    images: tuple[PromptImage, ...] = ()


@dataclass(frozen=True, slots=True)
class Abandon:
    """A transfer will not complete. Either worker tells the gateway, which tells the other.

    Decode then computes the rest, and counts a recompute under `reason`. There is no reason, and no count, if
    no prefill worker was reachable, if it would compute far more than decode, or if decode itself withdrew.
    """

    attempt: str
    transfer: str
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Offer:
    """Prefill to decode, before it computes: the metadata of the whole range."""

    metadata: BlockMetadata
    host: str = ""  # if decode is on the same host, it yields its cores to the prefill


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
    """Decode to prefill: acknowledges each message, since a connection can die without either end knowing."""


@dataclass(frozen=True, slots=True)
class Judged:
    """Decode to gateway: the verdict on a transfer. Unless it is `accepted`, prefill gets an `Abandon`."""

    attempt: str
    transfer: str
    verdict: Literal["accepted", "recomputed", "rejected"]
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Entered:
    """Either worker to gateway, for TTFT metrics: the phase that the attempt has reached.

    `prefill` begins with the prompt's first chunk, and `transfer` when only sending its KV remains.
    """

    attempt: str
    phase: Phase


@dataclass(frozen=True, slots=True)
class Failed:
    """Worker to gateway: the attempt has failed. Only after `version_unavailable` could a retry succeed."""

    attempt: str
    code: FailureCode
    message: str  # for the client


ControlMessage = (
    Ping | Heartbeat | Generate | Accepted | Cancel | Need | Nearing | Prefill | Warm | Abandon
    | Offer | Blocks | Pending | Receipt | Judged | Entered | Failed | Reset | Fetch | Piece
)  # fmt: skip
