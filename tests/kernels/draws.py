"""A row of logits, and the settings that every sampler is tested with."""

import numpy as np

from baton_kernels.step import Draw

VOCABULARY = 1003
LOGITS = np.round(3 * np.random.default_rng(0).standard_normal(VOCABULARY, np.float32) * 2) / 2  # many ties
BEST = np.argsort(-LOGITS, kind="stable")[:3].tolist()

SETTINGS = {
    "plain": Draw(temperature=1),
    "cold": Draw(temperature=0.3),
    "top_k through a tie": Draw(temperature=2, top_k=9),
    "top_p": Draw(temperature=1.5, top_p=0.6),
    "top_p of 0": Draw(temperature=1, top_p=0),
    "min_p": Draw(temperature=1, min_p=0.1),
    "all filters": Draw(temperature=3, min_p=0.05, top_k=40, top_p=0.8),
    "penalties": Draw(temperature=1, repeated=BEST, repetition_penalty=1.5, biased=[7, 7], biases=[4.0, 5.0]),
    "mask": Draw(temperature=1, allowed=bytes([0b101] * 4 + [0] * 122)),
    "greedy": Draw(biased=BEST[:1], biases=[-100.0]),
}
