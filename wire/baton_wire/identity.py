"""Identifies a model by its config and tokenizer alone, since a gateway has no weights to compare."""

from dataclasses import dataclass
from pathlib import Path

from baton_config.model_files import read_config
from baton_wire.metadata import digest

_SHAPE_KEYS = ("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")


@dataclass(frozen=True, slots=True)
class Identity:
    tokenizer: str | None  # a digest; None for a worker that was given only weights
    shape: dict[str, str]
    task: str = "generate"  # or embed, or rerank

    @staticmethod
    def read(folder: Path) -> "Identity":
        config, tokenizer = read_config(folder), None
        if (folder / "tokenizer.json").exists():
            from baton_config.vocabulary import Vocabulary  # here, so that the engine runs without msgspec

            tokenizer = digest(Vocabulary(folder).token_ids())[:16]
        return Identity(tokenizer, {key: str(config[key]) for key in _SHAPE_KEYS if key in config})

    def tokenizer_difference(self, gateway: "Identity") -> str | None:
        if self.tokenizer in (None, gateway.tokenizer):
            return None
        return f"has another tokenizer ({self.tokenizer}) than the gateway ({gateway.tokenizer})"

    def shape_difference(self, gateway: "Identity") -> str | None:
        for key, value in self.shape.items():
            if value != (expected := gateway.shape.get(key, value)):
                return f"serves another model: its {key} is {value}, and the gateway's is {expected}"
        return None
