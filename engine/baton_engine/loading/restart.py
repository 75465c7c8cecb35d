"""Makes sure that a worker restarted by `baton serve` loads the same model that the server began with."""

import os
from pathlib import Path

from baton_config.settings import StartupError

FINGERPRINT = "_BATON_FINGERPRINT"  # an internal environment variable: the digest before the restart


class ModelChangedError(StartupError):
    """The model's files changed under the server, so another restart would not help."""


def check(folder: Path, fingerprint: str) -> None:
    if (before := os.environ.get(FINGERPRINT, fingerprint)) != fingerprint:
        raise ModelChangedError(
            f"The model in {folder} was changed while the server ran: its fingerprint was {before}, and a "
            f"restarted worker finds {fingerprint}. Start the server again to serve it."
        )
