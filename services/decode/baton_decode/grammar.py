"""Structured output: which tokens a grammar allows next."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import llguidance

from baton_wire.messages import Generate, Sampling
from baton_wire.settings import StartupError
from baton_wire.vocabulary import Vocabulary

_KEPT_GRAMMARS = 8
_STACK_BYTES = 512 * 2**20  # llguidance recurses along `$ref`s; only the pages that it touches take memory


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

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._stop_tokens, self._placeholder)


def _read_tokenizer(folder: Path, size: int) -> llguidance.LLTokenizer:
    vocabulary = Vocabulary(folder)
    # Left to guess, llguidance may take token 0 for its EOS, and text could then never hold that token.
    special = [token.id for token in vocabulary.added if token.special]
    # A declared token may lie beyond the model's own, and then no mask has room for it.
    vocabulary.added = [token for token in vocabulary.added if token.id < size]
    return llguidance.LLTokenizer(vocabulary.source(), size, eos_token=min(special, default=None))


class GrammarCompiler:
    """Works on a thread of its own, so that running streams never wait for a grammar."""

    def __init__(self, folder: Path, vocabulary: int) -> None:
        self._tokenizer: llguidance.LLTokenizer | GrammarError
        try:
            # This holds the GIL throughout, so it cannot wait for the first request.
            self._tokenizer = _read_tokenizer(folder, vocabulary)
        except (StartupError, ValueError) as error:
            self._tokenizer = GrammarError(f"Structured output needs the model's tokenizer.json: {error}")
        self._unused_matcher = lru_cache(_KEPT_GRAMMARS)(self._new_matcher)
        self._thread = ThreadPoolExecutor(1, "grammar")
        usual = threading.stack_size(_STACK_BYTES)
        self._thread.submit(int).result()  # starts the thread
        threading.stack_size(usual)

    def compile(self, request: Generate) -> Future[Grammar]:
        return self._thread.submit(self._compile, request.sampling)

    def _compile(self, sampling: Sampling) -> Grammar:
        if isinstance(self._tokenizer, GrammarError):
            raise self._tokenizer.with_traceback(None)
        matcher = self._unused_matcher(self._tokenizer, sampling.grammar or "")
        if matcher.is_error():
            raise GrammarError(f"The schema cannot be enforced: {matcher.get_error().splitlines()[0]:.500}")
        # A deep copy shares no state, so what one request explores cannot spend another's limits.
        return Grammar(matcher.deep_copy(), sampling.stop_tokens, self._tokenizer.eos_token)

    @staticmethod
    def _new_matcher(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # the first mask is the slowest, and shows a grammar that admits nothing
        return matcher
