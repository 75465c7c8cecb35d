"""The flags that only decode takes."""

from dataclasses import dataclass, replace

from baton_config.settings import StartupError, setting, whole_number
from baton_engine.settings import Speculation
from baton_wire.verdict import MismatchPolicy


@dataclass(frozen=True)
class DecodeSettings:
    on_mismatch: MismatchPolicy = setting(
        "recompute",
        "what to do with KV from a prefill worker whose fingerprint differs",
        choices=("recompute", "reject"),
    )
    local_prefill_tokens: int = setting(
        64, "decode prefills by itself when at most this many tokens are uncached", parse=whole_number(0)
    )
    speculative_model: str | None = setting(
        None, "a small model with the same tokenizer, whose guesses speed up decoding and change no answer"
    )
    speculative_config: Speculation | None = setting(
        None,
        "the same as vLLM's JSON, with method, model, num_speculative_tokens, quantization and revision",
        parse=Speculation.parse,
    )

    @property
    def speculation(self) -> Speculation | None:
        """The two speculative flags merged, or None if neither names a draft model or the method mtp."""
        config, model = self.speculative_config or Speculation(), self.speculative_model
        if model and config.model not in (None, model):
            raise StartupError(
                f"--speculative-model is {model}, but --speculative-config names {config.model}."
            )
        if model:
            return replace(config, model=model)
        return config if config.model or config.method == "mtp" else None
