"""A worker that `baton serve` restarts runs the model that the server began with, or none."""

import os
from pathlib import Path

from baton_config.settings import StartupError

FINGERPRINT = "_BATON_FINGERPRINT"  # private: the digest that the worker had before


class ModelChangedError(StartupError):
    """No further restart would help."""


def check(folder: Path, fingerprint: str) -> None:
    if (before := os.environ.get(FINGERPRINT, fingerprint)) != fingerprint:
        raise ModelChangedError(
            f"The model in {folder} was changed while the server ran: its fingerprint was {before}, and a "
            f"restarted worker finds {fingerprint}. Start the server again to serve it."
        )
