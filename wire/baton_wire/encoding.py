"""The messages between a gateway and the workers of an embedder or a reranker.

A request's sequences travel in parts. Here an *attempt* is one part on one worker, which `Cancel` ends, and
which is answered by `Encoded` or `Failed`.
"""

from dataclasses import dataclass

from baton_wire.scheduling import DEFAULT_CLASS, SchedulingClass

TOKEN_DTYPE = "<i4"
ROW_DTYPE = "<f4"


@dataclass(frozen=True, slots=True)
class PackedSequence:
    """One sequence, in a ninth of the memory that a list of its tokens would take."""

    tokens: bytes  # of `TOKEN_DTYPE`
    token_types: bytes = b""  # a byte for each token; empty if all are 0
    prompt_length: int = 0  # the leading tokens that are the model's prompt

    @property
    def length(self) -> int:
        return len(self.tokens) // 4


@dataclass(frozen=True, slots=True)
class Encode:
    """Gateway to prefill: run these sequences through the encoder."""

    attempt: str
    sequences: list[PackedSequence]
    request_tokens: int  # in all the parts of the request, since short requests go first
    scheduling: SchedulingClass = DEFAULT_CLASS


@dataclass(frozen=True, slots=True)
class Encoded:
    """Prefill to gateway: a row for each sequence of the attempt, end to end."""

    attempt: str
    rows: bytes  # of `ROW_DTYPE`
