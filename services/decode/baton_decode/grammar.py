"""Structured output with llguidance: compiles grammars, and masks the tokens that they forbid."""

import threading
from bisect import bisect_left
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import llguidance

from baton_config.settings import StartupError
from baton_config.vocabulary import Vocabulary
from baton_wire.messages import Sampling

_CACHED_GRAMMARS = 8
_STACK_BYTES = 512 * 2**20  # llguidance recurses along `$ref`s; only the pages that it touches take memory
# Each class of grammars, by length, has its own thread, so that a small one never waits for a large one.
_SIZE_CLASSES = (2**12, 2**15, 2**17)
# An object takes four items for each of its optional properties, and the gateway admits 2,048 of those.
_LIMITS = llguidance.LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)


class GrammarError(Exception):
    """A grammar cannot be enforced. The message is for the client."""


class Grammar:
    def __init__(self, matcher: llguidance.LLMatcher, stop_tokens: tuple[int, ...], eos: int) -> None:
        self._matcher = matcher
        self._stop_tokens = stop_tokens
        self._eos = eos  # llguidance's own, which is the first id past the model's vocabulary

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def allowed(self) -> bytes:
        """Return the mask of the next token, with the request's stop tokens in place of llguidance's EOS."""
        mask = bytearray(self._matcher.compute_bitmask())
        mask[self._eos // 8] &= ~(1 << self._eos % 8)
        if self._matcher.is_accepting():
            for token in self._stop_tokens:
                mask[token // 8] |= 1 << token % 8
        return bytes(mask[: -(-self._eos // 32) * 4])

    @property
    def exhausted(self) -> bool:
        """Whether the text is complete, in a request that has no stop token to end it with."""
        return not self._stop_tokens and self._matcher.is_stopped()

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._stop_tokens, self._eos)


class _TokenizerAdapter:
    """Gives llguidance a model's vocabulary. Its own reader supports only some kinds of tokenizer.json."""

    def __init__(self, folder: Path, size: int):
        vocabulary = Vocabulary(folder)
        # An added token may lie beyond the model's vocabulary, and then no mask has room for it.
        special = [token.id for token in vocabulary.added if token.special and token.id < size]
        # llguidance has a single EOS, so it gets an extra id that stands for all of a request's stop tokens.
        self.eos_token_id, self.bos_token_id = size, None
        self.tokens = [*vocabulary.token_bytes(size), b"<end>"]
        self.special_token_ids = [*special, size]

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize nothing. Only grammars that force tokens need it, and the gateway's force none."""
        return []


class GrammarCompiler:
    """Compiles grammars on background threads, so that running streams never wait for one."""

    def __init__(self, folder: Path, vocabulary: int) -> None:
        self._tokenizer: llguidance.LLTokenizer | GrammarError
        try:
            # This holds the GIL throughout, so doing it at the first request would pause every stream.
            wrapper = llguidance.TokenizerWrapper(_TokenizerAdapter(folder, vocabulary))
            self._tokenizer = llguidance.LLTokenizer(wrapper)
        except (StartupError, ValueError) as error:
            self._tokenizer = GrammarError(f"Structured output needs the model's tokenizer.json: {error}")
        self._cached_matcher = lru_cache(_CACHED_GRAMMARS)(self._new_matcher)
        self._threads = [ThreadPoolExecutor(1, "grammar") for _ in range(len(_SIZE_CLASSES) + 1)]
        previous_size = threading.stack_size(_STACK_BYTES)
        for thread in self._threads:
            thread.submit(int).result()  # starts the thread while the stack size holds
        threading.stack_size(previous_size)

    def compile(self, sampling: Sampling) -> Future[Grammar]:
        size_class = bisect_left(_SIZE_CLASSES, len(sampling.grammar or ""))
        return self._threads[size_class].submit(self._compile, sampling)

    def _compile(self, sampling: Sampling) -> Grammar:
        if isinstance(self._tokenizer, GrammarError):
            raise self._tokenizer.with_traceback(None)
        matcher = self._cached_matcher(self._tokenizer, sampling.grammar or "")
        if matcher.is_error():
            cause = matcher.get_error().splitlines()[0]
            if "symbols.len()" in cause:  # an assertion of llguidance's
                cause = "it has too many parts. Make it smaller."
            raise GrammarError(f"The schema cannot be enforced: {cause:.500}")
        # A deep copy shares no lexer state, so one request cannot use up another's parser limits.
        return Grammar(matcher.deep_copy(), sampling.stop_tokens, self._tokenizer.eos_token)

    @staticmethod
    def _new_matcher(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first mask is the slowest, and finds a grammar that allows nothing
        return matcher
