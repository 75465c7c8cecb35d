"""Reads and checks the `system_fingerprint` that a client sends back to get the same answer again.

If the chat template prints the date, the fingerprint ends with it, as in `fp_1a2b-20250726`. The date is part
of the prompt, so a request that pins the fingerprint is rendered with that date too.
"""

import re
from datetime import datetime

from baton_gateway.errors import ApiError, invalid, quoted
from baton_gateway.fleet.roster import Roster
from baton_gateway.model import ServedModel
from baton_gateway.pooling.model import PoolingModel

Model = ServedModel | PoolingModel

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


class FingerprintPins:
    def __init__(self, model: Model, roster: Roster):
        self._model = model
        self._roster = roster
        self._required = without_date(model.settings.require_fingerprint)
        self._known: set[str] = set()  # the workers' fingerprints that a pin has ever been compared with

    def worker_fingerprint(self, requested: str | None, model: Model | None = None) -> str | None:
        """Return the workers' fingerprint that a request or `--require-fingerprint` pins, if either does.

        A request for an adapter passes that as `model`. The flag always speaks of the base model.
        """
        wanted, model = without_date(requested), model or self._model
        if self._required is None:
            return self._find(wanted, model) if wanted else None
        cause = f"--require-fingerprint is {self._required}"
        if wanted and not model.adapter and wanted != self._required:
            raise _unavailable_error(wanted, cause)
        required = self._find(self._required, self._model)
        if wanted and wanted != model.system_fingerprint(required):
            raise _unavailable_error(wanted, cause)
        return required

    def _find(self, wanted: str, model: Model) -> str:
        ready = self._roster.fingerprints()
        self._known.update(ready)
        # While no worker is ready, the request waits for one like any other.
        for fingerprint in ready or self._known:
            if model.system_fingerprint(fingerprint) == wanted:
                return fingerprint
        served = ", ".join(map(model.system_fingerprint, ready)) or "none"
        raise _unavailable_error(wanted, f"the ready workers give {served}")


def _unavailable_error(wanted: str, cause: str) -> ApiError:
    message = f"The fingerprint {quoted(wanted)} is not served here: {cause}."
    return ApiError(409, message, param="system_fingerprint", code="fingerprint_unavailable")
