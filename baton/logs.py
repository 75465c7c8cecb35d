"""One log format for every process, on standard error."""

import logging
from dataclasses import dataclass

from baton_config.settings import setting


@dataclass(frozen=True)
class LogSettings:
    log_level: str = setting(
        "info", "least severe messages to log", choices=("debug", "info", "warning", "error")
    )


def start_logging(process: str, settings: LogSettings) -> None:
    handler = logging.StreamHandler()
    # Libraries log every HTTP request, so only their warnings and errors get through.
    handler.addFilter(lambda record: record.name.startswith("baton") or record.levelno >= logging.WARNING)
    logging.basicConfig(
        level=settings.log_level.upper(),
        format=f"%(asctime)s %(levelname)-7s {process:<7} %(message)s",
        datefmt="%H:%M:%S",
        handlers=[handler],
    )
