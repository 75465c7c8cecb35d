"""Estimates the memory that a request holds in the gateway. Sizes are CPython's, in bytes, rounded up."""

from baton_gateway.api.admission import AdmissionControl, Ticket
from baton_gateway.api.reply import Reply
from baton_gateway.fleet.dispatcher import MAX_UNREAD_TOKENS

PARSING_BYTES_PER_BYTE = 16  # of a body, while it is parsed and tokenized; token ids cost the most

_KEPT_BYTES_PER_BYTE = 4  # of a body, afterwards
_CHOICE = 8192  # its sequence, parser and attempt
_BIAS = 256
_TOKEN_ID = 64
_TOKEN = 400  # as a `Token` from a worker, or as a `TokenDelta`
_ALTERNATIVE = 130  # one entry of a token's `top_logprobs`
_PACKED_TOKEN = 40  # in a transcript
_PACKED_ALTERNATIVE = 18
_WRITTEN_SCORE = 200  # a prompt token or alternative, while the response is being encoded
_OUTPUT_STRIDE = 256  # output tokens reserved at a time for each choice


def _prompt_bytes(reply: Reply) -> int:
    generation = reply.generation
    lengths, alternatives = list(map(len, generation.prompts)), generation.sampling.prompt_logprobs
    held = sum(lengths) * _TOKEN_ID + sum(len(placed.image.pixels) for placed in generation.images)
    if not generation.score_prompts:
        return held
    # Streamed choices start in any order, but a whole response is encoded one prompt at a time.
    written = (sum(lengths) if reply.streamed else max(lengths)) * (alternatives + 2) * reply.num_score_lists
    return held + sum(lengths) * (_TOKEN + alternatives * _ALTERNATIVE) + written * _WRITTEN_SCORE


def _output_bytes(reply: Reply, tokens: int) -> int:
    generation = reply.generation
    alternatives = generation.sampling.logprobs or 0
    entries = 0 if generation.sampling.logprobs is None else alternatives + 1
    if not reply.keeps_output:
        return tokens * _TOKEN_ID + min(tokens, MAX_UNREAD_TOKENS) * entries * _ALTERNATIVE
    packed = tokens * (_TOKEN_ID + _PACKED_TOKEN + alternatives * _PACKED_ALTERNATIVE)
    longest_choice = min(tokens, max(group.max_tokens for group in generation.groups))
    return packed + longest_choice * (_TOKEN + entries * (_ALTERNATIVE + reply.LOGPROB_BYTES))


class MemoryReservation:
    """Reserves a request's memory with admission control, before any worker gets the request.

    Output with logprobs is reserved up to `max_tokens`. Other output is reserved a little ahead of what has
    been generated, because clients ask for far more than they use: often the whole remaining context.
    """

    __slots__ = (
        "_admission", "_choices", "_fixed_bytes", "_max_tokens", "_reply", "_stride", "_ticket",
        "num_reserved_tokens",
    )  # fmt: skip

    def __init__(self, reply: Reply, admission: AdmissionControl, ticket: Ticket, has_max_tokens: bool):
        generation = reply.generation
        self._reply = reply
        self._choices = reply.choices
        self._admission = admission
        self._ticket = ticket
        self._max_tokens = sum(group.max_tokens for group in generation.groups) * generation.n
        self._stride = len(generation.sequences) * _OUTPUT_STRIDE
        self._fixed_bytes = (
            ticket.body_size * _KEPT_BYTES_PER_BYTE
            + len(generation.sequences) * _CHOICE
            + len(generation.sampling.logit_bias) * _BIAS
            + sum(map(len, generation.sampling.bad_words)) * _TOKEN_ID
            + len(generation.sampling.allowed)
            + _prompt_bytes(reply)
        )
        reserves_all = has_max_tokens and generation.sampling.logprobs is not None
        self.num_reserved_tokens = self._max_tokens if reserves_all else min(self._max_tokens, self._stride)
        admission.hold_memory(ticket, self._fixed_bytes + _output_bytes(reply, self.num_reserved_tokens))

    def grow(self) -> None:
        """Extend the reservation if the output has outgrown it."""
        if (num_generated := self._choices.num_generated) > self.num_reserved_tokens:
            self.num_reserved_tokens = min(self._max_tokens, num_generated + self._stride)
            total = self._fixed_bytes + _output_bytes(self._reply, self.num_reserved_tokens)
            self._admission.hold_memory(self._ticket, total, running=True)
