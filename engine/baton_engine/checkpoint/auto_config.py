"""Normalizes a config.json with transformers: defaults, legacy key names and the nested text config.

Importing transformers costs seconds and memory, so it runs in a child process and the result is cached.
"""

import importlib.metadata
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from baton_config.settings import StartupError
from baton_engine.checkpoint.disk_memo import memoize_on_disk
from baton_kernels.code_digest import code_digest

_ALIASED = ("num_hidden_layers", "layer_types")  # in some families these are properties, and not in the JSON
_CHILD_SECONDS = 300


def complete(raw: dict[str, Any], cache_folder: Path) -> dict[str, Any]:
    def ask() -> dict[str, Any]:
        # A gateway imports only transformers' templates. Its configs would bring in torch.
        is_imported = "transformers" in sys.modules and "torch" in sys.modules
        answer = json.loads(_normalize(raw) if is_imported else _normalize_in_child(raw))
        if isinstance(answer, str):
            raise StartupError(f"The model's config is not valid: {answer}")
        return dict(answer)

    key = [raw, importlib.metadata.version("transformers"), code_digest([Path(__file__)])]
    return memoize_on_disk(cache_folder / "configs", key, ask)


def _normalize_in_child(raw: dict[str, Any]) -> str:
    command = [sys.executable, "-P", "-m", __name__]
    try:
        child = subprocess.run(
            command, input=json.dumps(raw), capture_output=True, text=True, timeout=_CHILD_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise StartupError(f"transformers did not read the model's config in {_CHILD_SECONDS} s.") from None
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"it ended with status {child.returncode}"
        raise StartupError(f"transformers could not read the model's config: {cause}")
    return child.stdout


def _normalize(raw: dict[str, Any]) -> str:
    """Return JSON: the text model's config with any `vision_config`, or transformers' error as a string."""
    from transformers import AutoConfig

    try:
        with tempfile.TemporaryDirectory() as folder:  # only a file gets all of transformers' corrections
            Path(folder, "config.json").write_text(json.dumps(raw))
            outer = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers' validation errors share no base class
        return json.dumps(" ".join(str(error).split()))
    text = outer.get_text_config()
    values = _values_of(text)
    if vision := getattr(outer, "vision_config", None):
        values["vision_config"] = _values_of(vision)
        values["image_token_id"] = getattr(outer, "image_token_id", None)
    values["tie_word_embeddings"] = any(getattr(part, "tie_word_embeddings", False) for part in (outer, text))
    return json.dumps(values)


def _values_of(config: Any) -> dict[str, Any]:
    values: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
    values.pop("_name_or_path", None)
    return values | {key: getattr(config, key, None) for key in _ALIASED}


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # keeps transformers from importing torch
    print(_normalize(json.load(sys.stdin)))
