"""The decode worker's dealings with gateways, and its steps."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from baton_decode.attempt import Attempt, Request, Start, fault, token_range
from baton_decode.grammar import GrammarCompiler, GrammarError
from baton_decode.scores import ScoreCache, Scorer
from baton_decode.settings import DecodeSettings
from baton_decode.transfers import Transfers
from baton_engine.engine import Engine, Outcome
from baton_engine.sampling import Rules
from baton_engine.scheduler import Work
from baton_engine.sequence import Sequence
from baton_engine.steps import Steps
from baton_kernels.step import Pick
from baton_wire import messages
from baton_wire.codec import Message
from baton_wire.endpoint import Endpoint
from baton_wire.identity import Identity
from baton_wire.messages import Failed, Generate, Heartbeat
from baton_wire.metadata import Mismatch
from baton_wire.settings import TransportSettings
from baton_wire.sockets import Address
from baton_wire.tokens import Token, Tokens

logger = logging.getLogger(__name__)

_KNOWN_SCORES_A_TURN = 1024  # so that a long prompt from the cache holds up no other stream
_NEARING_TOKENS = 512  # this close to the rope boundary, a crossing is likely enough to prepare for


def run(
    folder: Path,
    listen: Address,
    load: Callable[[], Engine],
    decode: DecodeSettings,
    transport: TransportSettings,
) -> None:
    endpoint = Endpoint(listen, transport, Identity.read(folder))
    engine = load()
    endpoint.serve(
        DecodeWorker(engine, endpoint, decode, GrammarCompiler(folder, engine.spec.config.vocabulary))
    )
    engine.close()


def _token(
    attempt: str, position: int, pick: Pick, finish: messages.FinishReason | None = None, cached: int = 0
) -> Token:
    logprob = pick.logprob if pick.rank else None
    return Token(attempt, position, pick.token, logprob, pick.top, finish, cached, pick.rank)


class DecodeWorker:
    def __init__(
        self, engine: Engine, endpoint: Endpoint, settings: DecodeSettings, grammars: GrammarCompiler
    ) -> None:
        self._engine = engine
        self._endpoint = endpoint
        self._settings = settings
        self._grammars = grammars
        self._transfers = Transfers(engine, endpoint, settings.on_mismatch, self._reject)
        self._steps = Steps(engine, self._report, endpoint.computing)
        self._requests: dict[tuple[bytes, str], Request] = {}
        self._compiling: set[Request] = set()
        self._request_of: dict[str, Request] = {}  # by attempt, whether it has started or not
        self._attempts: dict[str, Attempt] = {}
        self._owners: dict[Sequence, Attempt] = {}
        self._scores = ScoreCache()
        self._unscored: dict[str, tuple[Start, Scorer]] = {}  # attempts that the cache may yet help
        self._last_step = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def heartbeat(self, session: str, draining: bool) -> Heartbeat:
        return self._engine.heartbeat("decode", session, draining)

    def beat(self) -> None:
        self._transfers.give_up_on_stalled()

    def receive(self, peer: bytes, message: Message, payload: memoryview) -> None:
        match message:
            case Generate():
                self._take(message, peer)
            case messages.Cancel(attempt):
                self._cancel(attempt)
            case messages.Offer() | messages.Blocks() | messages.Pending():
                self._transfers.receive(peer, message, payload)
            case messages.Abandon():
                self._transfers.abandoned(message)
            case messages.Reset():
                self._engine.reset_prefix_cache()
                self._scores = ScoreCache()
                for running in self._attempts.values():
                    running.scorer = None  # or it would fill the new cache

    def forget(self, gateway: bytes) -> None:
        for name in [name for name, request in self._request_of.items() if request.gateway == gateway]:
            self._cancel(name)

    def _take(self, message: Generate, gateway: bytes) -> None:
        names = [choice.attempt for prompt in message.prompts for choice in prompt.choices]
        if not names or len(set(names)) < len(names) or any(name in self._request_of for name in names):
            return
        if reason := fault(message, self._engine):
            for name in names:
                self._endpoint.send(gateway, Failed(name, "invalid_request", reason))
            return
        if (request := self._requests.get((gateway, message.request))) is None:
            grammar = None if message.sampling.grammar is None else self._grammars.compile(message)
            if grammar:
                grammar.add_done_callback(self._endpoint.wake)
            request = Request(message.request, gateway, Rules(message.sampling), grammar)
            self._requests[gateway, request.id] = request
        request.attempts.update(names)
        self._request_of |= dict.fromkeys(names, request)
        if request.grammar is None:
            self._start(message, request)
        else:
            request.queued.append(message)
            self._compiling.add(request)

    def _start(self, message: Generate, request: Request) -> None:
        engine = self._engine
        for given in message.prompts:
            prompt = engine.prompt(given.tokens, request.id, message.salt, given.ordinal)
            for choice in given.choices:
                if choice.attempt in request.attempts and choice.attempt not in self._attempts:
                    reported = token_range(given, choice, engine.spec.context_limit)
                    start = Start(request, prompt, choice, reported)
                    if reported.start < len(given.tokens) and engine.scheduler.pool.caching:
                        scorer = Scorer(prompt.tokens, reported, message.sampling, message.salt)
                        self._unscored[choice.attempt] = start, scorer
                    else:
                        self._add(start, None)
        if self._settings.on_mismatch != "reject":  # or a verdict may yet refuse it
            self._endpoint.send(request.gateway, messages.Accepted(next(iter(request.attempts))))
        tokens = sum(len(given.tokens) for given in message.prompts)
        logger.info("%s: generating after %d tokens", request.id, tokens)

    def _add(self, start: Start, scorer: Scorer | None) -> Attempt:
        choice, reported = start.choice, start.reported
        if scorer:
            reported = range(scorer.cursor, reported.stop)
        sequence = self._engine.add_choice(
            start.prompt, start.request.rules, reported, choice.number, choice.output
        )
        attempt = Attempt(choice.attempt, start.request, sequence, bool(choice.output), scorer=scorer)
        self._attempts[attempt.id] = self._owners[sequence] = attempt
        return attempt

    def _start_scoring(self) -> bool:
        """Send the scores that are known, and start an attempt where they end. True if more are known."""
        if not self._unscored:
            return False
        making = {one.scorer.key: one for one in self._attempts.values() if one.scorer and one.scorer.key}
        room = _KNOWN_SCORES_A_TURN
        for name, (start, scorer) in list(self._unscored.items()):
            known: list[Token] = []
            while len(known) < room and (span := self._scores.find(scorer.key)):
                known += [_token(name, position, pick) for position, pick in scorer.skip(span)]
            if known:
                self._endpoint.send(start.request.gateway, Tokens(known))
            if (room := room - len(known)) <= 0:
                return True
            # It waits for scores that are being made, but never in another request's queue.
            maker = making.get(key) if (key := scorer.key) else None
            if not (maker and (maker.request is start.request or maker.sequence.holds_blocks)):
                del self._unscored[name]
                attempt = self._add(start, scorer)
                making |= {key: attempt} if key else {}
        return False

    def _start_compiled(self) -> None:
        for request in list(self._compiling):
            if request.grammar is None or not request.grammar.done():
                continue
            self._compiling.remove(request)
            try:
                request.rules.constraint, request.grammar = request.grammar.result(), None
            except GrammarError as error:
                for name in list(request.attempts):
                    self._fail(name, "invalid_request", str(error))
            else:
                while request.queued:
                    self._start(request.queued.pop(0), request)

    def _cancel(self, name: str) -> None:
        if attempt := self._attempts.get(name):
            self._transfers.withdraw(attempt)
            self._engine.remove(attempt.sequence)
        if name in self._request_of:
            self._end(name)

    def _fail(self, name: str, code: messages.FailureCode, reason: str) -> None:
        self._endpoint.send(self._request_of[name].gateway, Failed(name, code, reason))
        self._end(name)

    def _end(self, name: str) -> None:
        if attempt := self._attempts.pop(name, None):
            del self._owners[attempt.sequence]
        self._unscored.pop(name, None)
        request = self._request_of.pop(name)
        request.attempts.remove(name)
        if not request.attempts:
            del self._requests[request.gateway, request.id]
            self._compiling.discard(request)
            if request.grammar is not None:
                request.grammar.cancel()

    def _reject(self, attempt: Attempt, mismatch: Mismatch) -> None:
        reason = f"The workers do not match: {mismatch}. Start both with the same model and engine flags."
        self._engine.remove(attempt.sequence)
        self._fail(attempt.id, "kv_mismatch", reason)

    def work(self) -> float:
        self._transfers.catch_up()
        self._start_compiled()
        more_scores = self._start_scoring()
        engine = self._engine
        admitted, preempted = engine.admit()
        for sequence in preempted:
            self._transfers.withdraw(self._owners[sequence])
        for sequence in admitted:
            self._find_kv(self._owners[sequence])
        pause = self._last_step + engine.scheduler.pause(engine.runner.contended()) - time.monotonic()
        plan = engine.scheduler.plan() if pause <= 0 else []
        self._announce(plan)
        if self._steps.take(plan):
            self._last_step = time.monotonic()
            return 0
        if engine.rest() or admitted or more_scores:  # admission takes only so many at once
            return 0
        return pause if pause > 0 else math.inf

    def _find_kv(self, attempt: Attempt) -> None:
        sequence = attempt.sequence
        if attempt.cached_tokens is None:
            attempt.cached_tokens = min(sequence.computed, len(sequence.prompt.tokens))
        end = sequence.silent // sequence.block_size * sequence.block_size
        if (
            end > sequence.computed
            and sequence.silent + 1 - sequence.computed > self._settings.local_prefill_tokens
        ):
            self._transfers.ask(attempt, end)

    def _announce(self, plan: list[Work]) -> None:
        for work in plan:
            if not (attempt := self._owners[work.sequence]).begun:
                attempt.begun = True
                self._endpoint.send(attempt.request.gateway, messages.Entered(attempt.id, "prefill"))

    def _report(self, outcome: Outcome) -> None:
        tokens: defaultdict[bytes, list[Token]] = defaultdict(list)
        nearing: list[Attempt] = []
        for sequence, position, pick, finish in outcome.outputs:
            attempt = self._owners[sequence]
            attempt.answered = True
            tokens[attempt.request.gateway].append(
                _token(attempt.id, position, pick, finish, attempt.cached_tokens or 0)
            )
            if attempt.scorer and attempt.scorer.key and (span := attempt.scorer.add(pick)):
                self._scores.keep(*span)
            if finish:
                self._end(attempt.id)
            elif sequence.regime == "short":
                nearing.append(attempt)
        for gateway, batch in tokens.items():
            self._endpoint.send(gateway, Tokens(batch))
        for sequence, code, reason in outcome.failures:
            attempt = self._owners[sequence]
            logger.warning("%s: %s", attempt.request.id, reason)
            self._fail(attempt.id, code, reason)
        for attempt in nearing:
            if attempt.id in self._attempts:
                self._warn_of_crossing(attempt)

    def _warn_of_crossing(self, attempt: Attempt) -> None:
        sequence = attempt.sequence
        if attempt.warned_of_crossing or sequence.boundary is None or sequence.final is None:
            return
        end = sequence.silent // sequence.block_size * sequence.block_size
        crosses = sequence.final > sequence.boundary + 1
        if crosses and end >= sequence.boundary - min(_NEARING_TOKENS, sequence.boundary // 2):
            attempt.warned_of_crossing = True
            self._endpoint.send(attempt.request.gateway, messages.Nearing(attempt.id, end, "long"))
