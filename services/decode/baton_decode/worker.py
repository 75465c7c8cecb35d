"""The decode worker: it turns requests into sequences, steps the engine, and sends the tokens back."""

import logging
from collections import defaultdict

from baton_decode.attempt import Attempt, PendingAttempt, Request, reason_to_refuse, reported_range
from baton_decode.grammar import GrammarCompiler, GrammarError
from baton_decode.scores import ScoreCache, ScoreCursor
from baton_decode.settings import DecodeSettings
from baton_decode.transfers import IncomingTransfers
from baton_engine.adapters.adapter import Adapter
from baton_engine.engine import Engine
from baton_engine.sampling import SamplingRules
from baton_engine.sequence import Sequence
from baton_engine.step import StepOutput
from baton_engine.tokens import Prompt
from baton_kernels.step import SampledToken
from baton_wire import messages
from baton_wire.cache_key import CacheKey
from baton_wire.codec import Message
from baton_wire.messages import Failed, FinishReason, Generate
from baton_wire.metadata import Mismatch
from baton_wire.tokens import Token, Tokens
from baton_worker.worker import BaseWorker, WorkerHost

logger = logging.getLogger(__name__)

_MAX_CACHED_SCORES_PER_STEP = 1024  # so that a long prompt from the score cache holds up no stream
_NEARING_TOKENS = 512  # this close to the rope boundary, a crossing is likely enough to prepare for


def _wire_token(
    attempt: str, index: int, sampled: SampledToken, finish: FinishReason | None = None, num_cached: int = 0
) -> Token:
    token, logprob, top, rank = sampled
    return Token(attempt, index, token, logprob if rank else None, top, finish, num_cached, rank)


