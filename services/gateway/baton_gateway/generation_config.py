"""Reads a model's `generation_config.json`. Each key is honoured, known to be harmless, or refused."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from baton_config.model_files import read_config, read_object
from baton_config.settings import StartupError

Temperature = Annotated[float, Meta(ge=0, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]

# Decoding methods that Baton lacks, each with the value that switches it off.
_UNSUPPORTED: Mapping[str, Any] = MappingProxyType({
    "begin_suppress_tokens": [], "constraints": [], "diversity_penalty": 0, "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1, "epsilon_cutoff": 0, "eta_cutoff": 0,
    "exponential_decay_length_penalty": None, "force_words_ids": [], "forced_bos_token_id": None,
    "forced_decoder_ids": [], "forced_eos_token_id": None, "guidance_scale": 1, "min_length": 0,
    "min_new_tokens": 0, "no_repeat_ngram_size": 0, "num_beam_groups": 1, "num_beams": 1, "penalty_alpha": 0,
    "sequence_bias": [], "token_healing": False, "top_h": None, "typical_p": 1, "watermarking_config": None,
    "assistant_ensemble_weight": None, "general.sampling.mirostat": 0, "general.sampling.penalty_last_n": -1,
    "general.sampling.xtc_probability": 0,
})  # fmt: skip
_IGNORED = re.compile(
    "|".join((
        # The request sets the length and number of answers. These defaults would truncate one silently.
        "max_length|max_new_tokens|max_time|num_return_sequences",
        # These only tune a decoding method that is refused above.
        r"early_stopping|length_penalty|low_memory|general\.sampling\.(mirostat_(tau|eta)|xtc_threshold)",
        # These change how transformers computes or returns tokens, but not the tokens.
        r"use_cache|cache_\w+|max_cache_len|return_\w+|output_\w+|compile_config|disable_compile",
        "continuous_batching_config|prefill_chunk_size|attn_implementation|renormalize_logits",
        r"remove_invalid_values|use_mtp|speculation_type|is_assistant|(num_)?assistant_\w+|target_lookbehind",
        "prompt_lookup_num_tokens|max_matching_ngram_size",
        # These name tokens, or are the publisher's notes.
        r"\w+_token_ids?|_\w+|\w+_version|unsloth_\w+|trust_remote_code|chat_format|max_window_size",
    ))
)  # fmt: skip


class GenerationConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    """The keys that Baton honours. The sampling settings are defaults, which a request can override."""

    temperature: Temperature = 1.0
    top_p: Probability = 1.0
    top_k: TopK = 0
    min_p: Probability = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    do_sample: bool = True
    eos_token_id: int | list[int] = []
    stop_strings: str | list[str] = []
    suppress_tokens: list[int] = []
    bad_words_ids: list[Annotated[list[int], Meta(min_length=1, max_length=1)]] = []  # single tokens only

    @property
    def eos_tokens(self) -> list[int]:
        return self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]

    @property
    def stops(self) -> list[str]:
        listed = [self.stop_strings] if isinstance(self.stop_strings, str) else self.stop_strings
        return [stop for stop in listed if stop]

    @property
    def masked_tokens(self) -> list[int]:
        return [*self.suppress_tokens, *(token for (token,) in self.bad_words_ids)]

    def non_defaults(self) -> dict[str, Any]:
        """Return the settings that differ from Baton's defaults, leaving out the EOS ids."""
        return dict(msgspec.to_builtins(msgspec.structs.replace(self, eos_token_id=[])))


def _is_harmless(key: str, value: Any) -> bool:
    return value == _UNSUPPORTED[key] if key in _UNSUPPORTED else bool(_IGNORED.fullmatch(key))


def read_generation_config(folder: Path) -> GenerationConfig:
    path = folder / "generation_config.json"
    values = {key: value for key, value in read_object(path).items() if value is not None}
    for key, value in values.items():
        if key not in GenerationConfig.__struct_fields__ and not _is_harmless(key, value):
            raise StartupError(
                f"{path} sets {key} to {json.dumps(value)[:80]}, which Baton cannot honour. "
                "To serve the model without it, remove the key from that file."
            )
    if "eos_token_id" not in values and (eos := read_config(folder).get("eos_token_id")) is not None:
        values["eos_token_id"] = eos
    if values.get("do_sample") is False:
        values["temperature"] = 0.0
    try:
        return msgspec.convert(values, GenerationConfig)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} has a default that cannot be used: {error}.") from None
