"""One log format for every process, on standard error: lines of text, or of JSON."""

import json
import logging
from dataclasses import dataclass
from datetime import datetime

from baton_config.settings import setting


@dataclass(frozen=True)
class LogSettings:
    log_level: str = setting(
        "info", "least severe messages to log", choices=("debug", "info", "warning", "error")
    )
    log_format: str = setting("text", "json writes one object on each line", choices=("text", "json"))


class _Formatter(logging.Formatter):
    def __init__(self, process: str, is_json: bool) -> None:
        super().__init__()
        self._process = process
        self._is_json = is_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
        message = super().format(record)  # with the traceback, if there is one
        if not self._is_json:
            return f"{time} {record.levelname:<7} {self._process:<7} {message}"
        level = record.levelname.lower()
        return json.dumps({"time": time, "level": level, "service": self._process, "message": message})


def start_logging(process: str, settings: LogSettings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process, settings.log_format == "json"))
    # Libraries log every HTTP request, so only their warnings and errors get through.
    handler.addFilter(lambda record: record.name.startswith("baton") or record.levelno >= logging.WARNING)
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler])
    logging.captureWarnings(True)
