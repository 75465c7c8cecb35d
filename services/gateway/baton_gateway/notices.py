"""Warnings about a part of a request that has no effect. A client repeats itself, and the log should not."""

import logging
from functools import lru_cache

log = logging.getLogger(__name__)


@lru_cache(1024)
def warn_once(message: str) -> None:
    log.warning("%s", message)
