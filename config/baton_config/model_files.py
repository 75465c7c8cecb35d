"""Reads a model's files however an editor saved them: with a byte-order mark, as UTF-16, or with CRLF."""

import json
from pathlib import Path
from typing import Any

from baton_config.settings import StartupError


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_object(path: Path) -> dict[str, Any]:
    """Read a file that holds a JSON object. A missing file gives an empty one."""
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise StartupError(f"{path} should hold a JSON object.")
    return value


def read_config(folder: Path) -> dict[str, Any]:
    """Read `config.json`, with a multimodal checkpoint's `text_config` merged into the top level."""
    config = read_object(folder / "config.json")
    text = config.get("text_config")
    given = {key: value for key, value in config.items() if value is not None}
    return (text if isinstance(text, dict) else {}) | given
