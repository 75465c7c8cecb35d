"""A sequence's tokens, and the hashes under which the prefix cache knows their KV blocks."""

import hashlib
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from baton_engine.adapters.adapter import Adapter
from baton_wire.cache_key import CacheKey
from baton_wire.images import PromptImage, runs_between
from baton_wire.metadata import Regime
from baton_wire.scheduling import DEFAULT_CLASS, SchedulingClass


class Prompt:
    """The tokens that the choices of a request begin with. The choices share it, and so its block hashes."""

    def __init__(
        self,
        tokens: Iterable[int],
        request: str,
        cache_key: CacheKey,
        ordinal: int = 0,
        scheduling: SchedulingClass = DEFAULT_CLASS,
        adapter: Adapter | None = None,
        images: Iterable[PromptImage] = (),
    ) -> None:
        """`ordinal` counts the equal prompts that come before this one in the request.

        The cache key gets its adapter from `adapter`, so KV is always cached under the one that computed it.
        `images` are in the prompt's order. The tokens may be a prefix that ends before or inside one of them.
        """
        self.tokens = array("i", tokens)
        self.images = tuple(each for each in images if each.start < len(self.tokens))
        self.request = request
        self.adapter = adapter
        self.cache_key = replace(cache_key, adapter=adapter.digest if adapter else "")
        self.ordinal = ordinal
        self.scheduling = scheduling
        self.block_hashes: defaultdict[Regime, list[bytes]] = defaultdict(list)  # filled on demand

    @cached_property
    def token_set(self) -> frozenset[int]:
        return frozenset(self.tokens)

    @cached_property
    def token_digest(self) -> bytes:
        """The digest of the tokens, and of the images that some of them stand for."""
        return hashlib.sha256(self.tokens.tobytes() + self.image_key(0, len(self.tokens))).digest()

    def image_key(self, start: int, end: int) -> bytes:
        """Return what to hash beside the tokens from `start` to `end`. For text it is empty."""
        return b"".join(
            run.image.digest.encode() + struct.pack("<3q", run.start, run.first_row, run.length)
            for run in runs_between(self.images, start, end)
        )

    def image_cut_at(self, position: int) -> PromptImage | None:
        """Return the image that has tokens on both sides of this position, if there is one."""
        return next((each for each in self.images if each.start < position < each.end), None)

    def image_digests(self, start: int, end: int) -> tuple[str, ...]:
        """List the images that have tokens from `start` to `end`."""
        return tuple(each.image.digest for each in self.images if each.start < end and start < each.end)


class TokenHistory:
    """A prompt followed by one choice's output, in one rope regime."""

    def __init__(
        self, prompt: Prompt, output: Iterable[int], regime: Regime, fingerprint: str, block_size: int
    ) -> None:
        self.prompt = prompt
        self.output = list(output)
        self.regime = regime
        self.block_size = block_size
        self._fingerprint = fingerprint
        self._output_hashes: list[bytes] = []  # of the blocks that hold an output token

    def __len__(self) -> int:
        return len(self.prompt.tokens) + len(self.output)

    def between(self, start: int, end: int) -> list[int]:
        prompt_length = len(self.prompt.tokens)
        output = self.output[max(0, start - prompt_length) : max(0, end - prompt_length)]
        return output if start >= prompt_length else self.prompt.tokens[start:end].tolist() + output

    def block_hash(self, index: int) -> bytes:
        """Hash a full block, together with the tokens before it and all else that its KV depends on."""
        size, prompt_hashes = self.block_size, self.prompt.block_hashes[self.regime]
        num_prompt_blocks = len(self.prompt.tokens) // size
        while (num_hashed := len(prompt_hashes) + len(self._output_hashes)) <= index:
            if num_hashed:
                parent = b"block:" + (self._output_hashes or prompt_hashes)[-1]
            else:
                root = self.prompt.cache_key.digest(fingerprint=self._fingerprint, regime=self.regime)
                parent = b"first:" + root
            start = num_hashed * size
            content = array("i", self.between(start, start + size)).tobytes()
            if self.prompt.images:
                content += self.prompt.image_key(start, start + size)
            hashes = prompt_hashes if num_hashed < num_prompt_blocks else self._output_hashes
            hashes.append(hashlib.sha256(parent + content).digest())
        return (
            prompt_hashes[index]
            if index < num_prompt_blocks
            else self._output_hashes[index - num_prompt_blocks]
        )

    def prefix_hash(self, end: int) -> str:
        """Hash the first `end` tokens, which fill whole blocks."""
        return self.block_hash(end // self.block_size - 1).hex()

    def change_regime(self, regime: Regime) -> None:
        self.regime, self._output_hashes = regime, []

    def truncate(self, length: int) -> None:
        """Forget the output from this index on."""
        prompt_length, size = len(self.prompt.tokens), self.block_size
        del self.output[length - prompt_length :]
        del self._output_hashes[length // size - prompt_length // size :]