class DecodeWorker(BaseWorker):
    def __init__(
        self, engine: Engine, host: WorkerHost, settings: DecodeSettings, grammars: GrammarCompiler
    ) -> None:
        super().__init__("decode", engine)
        self._host = host
        self._settings = settings
        self._grammars = grammars
        self._transfers = IncomingTransfers(engine, host, settings.on_mismatch, self._reject)
        self._scores = ScoreCache()
        self._requests: dict[tuple[bytes, str], Request] = {}  # by gateway and id
        self._compiling: set[Request] = set()
        self._request_of: dict[str, Request] = {}  # by the id of each attempt, started or not
        self._awaiting_scores: dict[str, tuple[PendingAttempt, ScoreCursor]] = {}
        self._attempts: dict[str, Attempt] = {}  # those in the engine
        self._attempt_of: dict[Sequence, Attempt] = {}

    # What the main loop calls

    def has_requests(self) -> bool:
        return bool(self._requests)

    def check_timeouts(self) -> None:
        self._transfers.give_up_on_stalled()

    def awaits(self, transfer: str) -> bool:
        return transfer in self._transfers

    def receive(
        self, peer: bytes, message: Message, payload: memoryview, adapter: Adapter | None = None
    ) -> None:
        match message:
            case Generate():
                self.generate(message, peer, adapter)
            case messages.Cancel(attempt):
                self._cancel(attempt)
            case messages.Offer() | messages.Blocks() | messages.Pending():
                self._transfers.receive(peer, message, payload)
            case messages.Abandon():
                self._transfers.on_abandoned(message)
            case messages.Reset():
                self.engine.reset_prefix_cache()
                self._scores = ScoreCache()
                for running in self._attempts.values():
                    running.score_cursor = None  # or it would fill the new cache

    def drop_requests_of(self, gateway: bytes) -> None:
        for name in [name for name, request in self._request_of.items() if request.gateway == gateway]:
            self._cancel(name)

    def step(self) -> float:
        self._transfers.catch_up()
        self._start_compiled_requests()
        has_more_scores = self._send_cached_scores()
        output = self.engine.step(self)
        self._report(output)
        return 0 if has_more_scores else output.idle_seconds

    # What the engine calls during a step

    def on_admitted(self, sequence: Sequence) -> None:
        """Ask a prefill worker for the prompt's whole blocks, unless few tokens and no image are left."""
        attempt, num_computed = self._attempt_of[sequence], sequence.num_computed_tokens
        if attempt.num_cached_tokens is None:
            attempt.num_cached_tokens = min(num_computed, len(sequence.prompt.tokens))
        end, local_tokens = self.engine.transfer_end(sequence), self._settings.local_prefill_tokens
        if end <= num_computed or local_tokens >= self.engine.spec.context_limit:
            return  # under such a limit, even images are computed here
        is_long = sequence.next_output_index - num_computed > local_tokens
        if is_long or self.engine.lacks_embeddings(sequence, end):
            self._transfers.ask(attempt, end)

    def on_preempted(self, sequence: Sequence) -> None:
        self._transfers.withdraw(self._attempt_of[sequence])

    def on_first_chunk(self, sequence: Sequence) -> None:
        attempt = self._attempt_of[sequence]
        self._host.send(attempt.request.gateway, messages.Entered(attempt.id, "prefill"))

    # Starting attempts

    def generate(self, message: Generate, gateway: bytes, adapter: Adapter | None = None) -> None:
        """Start a message's attempts. A request's adapter is the one that comes with its first message."""
        names = [choice.attempt for prompt in message.prompts for choice in prompt.choices]
        if not names or len(set(names)) < len(names) or any(name in self._request_of for name in names):
            return
        if reason := reason_to_refuse(message, self.engine):
            for name in names:
                self._host.send(gateway, Failed(name, "invalid_request", reason))
            return
        if (request := self._requests.get((gateway, message.request))) is None:
            grammar = None if message.sampling.grammar is None else self._grammars.compile(message.sampling)
            if grammar:
                grammar.add_done_callback(self._host.wake)
            request = Request(message.request, gateway, SamplingRules(message.sampling), grammar, adapter)
            self._requests[gateway, request.id] = request
        request.attempts.update(names)
        self._request_of |= dict.fromkeys(names, request)
        if request.pending_grammar is None:
            self._start(message, request)
        else:
            request.queued.append(message)
            self._compiling.add(request)

    def _start_compiled_requests(self) -> None:
        for request in list(self._compiling):
            if request.pending_grammar is None or not request.pending_grammar.done():
                continue
            self._compiling.remove(request)
            try:
                request.rules.constraint, request.pending_grammar = request.pending_grammar.result(), None
            except GrammarError as error:
                for name in list(request.attempts):
                    self._fail(name, "invalid_request", str(error))
            else:
                while request.queued:
                    self._start(request.queued.pop(0), request)

    def _start(self, message: Generate, request: Request) -> None:
        for given in message.prompts:
            key = CacheKey(message.salt)
            prompt = Prompt(
                given.tokens,
                request.id,
                key,
                given.ordinal,
                message.scheduling,
                request.adapter,
                given.images,
            )
            for choice in given.choices:
                if choice.attempt not in request.attempts or choice.attempt in self._attempts:
                    continue  # it was cancelled while the grammar compiled
                reported = reported_range(given, choice, self.engine.spec.context_limit)
                pending = PendingAttempt(request, prompt, choice, reported)
                if reported.start < len(given.tokens) and self.engine.prefix_caching:
                    cursor = ScoreCursor(prompt, reported, message.sampling)
                    self._awaiting_scores[choice.attempt] = pending, cursor
                else:
                    self._add_to_engine(pending, None)
        if self._settings.on_mismatch != "reject":  # under that policy, a verdict may yet refuse the request
            self._host.send(request.gateway, messages.Accepted(next(iter(request.attempts))))
        num_tokens = sum(len(given.tokens) for given in message.prompts)
        logger.info("%s: generating after %d tokens", request.id, num_tokens)

    def _send_cached_scores(self) -> bool:
        """Send the prompt scores that the cache has, and start each attempt where they end.

        Return whether there are more to send.
        """
        if not self._awaiting_scores:
            return False
        computing = {each.score_cursor.key: each for each in self._attempts.values() if each.score_cursor}
        budget = _MAX_CACHED_SCORES_PER_STEP
        for name, (pending, cursor) in list(self._awaiting_scores.items()):
            cached: list[Token] = []
            while len(cached) < budget and (entry := self._scores.get(cursor.key)):
                cached += [_wire_token(name, index, score) for index, score in cursor.skip(entry)]
            if cached:
                self._host.send(pending.request.gateway, Tokens(cached))
            if (budget := budget - len(cached)) <= 0:
                return True
            # An attempt waits for scores that another is computing, but never in another request's queue.
            other = computing.get(cursor.key) if cursor.key else None
            if not (other and (other.request is pending.request or other.sequence.holds_blocks)):
                del self._awaiting_scores[name]
                computing[cursor.key] = self._add_to_engine(pending, cursor)
        return False

    def _add_to_engine(self, pending: PendingAttempt, cursor: ScoreCursor | None) -> Attempt:
        choice = pending.choice
        reported = range(cursor.next_index, pending.reported.stop) if cursor else pending.reported
        sequence = self.engine.add_choice(
            pending.prompt, pending.request.rules, reported, choice.number, choice.output
        )
        attempt = Attempt(choice.attempt, pending.request, sequence, bool(choice.output), cursor)
        self._attempts[attempt.id] = self._attempt_of[sequence] = attempt
        return attempt

    # Reporting and ending attempts

    def _report(self, output: StepOutput) -> None:
        by_gateway: defaultdict[bytes, list[Token]] = defaultdict(list)
        for token in output.tokens:
            if (attempt := self._attempt_of.get(token.sequence)) is None:
                continue  # it was cancelled later in the step
            attempt.has_answered = True
            num_cached = attempt.num_cached_tokens or 0
            by_gateway[attempt.request.gateway].append(
                _wire_token(attempt.id, token.index, token.sampled, token.finish_reason, num_cached)
            )
            if (cursor := attempt.score_cursor) and cursor.key and (filled := cursor.add(token.sampled)):
                self._scores.put(*filled)
            if token.finish_reason:
                self._forget_attempt(attempt.id)
        for gateway, tokens in by_gateway.items():
            self._host.send(gateway, Tokens(tokens))
        for failure in output.failures:
            if attempt := self._attempt_of.get(failure.sequence):
                logger.warning("%s: %s", attempt.request.id, failure.reason)
                self._fail(attempt.id, failure.code, failure.reason)
        if boundary := self.engine.spec.rope.boundary:
            near = boundary - min(_NEARING_TOKENS, boundary // 2)
            for token in output.tokens:
                if near <= token.index < boundary and token.sequence in self._attempt_of:
                    self._warn_of_crossing(self._attempt_of[token.sequence], near, boundary)

    def _warn_of_crossing(self, attempt: Attempt, near: int, boundary: int) -> None:
        """Tell the gateway, once, so that an idle prefill worker can compute the `long` KV ahead of time."""
        end = self.engine.transfer_end(attempt.sequence)
        will_cross = (attempt.sequence.max_length or 0) > boundary + 1
        if will_cross and end >= near and not attempt.has_warned_of_crossing:
            attempt.has_warned_of_crossing = True
            self._host.send(attempt.request.gateway, messages.Nearing(attempt.id, end, "long"))

    def _cancel(self, name: str) -> None:
        if attempt := self._attempts.get(name):
            self._transfers.withdraw(attempt)
            self.engine.remove(attempt.sequence)
        if name in self._request_of:
            self._forget_attempt(name)

    def _reject(self, attempt: Attempt, mismatch: Mismatch) -> None:
        reason = f"The workers do not match: {mismatch}. Start both with the same model and engine flags."
        self.engine.remove(attempt.sequence)
        self._fail(attempt.id, "kv_mismatch", reason)

    def _fail(self, name: str, code: messages.FailureCode, reason: str) -> None:
        self._host.send(self._request_of[name].gateway, Failed(name, code, reason))
        self._forget_attempt(name)

    def _forget_attempt(self, name: str) -> None:
        if attempt := self._attempts.pop(name, None):
            del self._attempt_of[attempt.sequence]
        self._awaiting_scores.pop(name, None)
        request = self._request_of.pop(name)
        request.attempts.remove(name)
        if not request.attempts:
            del self._requests[request.gateway, request.id]
            self._compiling.discard(request)
            if request.pending_grammar is not None:
                request.pending_grammar.cancel()
