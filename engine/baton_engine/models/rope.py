"""Computes rotary embedding (RoPE) frequencies, and decides which regime a sequence is in.

Each operation rounds to float32 where transformers does: at position 100,000, a frequency's last bit moves
the angle by up to 0.01 radians. Powers and logarithms come from `decimal`, so they do not depend on libm.
"""

import decimal
import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from baton_config.settings import StartupError
from baton_engine.checkpoint.config import Config
from baton_kernels.ops import RopeTable, Rotation
from baton_kernels.weights import Floats
from baton_wire.metadata import Regime

_DIGITS = 24
_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class RopeRegimes:
    """A model's sets of frequencies. LongRoPE has `short` and `long` ones, and all others are `fixed`."""

    rotations: tuple[Regime, ...]  # the regime of each rotation in a `RopeTable`
    positions: int  # the longest context that the model allows
    boundary: int | None = None  # the longest `short` sequence, if the regime depends on the length

    def regime(self, length: int) -> Regime:
        """Return the regime in which a sequence of this length predicts its next token."""
        return "short" if self.boundary is not None and length <= self.boundary else self.rotations[-1]


def regimes(config: Config, policy: str) -> RopeRegimes:
    layers = [config.for_layer(index) for index in range(config.layers)]
    # Where rope's parameters are given by layer type, convolutions have none.
    rotating = [layer for layer in layers if layer.get("layer_type") != "conv"]
    found = {_regimes(_parameters(layer), policy) for layer in rotating or layers}
    if len({(layer.rotations, layer.boundary) for layer in found}) > 1:
        raise StartupError("Baton cannot run a model whose layers change rope regime at different lengths.")
    return min(found, key=lambda layer: layer.positions)


def _regimes(rope: Config, policy: str) -> RopeRegimes:
    positions, original = rope.count("max_position_embeddings"), rope.count(_ORIGINAL)
    if rope.get("rope_type") == "longrope":
        return RopeRegimes(("short", "long"), positions, None if policy == "long" else original)
    if rope.get("rope_type") == "yarn":
        positions = max(positions, int(original * rope.number("factor", 1)))
    return RopeRegimes(("fixed",), positions)


def _parameters(layer: Config) -> Config:
    given = layer.get("rope_parameters", {})
    if any(isinstance(value, dict) for value in given.values()):
        raise StartupError(
            f"The model's rope parameters are by layer type, but its layers are not: {given!r}."
        )
    kind = given.get("rope_type") or given.get("type") or "default"
    if kind == "su" or (kind == "yarn" and "long_factor" in given):  # Phi-3's earlier names
        kind = "longrope"
    original = layer.get(_ORIGINAL) or given.get(_ORIGINAL) or layer.count("max_position_embeddings")
    return Config({**layer.values, **given, "rope_type": kind, _ORIGINAL: original})


