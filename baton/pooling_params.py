"""How `LLM.embed` and `LLM.score` finish their results. The names are vLLM's."""

import copy
import numbers
from dataclasses import dataclass


@dataclass(slots=True, kw_only=True)
class PoolingParams:
    """A field that is None leaves the choice to the model's files."""

    dimensions: int | None = None  # keep this many of an embedding's values, before it is normalized
    use_activation: bool | None = None  # normalize an embedding, or apply the sigmoid to a score
    normalize: bool | None = None  # vLLM's older name for `use_activation`
    truncate_prompt_tokens: int | None = None  # cut a longer input to this length; -1 is the model's limit

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        for name, wildcard in (("dimensions", None), ("truncate_prompt_tokens", -1)):
            value = getattr(self, name)
            is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
            if value is not None and not (is_whole and (value > 0 or value == wildcard)):
                other = f", or {wildcard}" if wildcard else ""
                raise ValueError(f"{name} must be a whole number of at least 1{other}, but it is {value!r}.")
        for name in ("use_activation", "normalize"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise ValueError(f"{name} must be True or False, but it is {value!r}.")
        if {self.use_activation, self.normalize} == {True, False}:
            raise ValueError("normalize is another name for use_activation, and they differ. Leave one out.")

    def clone(self) -> "PoolingParams":
        return copy.copy(self)
