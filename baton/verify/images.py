"""The check for a cache that serves one image's KV for another."""

import base64
import io
import secrets
from typing import Any

from PIL import Image

from baton.remote import RemoteError
from baton.verify.checks import FILLER, Outcome
from baton.verify.completion import Completion
from baton.verify.target import Target, Unsupported

_QUESTION = "What colour is this image? Answer in one word."
_MAX_TOKENS = 4
_SIZE = (448, 112)


def _red_and_blue() -> tuple[str, str]:
    """Return two new images that differ only in their palettes, which a careless hash of pixels misses."""
    shades = Image.frombytes("P", _SIZE, secrets.token_bytes(_SIZE[0] * _SIZE[1]))

    def painted(channel: int) -> str:
        shades.putpalette(
            [(255 - shade // 8) * (each == channel) for shade in range(256) for each in range(3)]
        )
        shades.save(file := io.BytesIO(), "PNG")
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

    return painted(0), painted(2)


def _parts(salt: str, url: str | None) -> list[dict[str, Any]]:
    """Enough text follows the image that all its tokens lie in full blocks, which are what a cache keeps."""
    image = [{"type": "image_url", "image_url": {"url": url}}] if url else []
    return [{"type": "text", "text": salt}, *image, {"type": "text", "text": FILLER[0] * 2 + _QUESTION}]


def _ask_in_turn(target: Target, urls: tuple[str, ...]) -> list[Completion]:
    salt = secrets.token_hex(8)
    return [target.chat(_parts(salt, url), _MAX_TOKENS, salt) for url in urls]


def image_mixup(target: Target) -> Outcome:
    """Check that a prompt which differs from a cached one only in its image is not answered from that KV."""
    try:
        red, later_blue = _ask_in_turn(target, _red_and_blue())
    except RemoteError as error:
        if not (error.is_refusal or "image" in str(error)):  # llama.cpp refuses images with a 500
            raise
        raise Unsupported(f"the server takes no images ({error})") from None
    blue, later_red = _ask_in_turn(target, _red_and_blue()[::-1])
    salt = secrets.token_hex(8)
    text_tokens = target.chat(_parts(salt, None), 1, salt).prompt_tokens
    cached = max(each.cached_tokens or 0 for each in (later_blue, later_red))
    if text_tokens and cached > text_tokens:
        return Outcome("FAILED", f"{cached:,} tokens came from the cache of a prompt with another image")
    if red.has_logprobs and red.tokens == later_blue.tokens:
        return Outcome("FAILED", "a red image and a blue one get the very same log-probabilities")
    if red.text != blue.text and (later_blue.text, later_red.text) == (red.text, blue.text):
        return Outcome("FAILED", f"a blue image gets the answer of the red one before it, {red.text!r}")
    if not red.has_logprobs and red.text == later_blue.text:
        raise Unsupported("the model answers alike for a red image and a blue one")
    return Outcome("passed", "a prompt that differs from a cached one only in its image gets its own answer")
