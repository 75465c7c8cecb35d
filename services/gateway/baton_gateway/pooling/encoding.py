"""The gateway's state of one request to an encoder: its sequences in parts, and the rows that come back."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from baton_gateway.errors import ApiError
from baton_gateway.pooling.text import Tokenized
from baton_wire.encoding import ROW_DTYPE, TOKEN_DTYPE, PackedSequence
from baton_wire.scheduling import SchedulingClass

# A part is about one step of a GPU. It is also the most that is computed again after a worker is lost.
_PART_TOKENS = 8192
_PART_SEQUENCES = 256
_SEQUENCE_BYTES = 192  # a `PackedSequence`, without its tokens
TOKEN_BYTES = 5  # its id and its type


class RequestPart(NamedTuple):
    start: int  # the index of its first sequence in the request
    sequences: list[PackedSequence]


class Encoding:
    def __init__(
        self,
        request_id: str,
        fingerprint: str,
        scheduling: SchedulingClass,
        width: int,
        sequences: Iterable[Tokenized],
    ) -> None:
        """Only workers with `fingerprint` run it, so that its rows can be compared with each other."""
        self.request_id = request_id
        self.fingerprint = fingerprint
        self.scheduling = scheduling
        self.unsent: deque[RequestPart] = deque()
        self.num_sequences = self.num_tokens = 0
        room = 0
        for index, (tokens, token_types, prompt_length) in enumerate(sequences):
            if len(tokens) > room or len(self.unsent[-1].sequences) == _PART_SEQUENCES:
                self.unsent.append(RequestPart(index, []))
                room = _PART_TOKENS
            packed = np.array(tokens, TOKEN_DTYPE).tobytes()
            self.unsent[-1].sequences.append(PackedSequence(packed, bytes(token_types or ()), prompt_length))
            room -= len(tokens)
            self.num_sequences, self.num_tokens = index + 1, self.num_tokens + len(tokens)
        self.rows = np.empty((self.num_sequences, width), ROW_DTYPE)  # its pages take memory once written
        self.num_missing_rows = self.num_sequences
        self.arrival_time = time.monotonic()
        self.attempts: set[str] = set()  # the running ones
        self.num_attempts = 0
        self.losses: Counter[str | None] = Counter()  # of workers or messages since its last rows, by code
        self.worker_addresses: dict[str, None] = {}  # for its line in the log
        self.error: ApiError | None = None
        self.has_ended = asyncio.Event()

    @property
    def memory(self) -> int:
        return self.rows.nbytes + self.num_sequences * _SEQUENCE_BYTES + self.num_tokens * TOKEN_BYTES

    def fill(self, part: RequestPart, rows: bytes) -> None:
        """Take a part's rows from a worker. Raises `ValueError` if they have the wrong size."""
        own = self.rows[part.start : part.start + len(part.sequences)]
        own[:] = np.frombuffer(rows, ROW_DTYPE).reshape(own.shape)
        self.num_missing_rows -= len(own)
        self.losses.clear()
        if not self.num_missing_rows:
            self.has_ended.set()
