import random


def random_prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(20, 1000), k=length)
