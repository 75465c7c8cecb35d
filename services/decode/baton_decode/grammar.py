"""Structured output: which tokens a grammar allows next."""

import threading
from bisect import bisect_left
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import llguidance

from baton_config.settings import StartupError
from baton_config.vocabulary import Vocabulary
from baton_wire.messages import Sampling

_KEPT_GRAMMARS = 8
_STACK_BYTES = 512 * 2**20  # llguidance recurses along `$ref`s; only the pages that it touches take memory
# Grammars up to each of these lengths have a thread of their own, so a small one never waits for a large one.
_LANES = (2**12, 2**15, 2**17)
# An object takes four items for each of its optional properties, and the gateway admits 2,048 of those.
_LIMITS = llguidance.LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)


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
        return bytes(mask[: -(-self._placeholder // 32) * 4])

    @property
    def exhausted(self) -> bool:
        """Nothing may follow, not even a stop token, since the request has none."""
        return not self._stop_tokens and self._matcher.is_stopped()

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._stop_tokens, self._placeholder)


class _Tokens:
    """What llguidance asks of a tokenizer. Its own reader of tokenizer.json knows only some kinds."""

    def __init__(self, folder: Path, size: int):
        vocabulary = Vocabulary(folder)
        # A declared token may lie beyond the model's own, and then no mask has room for it.
        self.special_token_ids = [token.id for token in vocabulary.added if token.special and token.id < size]
        # llguidance's end of text is one more token, which stands for a request's own stop tokens.
        self.eos_token_id, self.bos_token_id = size, None
        self.tokens = [*vocabulary.token_bytes(size), b"<end>"]
        self.special_token_ids.append(size)

    def __call__(self, text: bytes) -> list[int]:
        """Only a grammar that forces tokens needs text tokenized, and the gateway's force none."""
        return []


class GrammarCompiler:
    """Works on threads of its own, so that running streams never wait for a grammar."""

    def __init__(self, folder: Path, vocabulary: int) -> None:
        self._tokenizer: llguidance.LLTokenizer | GrammarError
        try:
            # This holds the GIL throughout, so it cannot wait for the first request.
            self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens(folder, vocabulary)))
        except (StartupError, ValueError) as error:
            self._tokenizer = GrammarError(f"Structured output needs the model's tokenizer.json: {error}")
        self._unused_matcher = lru_cache(_KEPT_GRAMMARS)(self._new_matcher)
        self._threads = [ThreadPoolExecutor(1, "grammar") for _ in range(len(_LANES) + 1)]
        usual = threading.stack_size(_STACK_BYTES)
        for thread in self._threads:
            thread.submit(int).result()  # starts it
        threading.stack_size(usual)

    def compile(self, sampling: Sampling) -> Future[Grammar]:
        lane = bisect_left(_LANES, len(sampling.grammar or ""))
        return self._threads[lane].submit(self._compile, sampling)

    def _compile(self, sampling: Sampling) -> Grammar:
        if isinstance(self._tokenizer, GrammarError):
            raise self._tokenizer.with_traceback(None)
        matcher = self._unused_matcher(self._tokenizer, sampling.grammar or "")
        if matcher.is_error():
            cause = matcher.get_error().splitlines()[0]
            if "symbols.len()" in cause:  # an assertion of llguidance's
                cause = "it has too many parts. Make it smaller."
            raise GrammarError(f"The schema cannot be enforced: {cause:.500}")
        # A deep copy shares no state, so what one request explores cannot spend another's limits.
        return Grammar(matcher.deep_copy(), sampling.stop_tokens, self._tokenizer.eos_token)

    @staticmethod
    def _new_matcher(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first mask is the slowest, and shows a grammar that admits nothing
        return matcher
