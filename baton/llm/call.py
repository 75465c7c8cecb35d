"""One call of `generate` or `chat` on the engine's thread, where it does what a gateway does for a worker."""

from collections import deque
from collections.abc import Iterable
from functools import cache
from queue import SimpleQueue
from typing import Protocol

from baton.llm.planning import PlannedPrompt
from baton.llm.running_prompt import RunningPrompt
from baton.outputs import RequestOutput
from baton_engine.adapters.adapter import Adapter
from baton_gateway.fleet.generation import SequenceState
from baton_gateway.text.tokenizer import Tokenizer
from baton_wire.codec import Message
from baton_wire.messages import Cancel, Failed
from baton_wire.tokens import Token, Tokens


class Send(Protocol):
    def __call__(self, message: Message, adapter: Adapter | None = None) -> None:
        """Hand the worker a message. A `Generate` may come with its request's adapter."""


class OfflineCall:
    """The caller's thread may read `results` and `num_generated_tokens`, and set `is_abandoned`."""

    def __init__(self, prompts: Iterable[tuple[str, PlannedPrompt]], tokenizer: Tokenizer) -> None:
        """`prompts` come with the ids of their results, in the order in which they are to start."""
        self.results: SimpleQueue[RequestOutput | BaseException] = SimpleQueue()
        self.num_generated_tokens = 0
        self.is_abandoned = False
        self._waiting = deque(prompts)
        self._token_text = cache(tokenizer.token_text)  # so that log-probabilities share their strings
        self._attempts: dict[str, tuple[RunningPrompt, SequenceState]] = {}  # those in the worker

    @property
    def is_over(self) -> bool:
        return self.is_abandoned or not (self._waiting or self._attempts)

    def start_prompts(self, max_choices: int, send: Send) -> None:
        """Keep the worker supplied. The other prompts wait here, where they take almost no memory."""
        while self._waiting and len(self._attempts) < max_choices and not self.is_abandoned:
            request_id, planned = self._waiting.popleft()
            self._advance(RunningPrompt(planned, request_id, self._token_text), send)

    def receive(self, message: Message, send: Send) -> None:
        match message:
            case Tokens(tokens):
                for token in tokens:
                    self._take(token, send)
            case Failed(attempt, code, reason) if attempt in self._attempts:
                prompt = self._attempts[attempt][0].output
                which = f"The prompt {prompt.prompt or prompt.prompt_token_ids!r:.80}"
                kind = ValueError if code == "invalid_request" else RuntimeError
                self.results.put(kind(f"{which} failed. {reason}"))
                self.is_abandoned = True

    def _take(self, token: Token, send: Send) -> None:
        if token.attempt not in self._attempts:
            return  # a draft ran past a stop string
        prompt, sequence = self._attempts[token.attempt]
        prompt.take(sequence, token)
        self.num_generated_tokens += token.index >= len(sequence.prompt)
        if sequence.is_done:
            del self._attempts[token.attempt]
            if not token.finish:
                send(Cancel(token.attempt))
        if sequence.is_done or sequence.next_index == len(sequence.prompt):
            self._advance(prompt, send)

    def _advance(self, prompt: RunningPrompt, send: Send) -> None:
        """Start the choices that can start, since all but the first wait for the prompt to be scored."""
        if message := prompt.start_choices():
            for choice in message.prompts[0].choices:
                self._attempts[choice.attempt] = prompt, prompt.sequences[choice.number]
            send(message, prompt.adapter)
        elif prompt.is_finished:
            prompt.close()
            self.results.put(prompt.output)
