"""Has transformers fill in a config's defaults, older spellings and nested text part.

Importing transformers costs seconds and memory, so that is done once, in a child process, and remembered.
"""

import importlib.metadata
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from baton_config.settings import StartupError
from baton_engine.checkpoint.notes import remembered


def complete(given: dict[str, Any], cache_folder: Path) -> dict[str, Any]:
    def ask() -> dict[str, Any]:
        answer = json.loads(_answer(given) if "transformers" in sys.modules else _ask_child(given))
        if isinstance(answer, str):
            raise StartupError(f"The model's config is not valid: {answer}")
        return dict(answer)

    key = [given, importlib.metadata.version("transformers"), Path(__file__).read_text()]
    return remembered(cache_folder / "configs", key, ask)


def _ask_child(given: dict[str, Any]) -> str:
    command = [sys.executable, "-P", "-m", __name__]
    child = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True)
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"it ended with status {child.returncode}"
        raise StartupError(f"transformers could not read the model's config: {cause}")
    return child.stdout


def _answer(given: dict[str, Any]) -> str:
    """As JSON: the config of the text model, or what is wrong with it."""
    from transformers import AutoConfig

    try:
        with tempfile.TemporaryDirectory() as folder:  # only a file gets all of transformers' corrections
            Path(folder, "config.json").write_text(json.dumps(given))
            whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its checks share no base class
        return json.dumps(" ".join(str(error).split()))
    text = whole.get_text_config()
    values = json.loads(text.to_json_string(use_diff=False))
    values |= {key: getattr(text, key, None) for key in ("num_hidden_layers", "layer_types")}  # or aliases
    values.pop("_name_or_path", None)
    values["tie_word_embeddings"] = any(getattr(part, "tie_word_embeddings", False) for part in (whole, text))
    return json.dumps(values)


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # so that transformers does without it
    print(_answer(json.load(sys.stdin)))
