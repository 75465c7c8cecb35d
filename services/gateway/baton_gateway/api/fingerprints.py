"""A `system_fingerprint` ends with the date that the chat template printed, as in `fp_1a2b-20250726`.

That date is an input to the answer, so a client that sends the fingerprint back must get it again.
"""

import re
from datetime import datetime

from baton_gateway.errors import invalid, quoted

_DATED = re.compile(r"(.+)-([0-9]{8}(?:T[0-9]{6})?)")


def with_date(fingerprint: str, date: str | None) -> str:
    return f"{fingerprint}-{date}" if date else fingerprint


def without_date(fingerprint: str | None) -> str | None:
    match = _DATED.fullmatch(fingerprint or "")
    return match[1] if match else fingerprint


def date_of(fingerprint: str | None) -> str | None:
    if not (match := _DATED.fullmatch(fingerprint or "")):
        return None
    try:
        datetime.fromisoformat(match[2])
    except ValueError:
        message = f"system_fingerprint ends with {quoted(match[2])}, which is not a date."
        raise invalid("system_fingerprint", message) from None
    return match[2]
