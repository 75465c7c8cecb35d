"""What an embedder or a reranker does around its transformer. Its folder says so, in one of several ways."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Pooling:
    """Pools the tokens' hidden states. The modes have sentence-transformers' names, and are concatenated."""

    modes: tuple[str, ...]
    include_prompt: bool = True  # if false, the tokens of a prompt such as "query: " are attended to only


@dataclass(frozen=True)
class Classifier:
    """The family's own sequence-classification head, with one label."""


@dataclass(frozen=True)
class TokenLogits:
    """A language model's logit for one next token, such as "yes", less its logit for another."""

    true_token: int
    false_token: int | None = None


@dataclass(frozen=True)
class Dense:
    path: str  # the subfolder with its weights
    outputs: int
    bias: bool
    activation: str  # the name of a class in `torch.nn`


@dataclass(frozen=True)
class LayerNorm:
    path: str


@dataclass(frozen=True)
class Normalize:
    """Scales a vector to a length of 1."""


Head = Pooling | Classifier | TokenLogits
Layer = Dense | LayerNorm | Normalize


@dataclass(frozen=True)
class PoolingTextFormat:
    """How a text becomes the model's input."""

    prompts: Mapping[str, str] = field(default_factory=dict)  # prefixes by name, such as "query"
    default_prompt_name: str | None = None
    do_lower_case: bool = False
    max_length: int | None = None  # in tokens
    uses_chat_template: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Pipeline:
    head: Head  # turns a sequence into one row
    layers: tuple[Layer, ...] = ()  # applied to that row
    is_cross_encoder: bool = False  # whether the row is the score of a pair of texts, and not an embedding
    use_activation: bool = True  # whether by default an embedding is normalized, or a score gets a sigmoid
    truncate_dim: int | None = None  # the dimensions that an embedding keeps by default
    similarity: str = "cosine"
    text: PoolingTextFormat = field(default_factory=PoolingTextFormat)

    @property
    def weight_folders(self) -> list[str]:
        """The subfolders that hold weights of their own."""
        return [layer.path for layer in self.layers if isinstance(layer, Dense | LayerNorm)]
