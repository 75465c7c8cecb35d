"""Seeded prompts of token ids that are in every seeded model's vocabulary."""

import random


def random_prompt(length: int, seed: int | str = 0) -> list[int]:
    return random.Random(f"{length} {seed}").choices(range(20, 1000), k=length)
