"""Translates a GGUF file's rope settings into `rope_parameters`."""

import math

from baton_config.settings import StartupError
from baton_engine.checkpoint.gguf.keys import Keys, Values


def parameters(keys: Keys, head_size: int) -> Values:
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10_000.0)}
    if (rotary_dim := keys.get("rope.dimension_count", head_size)) != head_size:
        rope["partial_rotary_factor"] = rotary_dim / head_size
    kind, legacy_factor = keys.get("rope.scaling.type", "linear"), keys.get("rope.scale_linear")
    factor = keys.get("rope.scaling.factor", legacy_factor) or 1.0
    original = keys.renamed(original_max_position_embeddings="rope.scaling.original_context_length")
    if keys.has_tensor("rope_factors_long.weight"):
        factors = {
            f"{name}_factor": keys.rope_factors[f"rope_factors_{name}.weight"] for name in ("short", "long")
        }
        mscale = keys.get("rope.scaling.attn_factor", 1.0)
        return rope | original | factors | {"rope_type": "longrope", "attention_factor": mscale}
    if keys.has_tensor("rope_freqs.weight"):
        keys.expect("rope.scaling.factor", 1.0, 0.0)
        return rope | {"rope_type": "divided", "divisors": keys.rope_factors["rope_freqs.weight"]}
    if kind == "yarn":
        rope |= original | keys.renamed(
            beta_fast="rope.scaling.yarn_beta_fast",
            beta_slow="rope.scaling.yarn_beta_slow",
            attention_factor="rope.scaling.yarn_attn_factor",
            truncate="rope.scaling.yarn_truncate",
        )
        keys.expect("rope.scaling.yarn_ext_factor", 1.0)
    elif kind == "none" or factor == 1:
        return rope
    return rope | {"rope_type": kind, "factor": factor}


def proportional(divided: Values) -> Values:
    """Recover a partial rope, which GGUF expresses as huge divisors of the lower frequencies."""
    divisors = divided["divisors"]
    pairs = divisors.count(1)
    if min(divisors[pairs:], default=math.inf) < 1e20:
        raise StartupError(
            "Baton cannot run this architecture with a rope_freqs.weight that scales the rope."
        )
    rest = {key: value for key, value in divided.items() if key != "divisors"}
    return rest | {"rope_type": "proportional", "partial_rotary_factor": pairs / len(divisors)}


def by_layer_type(keys: Keys, full: Values) -> Values:
    """Give the sliding-window layers their own plain rope."""
    sliding = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 10_000.0)}
    return {"full_attention": full, "sliding_attention": sliding}
