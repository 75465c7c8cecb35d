"""Warns about parts of a request that have no effect, only once, because clients repeat their requests."""

import logging
from functools import lru_cache

log = logging.getLogger(__name__)


@lru_cache(1024)
def warn_once(message: str) -> None:
    log.warning("%s", message)
