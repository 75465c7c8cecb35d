"""The decode worker's dealings with gateways, and its steps."""

import logging
import math
import time
from collections import defaultdict
from concurrent.futures import Future
from pathlib import Path

from baton_decode.attempt import Attempt, fault, token_range
from baton_decode.grammar import Grammar, GrammarCompiler, GrammarError
from baton_decode.settings import DecodeSettings
from baton_decode.transfers import Transfers
from baton_engine import loading
from baton_engine.engine import Engine, Outcome
from baton_engine.sampling import Sampler
from baton_engine.scheduler import Work
from baton_engine.sequence import Sequence
from baton_engine.settings import EngineSettings
from baton_wire import messages
from baton_wire.endpoint import Endpoint
from baton_wire.identity import Identity
from baton_wire.messages import Failed, Generate, Heartbeat, Message, Token
from baton_wire.metadata import Mismatch
from baton_wire.settings import TransportSettings
from baton_wire.sockets import Address

logger = logging.getLogger(__name__)

# While a prefill worker computes our prompts on our own cores, running streams pause this long a token.
# The prompts are done sooner, and the steps that follow read the weights once for more sequences.
_PAUSE_SECONDS = 0.08
_COMPILE_POLL_SECONDS = 0.002
_NEARING_TOKENS = 512  # this close to the rope boundary, a crossing is likely enough to prepare for


def run(
    folder: Path,
    listen: Address,
    settings: EngineSettings,
    decode: DecodeSettings,
    transport: TransportSettings,
) -> None:
    endpoint = Endpoint(listen, transport, Identity.read(folder))
    engine = loading.load(folder, settings)
    endpoint.serve(
        DecodeWorker(engine, endpoint, decode, GrammarCompiler(folder, engine.spec.size.vocabulary))
    )


