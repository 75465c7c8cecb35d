"""Makes sure that a worker restarted by `baton serve` loads the model that the server was serving."""

import os
from pathlib import Path

from baton_config.settings import StartupError

# Internal environment variables. A restarted worker gets one of them.
FINGERPRINT = "_BATON_FINGERPRINT"  # the digest before the restart
WEIGHTS = "_BATON_WEIGHTS"  # after an update, the copy to start on, since MODEL may be overwritten or gone


class ModelChangedError(StartupError):
    """The model's files changed under the server, so another restart would not help."""


def check(folder: Path, fingerprint: str) -> None:
    if (before := os.environ.get(FINGERPRINT, fingerprint)) != fingerprint:
        raise ModelChangedError(
            f"The model in {folder} was changed while the server ran: its fingerprint was {before}, and a "
            f"restarted worker finds {fingerprint}. Start the server again to serve it."
        )
