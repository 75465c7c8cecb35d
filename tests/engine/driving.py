"""Runs an engine in this process, and transformers as its oracle."""

import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from baton_engine.loading import loader
from baton_engine.sampling import SamplingRules
from baton_engine.scheduler.cost_model import CostModel
from baton_engine.settings import EngineSettings
from baton_engine.tokens import Prompt
from baton_kernels.step import Chunk
from baton_wire.cache_key import CacheKey
from baton_wire.messages import Sampling

GREEDY = Sampling(temperature=0, logprobs=5)


class WithImages(list):
    """A prompt's tokens, some of which stand for `images`."""

    def __init__(self, tokens, images):
        super().__init__(tokens)
        self.images = images


def load(folder, draft=None, **settings):
    usual = {"cache_dir": Path(os.environ["BATON_CACHE_DIR"]), "kv_cache_memory": 2**29}
    return loader.load(folder, EngineSettings(**usual | settings), draft=draft)


def fixed_costs(balanced_rows=64):
    """Engines made inside draft as on a device with much to spare, whatever this one's clock says."""

    def cost_model(_):
        costs = CostModel(balanced_rows)
        costs.record = lambda *_: None
        return costs

    return mock.patch("baton_engine.engine.CostModel", cost_model)


def add(engine, tokens, reported, request="", salt="", adapter=None, **settings):
    rules, images = SamplingRules(replace(GREEDY, **settings)), getattr(tokens, "images", ())
    prompt = Prompt(tokens, request, CacheKey(salt), adapter=adapter, images=images)
    return engine.add_choice(prompt, rules, reported)


def generate(engine, prompts, *, scored=False, max_tokens=12, **settings):
    """All at once. For each prompt, its picks or its failure. `scored` adds picks for the prompt's tokens."""
    sequences = [
        add(
            engine,
            prompt,
            range(1 if scored else len(prompt), len(prompt) + max_tokens),
            str(number),
            **settings,
        )
        for number, prompt in enumerate(prompts)
    ]
    return finish(engine, {sequence: [] for sequence in sequences})


def step(engine, results):
    """`results` has a list of picks for each sequence, which its failure replaces."""
    output = engine.step()
    for token in output.tokens:
        results[token.sequence].append(token.sampled)
    results.update({failure.sequence: failure for failure in output.failures})


def is_busy(engine):
    return engine.stats().num_running + engine.stats().num_waiting > 0


def finish(engine, results):
    while is_busy(engine):
        step(engine, results)
    assert engine.stats().num_blocks_in_use == 0
    return list(results.values())


def all_logprobs(engine, tokens):
    """[token, vocabulary], in the engine's first rope regime."""
    rows, blocks = [], list(range(len(tokens) // engine.spec.cache.block_size + 1))
    for start in range(0, len(tokens), 256):
        chunk = tokens[start : start + 256]
        engine.runner.run([Chunk(chunk, start, blocks, 0, len(chunk))], [])
        rows.append(engine.runner.logits(len(chunk)))
    return torch.tensor(np.concatenate(rows)).log_softmax(-1)


class Oracle:
    def __init__(self, folder, dtype=torch.float32):
        multimodal = hasattr(AutoConfig.from_pretrained(folder), "text_config")
        self.model = (AutoModelForImageTextToText if multimodal else AutoModelForCausalLM).from_pretrained(
            folder, dtype=dtype
        )
        self._boundary = getattr(self.model.config, "original_max_position_embeddings", None)

    def all_logprobs(self, tokens, last=0):
        """Of one uncached pass."""
        with torch.no_grad():
            logits = self.model(torch.tensor([tokens]), use_cache=False, logits_to_keep=last).logits
        return logits[0].float().log_softmax(-1)

    def error(self, prompt, picks):
        """The largest, over the picks and their alternatives, against a pass over each pick's own prefix.

        Attention is causal, so one pass serves all the prefixes on one side of the boundary.
        """
        tokens = prompt + [pick.token for pick in picks[:-1]]
        ends = {len(tokens)} | ({self._boundary} & set(range(len(prompt), len(tokens))))
        rows = []
        for end in sorted(ends):
            rows += self.all_logprobs(tokens[:end], last=end - len(prompt) + 1 - len(rows))
        return max(
            abs(logprob - float(row[token]))
            for row, pick in zip(rows, picks, strict=True)
            for token, logprob in [(pick.token, pick.logprob), *pick.top]
        )

    def mean_error(self, prompt, picks):
        """In the log-probabilities of the picked tokens."""
        rows = self.all_logprobs(prompt + [pick.token for pick in picks[:-1]], last=len(picks))
        return np.mean(
            [abs(pick.logprob - float(row[pick.token])) for row, pick in zip(rows, picks, strict=True)]
        )