class DecodeWorker:
    def __init__(
        self, engine: Engine, endpoint: Endpoint, settings: DecodeSettings, grammars: GrammarCompiler
    ) -> None:
        self._engine = engine
        self._endpoint = endpoint
        self._settings = settings
        self._grammars = grammars
        self._transfers = Transfers(engine, endpoint, settings.on_mismatch, self._reject)
        self._attempts: dict[str, Attempt] = {}
        self._owners: dict[Sequence, Attempt] = {}
        self._compiling: dict[str, tuple[Generate, bytes, Future[Grammar]]] = {}
        self._last_step = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._attempts or self._compiling)

    def heartbeat(self, session: str, draining: bool) -> Heartbeat:
        return self._engine.heartbeat("decode", session, draining)

    def beat(self) -> None:
        self._transfers.give_up_on_stalled()

    def receive(self, peer: bytes, message: Message, payload: memoryview) -> None:
        match message:
            case Generate(attempt=attempt) if (
                attempt not in self._attempts and attempt not in self._compiling
            ):
                if reason := fault(message, self._engine):
                    self._endpoint.send(peer, Failed(attempt, "invalid_request", reason))
                elif message.sampling.grammar is None:
                    self._start(message, peer, None)
                else:
                    self._compiling[attempt] = message, peer, self._grammars.compile(message)
            case messages.Cancel(attempt):
                self._cancel(attempt)
            case messages.Offer() | messages.Blocks():
                self._transfers.receive(peer, message, payload)
            case messages.Pending():
                self._transfers.pending(peer, message)
            case messages.Abandon():
                self._transfers.abandoned(message)

    def forget(self, gateway: bytes) -> None:
        names = [name for name, attempt in self._attempts.items() if attempt.gateway == gateway]
        for name in names + [name for name, (_, peer, _) in self._compiling.items() if peer == gateway]:
            self._cancel(name)

    def _start(self, request: Generate, gateway: bytes, grammar: Grammar | None) -> None:
        reported = token_range(request, self._engine.spec.context_limit)
        sampler = Sampler(request.sampling, request.tokens, request.prompt_length, grammar)
        sequence = self._engine.add_generation(
            request.tokens, reported.start, reported.stop, request.salt, sampler
        )
        attempt = Attempt(request, gateway, sequence, answered=len(request.tokens) > request.prompt_length)
        self._attempts[request.attempt] = self._owners[sequence] = attempt
        logger.info("%s: generating after %d tokens", request.request, len(request.tokens))

    def _start_compiled(self) -> None:
        for name in [name for name, (_, _, grammar) in self._compiling.items() if grammar.done()]:
            request, gateway, grammar = self._compiling.pop(name)
            try:
                self._start(request, gateway, grammar.result())
            except GrammarError as error:
                self._endpoint.send(gateway, Failed(name, "invalid_request", str(error)))

    def _cancel(self, name: str) -> None:
        if name in self._compiling:
            self._compiling.pop(name)[2].cancel()
        elif attempt := self._attempts.get(name):
            self._transfers.withdraw(attempt)
            self._engine.remove(attempt.sequence)
            self._end(attempt)

    def _end(self, attempt: Attempt) -> None:
        del self._attempts[attempt.request.attempt], self._owners[attempt.sequence]

    def _reject(self, attempt: Attempt, mismatch: Mismatch) -> None:
        reason = f"The workers do not match: {mismatch}. Start both with the same model and engine flags."
        self._endpoint.send(attempt.gateway, Failed(attempt.request.attempt, "kv_mismatch", reason))
        self._cancel(attempt.request.attempt)

    def work(self) -> float:
        self._start_compiled()
        admitted, preempted = self._engine.admit()
        for sequence in preempted:
            self._transfers.withdraw(self._owners[sequence])
        for sequence in admitted:
            self._find_kv(self._owners[sequence])
        plan = self._engine.scheduler.plan()
        if (pause := self._pause_before(plan)) > 0:
            if self._engine.rest():
                return 0
            return min(pause, _COMPILE_POLL_SECONDS) if self._compiling else pause
        self._announce(plan)
        self._report(self._engine.step(plan, self._endpoint.computing()))
        self._last_step = time.monotonic()
        return 0

    def _find_kv(self, attempt: Attempt) -> None:
        sequence = attempt.sequence
        if attempt.cached_tokens is None:
            attempt.cached_tokens = min(sequence.computed, attempt.request.prompt_length)
        end = sequence.silent // sequence.block_size * sequence.block_size
        if (
            end > sequence.computed
            and sequence.silent + 1 - sequence.computed > self._settings.local_prefill_tokens
        ):
            self._transfers.ask(attempt, end)

    def _pause_before(self, plan: list[Work]) -> float:
        if not plan:
            return math.inf
        if not (self._transfers and self._engine.runner.contended()):
            return 0
        if any(work.end - work.start > 1 or not self._owners[work.sequence].answered for work in plan):
            return 0
        return self._last_step + _PAUSE_SECONDS - time.monotonic()

    def _announce(self, plan: list[Work]) -> None:
        for work in plan:
            if not (attempt := self._owners[work.sequence]).begun:
                attempt.begun = True
                self._endpoint.send(attempt.gateway, messages.Entered(attempt.request.attempt, "prefill"))

    def _report(self, outcome: Outcome) -> None:
        tokens: defaultdict[bytes, list[Token]] = defaultdict(list)
        for sequence, position, (token, logprob, top), finish in outcome.outputs:
            attempt = self._owners[sequence]
            attempt.answered = True
            score = None if attempt.request.sampling.logprobs is None else logprob
            tokens[attempt.gateway].append(
                Token(
                    attempt.request.attempt, position, token, score, top, finish, attempt.cached_tokens or 0
                )
            )
            if finish:
                self._end(attempt)
        for gateway, batch in tokens.items():
            self._endpoint.send(gateway, messages.Tokens(batch))
        for sequence, code, reason in outcome.failures:
            attempt = self._owners[sequence]
            logger.warning("%s: %s", attempt.request.request, reason)
            self._endpoint.send(attempt.gateway, Failed(attempt.request.attempt, code, reason))
            self._end(attempt)
        for output in outcome.outputs:
            if output.sequence.regime == "short" and output.sequence in self._owners:
                self._warn_of_crossing(self._owners[output.sequence])

    def _warn_of_crossing(self, attempt: Attempt) -> None:
        sequence = attempt.sequence
        if attempt.warned_of_crossing or sequence.boundary is None or sequence.final is None:
            return
        end = sequence.silent // sequence.block_size * sequence.block_size
        crosses = sequence.final > sequence.boundary + 1
        if crosses and end >= sequence.boundary - min(_NEARING_TOKENS, sequence.boundary // 2):
            attempt.warned_of_crossing = True
            self._endpoint.send(attempt.gateway, messages.Nearing(attempt.request.attempt, end, "long"))
