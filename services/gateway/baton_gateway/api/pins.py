"""A request, or the gateway, may insist on one `system_fingerprint`."""

from baton_gateway.errors import ApiError, quoted
from baton_gateway.fleet.roster import Roster
from baton_gateway.model import ServedModel


class Pins:
    def __init__(self, model: ServedModel, roster: Roster, required: str | None):
        self._model = model
        self._roster = roster
        self._required = required
        self._known: dict[str, str] = {}  # the workers' fingerprint behind each that has been served

    def workers_for(self, asked: str | None) -> str | None:
        """The fingerprint of the workers that may serve a request, if it insists on one."""
        wanted = asked or self._required
        if wanted is None:
            return None
        if self._required not in (None, wanted):
            raise _refusal(wanted, f"--require-fingerprint is {self._required}")
        served = {self._model.system_fingerprint(own): own for own in self._roster.fingerprints()}
        self._known |= served
        # While no worker is ready, the request waits for one like any other.
        if pinned_fingerprint := (served or self._known).get(wanted):
            return pinned_fingerprint
        raise _refusal(wanted, f"the ready workers give {', '.join(served) or 'none'}")


def _refusal(wanted: str, cause: str) -> ApiError:
    message = f"The fingerprint {quoted(wanted)} is not served here: {cause}."
    return ApiError(409, message, param="system_fingerprint", code="fingerprint_unavailable")