def table(layer: Config, *, partial: bool) -> RopeTable:
    """Compute a layer's frequencies. `partial` says whether the family allows partial rotary embeddings."""
    rope, head_size = _parameters(layer), layer.head_size
    kind = rope.get("rope_type")
    positions, original = rope.count("max_position_embeddings"), rope.count(_ORIGINAL)
    rotary_dim = int(head_size * rope.number("partial_rotary_factor", 1))
    width = head_size if kind == "proportional" else rotary_dim
    if width % 2 or not 0 < rotary_dim <= head_size or (width < head_size and not partial):
        raise StartupError(
            f"The model's partial_rotary_factor asks rope to turn {rotary_dim} of a head's {head_size} "
            f"dimensions, which a {layer.get('model_type')} model cannot."
        )
    theta = rope.number("rope_theta", 10_000.0)
    periods = np.array(_periods(theta, width), np.float32)

    match kind:
        case "longrope":
            keys = "short_factor", "long_factor"
            return RopeTable(tuple(_longrope(rope, key, periods, original, positions) for key in keys))
        case "default":
            rotation = _rotation(np.reciprocal(periods))
        case "divided":  # how a GGUF file gives Llama 3's scaling
            if len(divisors := np.array(rope.get("divisors", []), np.float32)) != len(periods):
                raise StartupError(
                    f"The model's rope needs {len(periods)} divisors, but has {len(divisors)}."
                )
            rotation = _rotation(np.divide(np.reciprocal(periods), divisors))
        case "linear":
            rotation = _rotation(np.divide(np.reciprocal(periods), rope.number("factor")))
        case "proportional":  # spaced as for the whole head, but only the highest frequencies rotate
            fastest = np.reciprocal(periods) * (np.arange(len(periods)) < rotary_dim // 2)
            rotation = _rotation(np.divide(fastest, rope.number("factor", 1)))
        case "llama3":
            rotation = _llama3(rope, np.reciprocal(periods), original)
        case "yarn":
            rotation = _yarn(rope, periods, theta, rope.number("factor", positions / original), original)
        case "dynamic":
            raise StartupError(
                "Rope type 'dynamic' changes its frequencies with every token and earlier requests, so no "
                "KV could be reused. Turn it off with --hf-overrides '{\"rope_scaling\": null}', or use yarn."
            )
        case _:
            raise StartupError(
                f"Unknown rope type {kind!r}. "
                "Baton has default, linear, proportional, llama3, yarn and longrope."
            )
    return RopeTable((rotation,))


def _log(value: float) -> float:
    return float(decimal.Context(_DIGITS).ln(decimal.Decimal(value)))


def _yarn_mscale(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * _log(factor) if factor > 1 else 1.0


def mscale(layer: Config) -> float:
    """Return the YaRN factor by which DeepSeek scales whole queries and keys, not just their rotary part."""
    rope = _parameters(layer)
    if rope.get("rope_type") == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return _yarn_mscale(rope.number("factor"), rope.number("mscale_all_dim"))


@cache
def _periods(theta: float, width: int) -> tuple[float, ...]:
    """Compute theta ** (2 * pair / width), with the base and the exponent rounded to float32."""
    context, exponents = decimal.Context(_DIGITS), np.arange(0, width, 2, dtype=np.float32) / width
    log = context.ln(decimal.Decimal(float(np.float32(theta))))
    return tuple(
        float(context.exp(context.multiply(log, decimal.Decimal(power)))) for power in exponents.tolist()
    )


def _rotation(frequencies: Floats, factor: float = 1.0) -> Rotation:
    return Rotation(tuple(frequencies.tolist()), float(np.float32(factor)))


def _longrope(rope: Config, key: str, periods: Floats, original: int, positions: int) -> Rotation:
    listed = rope.get(key)
    if not isinstance(listed, list) or len(listed) != len(periods):
        raise StartupError(
            f"LongRoPE needs a list of {len(periods)} numbers for {key!r} in the model's config."
        )
    stretches = np.array([Config({key: value}).number(key) for value in listed], np.float32)
    extension = rope.number("factor", positions / original)
    default = math.sqrt(1 + _log(extension) / _log(original)) if extension > 1 else 1.0
    return _rotation(1 / (stretches * periods), rope.number("attention_factor", default))


def _llama3(rope: Config, frequencies: Floats, original: int) -> Rotation:
    """Divide low frequencies by `factor`, keep high ones, and interpolate between them."""
    factor, low, high = (rope.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    wavelengths = 1 / frequencies * (2 * math.pi)
    kept = (1 / wavelengths * original - low) / (high - low or 1)
    blended = (1 - kept) * frequencies / factor + kept * frequencies
    slow, fast = wavelengths > original / low, wavelengths < original / high
    return _rotation(np.where(slow, frequencies / factor, np.where(fast, frequencies, blended)))


def _yarn(rope: Config, periods: Floats, theta: float, factor: float, original: int) -> Rotation:
    """Scale like `_llama3`, but with a ramp that is linear in the pair's index, and an attention factor."""
    pairs = len(periods)

    def pair_that_turns(times: float) -> float:
        return pairs * _log(original / (times * 2 * math.pi)) / _log(theta)

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - ((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001)).clip(0, 1)
    default = _yarn_mscale(factor, 1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        default = _yarn_mscale(factor, rope.number("mscale"))
        default /= _yarn_mscale(factor, rope.number("mscale_all_dim"))
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
    return _rotation(frequencies, rope.number("attention_factor", default))
