"""Structured output: which tokens a grammar allows next."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import llguidance

from baton_wire.messages import Generate


class GrammarError(Exception):
    pass


class Grammar:
    def __init__(self, matcher: llguidance.LLMatcher, stop_tokens: tuple[int, ...], placeholder: int) -> None:
        self._matcher = matcher
        self._stop_tokens = stop_tokens
        self._placeholder = placeholder

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def allowed(self) -> bytes:
        """Where the text may end, the request's own stop tokens stand for llguidance's one."""
        mask = bytearray(self._matcher.compute_bitmask())
        mask[self._placeholder // 8] &= ~(1 << self._placeholder % 8)
        if self._matcher.is_accepting():
            for token in self._stop_tokens:
                mask[token // 8] |= 1 << token % 8
        return bytes(mask)

    @property
    def exhausted(self) -> bool:
        """Nothing may follow, not even a stop token, since the request has none."""
        return not self._stop_tokens and self._matcher.is_stopped()

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)


class GrammarCompiler:
    """Works on a thread of its own, so that running streams never wait for a grammar."""

    def __init__(self, folder: Path, vocabulary: int) -> None:
        self._path = folder / "tokenizer.json"
        self._vocabulary = vocabulary
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._thread = ThreadPoolExecutor(1)

    def compile(self, request: Generate) -> Future[Grammar]:
        return self._thread.submit(self._compile, request)

    def _compile(self, request: Generate) -> Grammar:
        try:
            if self._tokenizer is None:
                self._tokenizer = llguidance.LLTokenizer(self._path.read_text("utf-8-sig"), self._vocabulary)
            matcher = llguidance.LLMatcher(self._tokenizer, request.sampling.grammar or "", log_level=0)
        except (OSError, ValueError) as error:
            raise GrammarError(f"Structured output needs the model's tokenizer.json: {error}") from None
        if matcher.is_error():
            raise GrammarError(f"The grammar cannot be compiled: {matcher.get_error():.500}")
        return Grammar(matcher, request.sampling.stop_tokens, self._tokenizer.eos_token)
