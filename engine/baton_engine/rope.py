"""Rotary frequencies, and which regime a sequence is in.

Each step is rounded to float32 where transformers rounds it: at position 100,000, the last bit of a frequency
moves its angle by up to a hundredth of a radian.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from baton_engine.config import Fields
from baton_kernels.backend import Rotation
from baton_kernels.ops import Floats
from baton_wire.metadata import Regime
from baton_wire.settings import StartupError

_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    rotations: Mapping[Regime, Rotation]
    positions: int  # the longest context that the model allows
    boundary: int | None = None  # the longest `short` sequence, where the regime depends on length

    def regime(self, length: int) -> Regime:
        """The regime in which the token after the first `length` is predicted."""
        if self.boundary is None:
            return next(iter(self.rotations))
        return "long" if length > self.boundary else "short"


def resolve(config: Fields, head_size: int, policy: str) -> Rope:
    given = config.get("rope_scaling") or config.get("rope_parameters", {})
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise StartupError(f"The model's rope parameters must be one object for all layers, not {given!r}.")
    positions = config.count("max_position_embeddings")
    rope = Fields({**config.values, _ORIGINAL: positions, **given})
    original = config.count(_ORIGINAL, rope.count(_ORIGINAL, positions))  # Phi-3 keeps it at the top level
    share = rope.number("partial_rotary_factor", config.count("rotary_dim", head_size) / head_size)
    width = int(head_size * share)
    if width % 2 or not 0 < width <= head_size:
        raise StartupError(f"Rope cannot turn {width} of a head's {head_size} dimensions.")
    theta = rope.number("rope_theta", 10_000.0)
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    periods: Floats = np.array([math.pow(np.float32(theta), exponent) for exponent in exponents], np.float32)

    kind = given.get("rope_type") or given.get("type") or "default"
    if kind in ("longrope", "su") or (kind == "yarn" and "long_factor" in given):  # Phi-3's earlier names
        short, long = (
            _longrope(rope, key, periods, original, positions) for key in ("short_factor", "long_factor")
        )
        if policy == "long":
            return Rope({"long": long}, positions)
        return Rope({"short": short, "long": long}, positions, boundary=original)
    match kind:
        case "default":
            rotation = _rotation(np.reciprocal(periods))
        case "linear":
            rotation = _rotation(np.divide(np.reciprocal(periods), rope.number("factor")))
        case "llama3":
            rotation = _llama3(rope, np.reciprocal(periods), original)
        case "yarn":
            factor = rope.number("factor", positions / original)
            rotation = _yarn(rope, periods, theta, factor, original)
            positions = max(positions, int(original * factor))
        case "dynamic":
            raise StartupError(
                "Rope type 'dynamic' changes its frequencies with every token and earlier requests, so no "
                "KV could be reused. Turn it off with --hf-overrides '{\"rope_scaling\": null}', or use yarn."
            )
        case _:
            raise StartupError(
                f"Unknown rope type {kind!r}. Baton has default, linear, llama3, yarn and longrope."
            )
    return Rope({"fixed": rotation}, positions)


def _rotation(frequencies: Floats, factor: float = 1.0) -> Rotation:
    return Rotation(tuple(frequencies.tolist()), float(np.float32(factor)))


def _longrope(rope: Fields, key: str, periods: Floats, original: int, positions: int) -> Rotation:
    listed = rope.get(key)
    if not isinstance(listed, list) or len(listed) != len(periods):
        raise StartupError(
            f"LongRoPE needs a list of {len(periods)} numbers for {key!r} in the model's config."
        )
    stretches = np.array([Fields({key: value}).number(key) for value in listed], np.float32)
    extension = rope.number("factor", positions / original)
    usual = math.sqrt(1 + math.log(extension) / math.log(original)) if extension > 1 else 1.0
    return _rotation(1 / (stretches * periods), rope.number("attention_factor", usual))


def _llama3(rope: Fields, frequencies: Floats, original: int) -> Rotation:
    """Slow rotations are slowed by `factor`, fast ones are kept, and those between are blended."""
    factor, low, high = (rope.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    wavelengths = 1 / frequencies * (2 * math.pi)
    kept = (1 / wavelengths * original - low) / (high - low or 1)
    blended = (1 - kept) * frequencies / factor + kept * frequencies
    slow, fast = wavelengths > original / low, wavelengths < original / high
    return _rotation(np.where(slow, frequencies / factor, np.where(fast, frequencies, blended)))


def _yarn(rope: Fields, periods: Floats, theta: float, factor: float, original: int) -> Rotation:
    """Like llama3, with the blend linear in the pair's index, and attention made sharper."""
    pairs = len(periods)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (times * 2 * math.pi)) / math.log(theta)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(factor) if factor > 1 else 1.0

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - ((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001)).clip(0, 1)
    usual = sharpening(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        usual = sharpening(rope.number("mscale")) / sharpening(rope.number("mscale_all_dim"))
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
    return _rotation(frequencies, rope.number("attention_factor", usual))
