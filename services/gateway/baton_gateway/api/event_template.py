"""Encodes once what all the events of a stream have in common, so that a token costs one `%` operation.

Build the event as usual with slots in place of the values that change, and pass its bytes to `as_template`.
"""

from typing import Any

from msgspec import Raw

# JSON escapes control characters, so no other value can encode to these bytes.
JSON_SLOT: Any = Raw(b"\x00")  # to be filled with an encoded value
INTEGER_SLOT: Any = Raw(b"\x01")


def as_template(encoded: bytes) -> bytes:
    """Turn encoded JSON into a format string, whose arguments fill its slots from left to right."""
    return encoded.replace(b"%", b"%%").replace(bytes(JSON_SLOT), b"%b").replace(bytes(INTEGER_SLOT), b"%d")
