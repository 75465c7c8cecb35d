"""Small seeded models that see images, prompts for them, and what transformers makes of those."""

import numpy as np
import torch

from baton_wire.images import Image, PromptImage
from benchmarks.testbed import checkpoints
from tests.engine.driving import WithImages
from tests.engine.families import FULL, LINEAR, SLIDING, rope
from tests.engine.vision import towers

PLACEHOLDER, BREAK = 9, 8

_TEXT = checkpoints.SMALL | {"head_dim": 32, "pad_token_id": 3}
_GEMMA = _TEXT | {"sliding_window": 21, "layer_types": [SLIDING, FULL]}  # less than the largest image
_GEMMA4 = _GEMMA | {"global_head_dim": 64, "vocab_size_per_layer_input": _TEXT["vocab_size"]}
_QWEN = _TEXT | rope("default", partial_rotary_factor=0.5, mrope_section=[4, 3, 1])
_QWEN |= {"layer_types": [LINEAR, FULL], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_QWEN |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

# A case of `towers`, its language model, and the rest of its config.
CASES = {
    "idefics3": ("idefics3", _TEXT, {}),
    "smolvlm": ("smolvlm with a margin", _TEXT, {}),
    "gemma 3": ("gemma 3", _GEMMA | {"query_pre_attn_scalar": 400}, {"mm_tokens_per_image": 36}),
    "gemma 4, small": ("gemma 4, clipped", _GEMMA4 | {"hidden_size_per_layer_input": 24}, {}),
    "gemma 4, large": (
        "gemma 4, standardized",
        _GEMMA4 | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        {},
    ),
    "mistral 3": ("mistral 3", _TEXT, {}),
    "qwen3.5": ("qwen3.5", _QWEN, {}),
    "qwen3.5 with experts": (
        "qwen3.5 with experts",
        _QWEN | _EXPERTS | {"shared_expert_intermediate_size": 32},
        {},
    ),
}
WIDE, TALL = towers.picture(48, 84), towers.picture(48, 24)


def write(folder, case, text=(), tower=(), top=()):
    """The last three change the parts of the case's config."""
    tower_case, language_model, outer = CASES[case]
    key = "image_token_index" if case in ("gemma 3", "mistral 3") else "image_token_id"
    outer = outer | dict(top) | {key: PLACEHOLDER}
    return towers.write(folder, tower_case, language_model | dict(text), tower, **outer)


def text(length, seed=0):
    return np.random.default_rng([length, seed]).integers(10, _TEXT["vocab_size"], length).tolist()


def prompt_of(engine, *parts):
    """Join lists of tokens and resized images. A text token follows each image, and in Mistral 3 each row."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, list):
            tokens += part
            continue
        rows, columns = engine.spec.splicing.format.grid(*part.shape[:2])
        runs = []
        for length in [columns] * rows if engine.spec.splicing.separates_rows else [rows * columns]:
            runs.append((len(tokens), len(tokens) + length))
            tokens += [PLACEHOLDER] * length + [BREAK]
        images.append(PromptImage(Image.of(*part.shape[:2], part.tobytes()), tuple(runs)))
    return WithImages(tokens, images)


class Oracle(towers.Oracle):
    def prompts(self, engine):
        """Return a prompt with two pictures, one that begins with a picture, and one of text alone."""
        wide, tall = self.resized([WIDE]), self.resized([TALL])
        return [
            prompt_of(engine, text(5), *wide, text(30), *tall, text(19)),
            prompt_of(engine, *tall, text(2)),
            text(41),
        ]

    def error(self, prompts, answers):
        """The largest, over the picks that were scored and sampled for `prompts`, and their alternatives."""
        errors = []
        for prompt, pictures, picks in zip(prompts, ([WIDE, TALL], [TALL], []), answers, strict=True):
            rows = self._logprobs(prompt[:1] + [pick.token for pick in picks[:-1]], pictures)
            for row, pick in zip(rows, picks, strict=True):
                errors += [abs(own - float(row[token])) for token, own in [pick[:2], *pick.top]]
        return max(errors)

    @torch.no_grad()
    def _logprobs(self, tokens, pictures):
        ids, given = torch.tensor([tokens]), self.processed(pictures) if pictures else {}
        types = {"gemma3": "token_type_ids"} | dict.fromkeys(
            ("gemma4", "qwen3_5", "qwen3_5_moe"), "mm_token_type_ids"
        )
        if pictures and (key := types.get(self.model.config.model_type)):
            given[key] = (ids == PLACEHOLDER).int()
        if hasattr(self.model.model, "rope_deltas"):  # which it keeps from the last call
            self.model.model.rope_deltas = None
        return self.model(ids, **given, use_cache=False).logits[0].float().log_softmax(-1)
