"""Refuses a model's folder with files that transformers would apply and Baton would silently ignore."""

from pathlib import Path

from baton_config.model_files import read_object
from baton_config.settings import StartupError

ADAPTER_CONFIG = "adapter_config.json"

# A file, a key in it that redirects transformers to another file, and the values that redirect nothing.
_REDIRECTIONS = (
    ("config.json", "transformers_weights", ("model.safetensors", "model.safetensors.index.json")),
    ("config.json", "configuration_files", (["config.json"],)),
    ("tokenizer_config.json", "fast_tokenizer_files", (["tokenizer.json"],)),
)


def refuse_adapter(folder: Path) -> None:
    if (folder / ADAPTER_CONFIG).exists():
        raise StartupError(
            f"{folder} has an adapter ({ADAPTER_CONFIG}), but a whole model is needed here. Give its base "
            "model, and pass the adapter with --lora-modules, /v1/load_lora_adapter or lora_request. Or "
            "merge it with PEFT's merge_and_unload(), and save the result in a new folder."
        )


def refuse_redirections(folder: Path) -> None:
    for name, key, defaults in _REDIRECTIONS:
        if (value := read_object(folder / name).get(key)) and value not in defaults:
            raise StartupError(
                f"{folder / name} sets {key} to {value!r}, but Baton reads only files of the usual names. "
                "Give the file that should be served its usual name, and remove the key."
            )
