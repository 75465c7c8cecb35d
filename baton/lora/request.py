"""How a call of `LLM.generate` or `LLM.chat` names a LoRA adapter."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """An adapter in PEFT's format. Baton knows it by its content, so its name and id are only labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]  # a folder or a hub id
    base_model_name: str | None = None
    load_inplace: bool = False  # files that have changed are read again with or without this
