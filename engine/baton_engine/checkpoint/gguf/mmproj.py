"""Translates llama.cpp's `mmproj` file, which holds a vision tower, into a multimodal model's configs.

What the file has no key for is as in the family's published models.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from baton_config.settings import StartupError
from baton_engine.checkpoint.gguf.header import Header
from baton_engine.checkpoint.gguf.keys import Keys, Values


class _Parts(NamedTuple):
    """What a family adds to the top of config.json, to its two halves, and to its image processor."""

    top: Values
    vision: Values
    processor: Values
    text: Mapping[str, Any] = MappingProxyType({})


def _siglip(keys: Keys) -> Values:
    return {
        "image_size": keys["vision.image_size"],
        "layer_norm_eps": keys["vision.attention.layer_norm_epsilon"],
        "hidden_act": "silu" if keys.get("use_silu") else "gelu_pytorch_tanh",
    }


def _idefics3(keys: Keys, _: Keys) -> _Parts:
    side = keys["vision.image_size"]
    sizes = {"size": keys.get("vision.preproc_image_size", side), "max_image_size": side}
    return _Parts(
        {"model_type": "idefics3", "scale_factor": keys["vision.projector.scale_factor"]},
        _siglip(keys),
        {key: {"longest_edge": edge} for key, edge in sizes.items()},
    )


def _gemma3(keys: Keys, _: Keys) -> _Parts:
    side = keys["vision.image_size"]
    per_side = side // keys["vision.patch_size"] // keys.get("vision.projector.scale_factor", 4)
    top = {"model_type": "gemma3", "mm_tokens_per_image": per_side**2}
    return _Parts(top, _siglip(keys), {"size": {"height": side, "width": side}})


def _gemma4(keys: Keys, text: Keys) -> _Parts:
    keys.get("vision.image_size")  # which the converter makes up
    (head_size,) = keys.tensors["v.blk.0.attn_k_norm.weight"].shape
    pooling = {"pooling_kernel_size": keys.get("vision.projector.scale_factor", 3)}
    vision = pooling | {
        "head_dim": head_size,
        "num_key_value_heads": keys.tensors["v.blk.0.attn_k.weight"].shape[0] // head_size,
        "position_embedding_size": keys.tensors["v.position_embd.weight"].shape[1],
        "rms_norm_eps": keys["vision.attention.layer_norm_epsilon"],
        "rope_parameters": {"rope_theta": 100.0},
        "use_clipped_linears": "v.blk.0.attn_k.input_max" in keys.tensors,
        "standardize": "v.std_bias" in keys.tensors,
    }
    is_small = text.get("embedding_length_per_layer_input")
    attention = {"use_bidirectional_attention": None if is_small else "vision"}
    return _Parts({"model_type": "gemma4"}, vision, pooling, attention)


def _mistral3(keys: Keys, _: Keys) -> _Parts:
    keys.expect("vision.attention.layer_norm_epsilon", 1e-5)
    top = {
        "model_type": "mistral3",
        "spatial_merge_size": keys["vision.spatial_merge_size"],
        "multimodal_projector_bias": "mm.1.bias" in keys.tensors,
    }
    vision = {
        "model_type": "pixtral",
        "image_size": keys["vision.image_size"],
        "hidden_act": "silu" if keys.get("use_silu") else "gelu",
        "rope_parameters": {"rope_theta": 10_000.0},
    }
    return _Parts(top, vision, {"size": {"longest_edge": keys["vision.image_size"]}})


def _qwen3_5(keys: Keys, text: Keys) -> _Parts:
    keys.get("vision.attention.layer_norm_epsilon")  # the converter copies the language model's
    if any(keys.get("vision.is_deepstack_layers", ())):
        raise StartupError("It has Qwen3-VL's DeepStack layers, which Baton cannot run.")
    size, merge = keys["vision.patch_size"], keys.get("vision.spatial_merge_size", 2)
    vision = {
        "depth": keys["vision.block_count"],
        "num_heads": keys["vision.attention.head_count"],
        "out_hidden_size": keys["vision.projection_dim"],
        "spatial_merge_size": merge,
        "num_position_embeddings": (keys["vision.image_size"] // size) ** 2,
    }
    areas = {
        "shortest_edge": keys.get("vision.image_min_pixels", 64 * (size * merge) ** 2),
        "longest_edge": keys.get("vision.image_max_pixels", 16_384 * (size * merge) ** 2),
    }
    return _Parts(
        {"model_type": "qwen3_5_moe" if text.get("expert_count") else "qwen3_5"},
        vision,
        {"merge_size": merge, "size": areas},
        {"rope_parameters": {"mrope_section": text.get("rope.dimension_sections", [11, 11, 10])[:3]}},
    )


class _Projector(NamedTuple):
    translate: Callable[[Keys, Keys], _Parts]  # takes the keys of the tower and of the language model
    architectures: tuple[str, ...]  # of the language models that it goes with
    image_tokens: tuple[str, ...]  # the first of these that the tokenizer has is the placeholder


# llama.cpp needs no placeholder, and so some of Gemma 3's files lack theirs.
_PROJECTORS = MappingProxyType({
    "gemma3": _Projector(_gemma3, ("gemma3",), ("<image_soft_token>", "<mask>")),
    "gemma4v": _Projector(_gemma4, ("gemma4",), ("<|image|>",)),
    "idefics3": _Projector(_idefics3, ("llama",), ("<image>",)),
    "pixtral": _Projector(_mistral3, ("llama", "mistral3"), ("[IMG]",)),
    "qwen3vl_merger": _Projector(_qwen3_5, ("qwen35", "qwen35moe"), ("<|image_pad|>",)),
})  # fmt: skip


def translate(tower: Header, model: Header, files: Mapping[str, Values]) -> dict[str, Values]:
    """Return the configs that replace those in a language model's `files`, or refuse another's tower."""
    metadata = {key: value for key, value in tower.metadata.items() if "audio" not in key}
    keys, text = Keys(Header(metadata, tower.parts, {}), "clip"), files["config.json"]
    architecture = model.metadata["general.architecture"]
    kind = keys.get("vision.projector_type", keys.get("projector_type"))
    if (projector := _PROJECTORS.get(kind)) is None:
        raise StartupError(f"Its projector is {kind!r}, and Baton runs {', '.join(_PROJECTORS)}.")
    added = {token["content"]: token["id"] for token in files["tokenizer.json"]["added_tokens"]}
    token = next(filter(added.__contains__, projector.image_tokens), None)
    fits = architecture in projector.architectures and keys["vision.projection_dim"] == text["hidden_size"]
    if not (fits and token):
        raise StartupError("It is another model's.")

    parts = projector.translate(keys, Keys(model, architecture))
    vision = parts.vision | {
        "hidden_size": keys["vision.embedding_length"],
        "intermediate_size": keys["vision.feed_forward_length"],
        "num_hidden_layers": keys["vision.block_count"],
        "num_attention_heads": keys["vision.attention.head_count"],
        "patch_size": keys["vision.patch_size"],
    }
    processor = parts.processor | {
        "image_mean": keys.get("vision.image_mean"),
        "image_std": keys.get("vision.image_std"),
        "do_normalize": True,
        "patch_size": keys["vision.patch_size"],
        "image_token": token,
    }
    for key in ("has_vision_encoder", "use_gelu"):
        keys.get(key)
    keys.check_all_read()
    rope = text["rope_parameters"] | parts.text.get("rope_parameters", {})
    shared = {
        key: text[key] for key in ("dtype", "quantization_config", "tie_word_embeddings") if key in text
    }
    token_key = "image_token_index" if parts.top["model_type"] in ("gemma3", "mistral3") else "image_token_id"
    halves = {"vision_config": vision, "text_config": {**text, **parts.text, "rope_parameters": rope}}
    return {
        "config.json": parts.top | shared | halves | {token_key: added[token]},
        "preprocessor_config.json": processor,
    }
