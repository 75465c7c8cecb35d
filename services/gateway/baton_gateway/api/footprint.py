"""The memory that a request holds in the gateway. Sizes are those of CPython's objects, rounded up."""

from baton_gateway.api.admission import AdmissionControl, Ticket
from baton_gateway.api.reply import Reply
from baton_gateway.fleet.dispatcher import MAX_UNREAD_TOKENS

PARSED_BODY = 16  # for each byte of a body while it is parsed and tokenized; token ids take the most

_KEPT_BODY = 4  # for each of its bytes afterwards
_CHOICE = 8192  # its sequence, parser and attempt
_BIAS = 256
_TOKEN_ID = 64
_TOKEN = 400  # as a worker reported it, or as a step
_ALTERNATIVE = 130  # likewise
_PACKED_TOKEN = 40  # in a transcript
_PACKED_ALTERNATIVE = 18
_WRITTEN_SCORE = 200  # a prompt's token or alternative, while the response is written
_OUTPUT_STRIDE = 256  # tokens of each choice that are counted ahead


def _prompt_bytes(reply: Reply) -> int:
    generation = reply.choices.generation
    lengths, alternatives = list(map(len, generation.prompts)), generation.sampling.prompt_logprobs
    held = sum(lengths) * _TOKEN_ID
    if not generation.score_prompts:
        return held
    # A stream's choices begin in any order. A whole response is written one prompt at a time.
    written = (sum(lengths) if reply.streamed else max(lengths)) * (alternatives + 2) * reply.score_lists
    return held + sum(lengths) * (_TOKEN + alternatives * _ALTERNATIVE) + written * _WRITTEN_SCORE


def _output_bytes(reply: Reply, tokens: int) -> int:
    generation = reply.choices.generation
    alternatives = generation.sampling.logprobs or 0
    entries = 0 if generation.sampling.logprobs is None else alternatives + 1
    if not reply.keeps_output:
        return tokens * _TOKEN_ID + min(tokens, MAX_UNREAD_TOKENS) * entries * _ALTERNATIVE
    packed = tokens * (_TOKEN_ID + _PACKED_TOKEN + alternatives * _PACKED_ALTERNATIVE)
    longest_choice = min(tokens, max(group.max_tokens for group in generation.groups))
    return packed + longest_choice * (_TOKEN + entries * (_ALTERNATIVE + reply.LOGPROB_BYTES))


class MemoryReservation:
    """Counts a request against the gateway's memory, before any worker hears of it.

    Log-probabilities are counted up to the request's `max_tokens`. Other output is counted a little ahead of
    its length, because clients ask for far more than they use: often, for the rest of the context.
    """

    def __init__(self, reply: Reply, admission: AdmissionControl, ticket: Ticket, *, has_max_tokens: bool):
        generation = reply.choices.generation
        self._reply = reply
        self._admission = admission
        self._ticket = ticket
        self._most = sum(group.max_tokens for group in generation.groups) * generation.n
        self._stride = len(generation.sequences) * _OUTPUT_STRIDE
        self._fixed = (
            ticket.body_size * _KEPT_BODY
            + len(generation.sequences) * _CHOICE
            + len(generation.sampling.logit_bias) * _BIAS
            + _prompt_bytes(reply)
        )
        in_full = has_max_tokens and generation.sampling.logprobs is not None
        self.counted_tokens = self._most if in_full else min(self._most, self._stride)
        admission.hold_memory(ticket, self._fixed + _output_bytes(reply, self.counted_tokens))

    def grow(self) -> None:
        """Count further output, if all that was counted has been generated."""
        if (num_generated := self._reply.choices.num_generated) > self.counted_tokens:
            self.counted_tokens = min(self._most, num_generated + self._stride)
            total = self._fixed + _output_bytes(self._reply, self.counted_tokens)
            self._admission.hold_memory(self._ticket, total, running=True)
