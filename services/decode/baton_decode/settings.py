"""The flags that only decode takes."""

from dataclasses import dataclass

from baton_wire.settings import setting, whole_number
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
