"""The thread that owns an `LLM`'s engine, and runs a decode worker on it.

Python raises `KeyboardInterrupt` only on the main thread, so Ctrl-C can never tear a step halfway. Calls from
several threads meet here, and are batched together like the requests of several gateways.
"""

import secrets
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from baton.llm.call import OfflineCall, Send
from baton_decode.grammar import GrammarCompiler
from baton_decode.settings import DecodeSettings
from baton_decode.worker import DecodeWorker
from baton_engine.adapters.adapter import Adapter
from baton_engine.adapters.layout import AdapterLayout
from baton_engine.engine import Engine
from baton_engine.loading.devices import release_memory
from baton_gateway.fleet.dispatcher import Capacity
from baton_wire.codec import Message
from baton_wire.messages import HEARTBEAT_SECONDS, Generate, Reset

_CLOSING_SECONDS = 15  # which is more than the KV disk may take to finish its writes

Load = Callable[[ExitStack], Engine]  # the stack is unwound when the engine is no longer needed


class EngineFacts(NamedTuple):
    fingerprint: str
    capacity: Capacity
    adapter_layout: AdapterLayout | None


class EngineThread:
    def __init__(self, folder: Path, load: Load) -> None:
        self.facts: Future[EngineFacts] = Future()  # once the model has loaded
        self._inbox: SimpleQueue[OfflineCall | Reset | None] = SimpleQueue()
        self._outbox: deque[tuple[bytes, Message]] = deque()
        self._calls: dict[bytes, OfflineCall] = {}  # by the name under which the worker knows each
        self._is_closing = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=[folder, load], name="engine", daemon=True)
        self._thread.start()

    # For any thread

    def submit(self, work: OfflineCall | Reset) -> None:
        self.check()
        self._inbox.put(work)

    def check(self) -> None:
        if not self._thread.is_alive():
            raise RuntimeError(
                "This LLM's engine has stopped, or was left behind by a fork. Create a new LLM."
            ) from self._error

    def wake(self, *_: object) -> None:
        self._inbox.put(None)

    def close(self) -> None:
        self._is_closing = True
        self.wake()
        # The garbage collector may call this on any thread, and a model that is loading cannot be stopped.
        if self.facts.done() and threading.current_thread() is not self._thread:
            self._thread.join(_CLOSING_SECONDS)

    # What the worker calls, in place of its socket

    def send(self, gateway: bytes, message: Message) -> None:
        self._outbox.append((gateway, message))

    # The thread itself

    def _run(self, folder: Path, load: Load) -> None:
        try:
            with ExitStack() as cleanup:
                self._serve(folder, load(cleanup))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or they would keep the model in memory
            self._error = error
            if not self.facts.done():
                self.facts.set_exception(error)
        release_memory()

    def _serve(self, folder: Path, engine: Engine) -> None:
        vocabulary = engine.spec.config.vocabulary
        settings = DecodeSettings(local_prefill_tokens=sys.maxsize)  # there is no prefill worker to ask
        worker = DecodeWorker(engine, self, settings, GrammarCompiler(folder, vocabulary))
        self.facts.set_result(
            EngineFacts(
                engine.fingerprint_digest,
                Capacity(engine.spec.context_limit, vocabulary, engine.spec.context_bound),
                engine.adapter_layout,
            )
        )
        idle_seconds = 0.0
        while not self._is_closing:
            self._read_inbox(worker, idle_seconds)
            self._feed(worker, 2 * engine.limits.max_sequences)  # so that a step never waits for a prompt
            idle_seconds = worker.step()
            if self._deliver(worker):
                idle_seconds = 0.0
        engine.close()

    def _read_inbox(self, worker: DecodeWorker, idle_seconds: float) -> None:
        # Even an idle engine is stepped now and then, or its other ranks would take it for lost.
        timeout = min(idle_seconds, HEARTBEAT_SECONDS)
        with suppress(Empty):
            while True:
                work, timeout = self._inbox.get(timeout=timeout), 0
                if isinstance(work, OfflineCall):
                    self._calls[secrets.token_bytes(8)] = work
                elif work:
                    _sender(worker, b"")(work)

    def _feed(self, worker: DecodeWorker, max_choices: int) -> None:
        for name, call in list(self._calls.items()):
            call.start_prompts(max_choices, _sender(worker, name))
            if call.is_over:
                worker.drop_requests_of(name)
                del self._calls[name]

    def _deliver(self, worker: DecodeWorker) -> bool:
        """Give each call what the worker has sent to it. Return whether there was anything."""
        has_messages = bool(self._outbox)
        while self._outbox:
            name, message = self._outbox.popleft()
            if call := self._calls.get(name):
                call.receive(message, _sender(worker, name))
        return has_messages


def _sender(worker: DecodeWorker, gateway: bytes) -> Send:
    def send(message: Message, adapter: Adapter | None = None) -> None:
        if isinstance(message, Generate):
            worker.generate(message, gateway, adapter)
        else:
            worker.receive(gateway, message, memoryview(b""))

    return send
